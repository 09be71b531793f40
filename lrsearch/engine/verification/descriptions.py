"""What `verify` compares, in words."""

from collections.abc import Sequence
from typing import Any

from lrsearch.core.records import OPTIMIZER
from lrsearch.core.words import counted, listed
from lrsearch.engine.verification.rivals import Rival, shaped_parameters
from lrsearch.store.reader import StoredRun
from lrsearch.task import Task
from lrsearch.training.nested import is_equal
from lrsearch.training.optimizers import optimizer_settings


def describe_recipe(original: Rival, stored: StoredRun) -> str:
    """Such as "SGD (lr 0.1, momentum 0.9), at a constant rate, for 8 epochs"."""
    task, recipe, info = original.task, original.recipe, stored.info
    settings = optimizer_settings(task.optimizer)
    given = recipe.segments[0].values
    usual = {name: settings[name] for name in ("momentum", "weight_decay") if settings.get(name)}
    values = {"lr": given["lr"]} | usual | given
    optimizer = f"{type(task.optimizer).__name__} ({listed(values)})"
    parts = [optimizer + " in place of auto" * task.chooses_optimizer, original.rates]
    if info.is_open_ended:
        epochs = recipe.segments[-1].end / recipe.clock.steps_per_epoch
        parts.append(f"for {epochs:.3g} epochs like the found schedule")
    else:
        parts.append(f"for {counted(recipe.clock.epochs, 'epoch')}")
    if original.patience:
        parts.append(f"or until there is no new best for {counted(original.patience, 'epoch')}")
    if names := [
        name for name in info.variant_of(info.start) | original.variant if name != OPTIMIZER
    ]:
        own = {name: original.variant.get(name, _given(stored.study, name)) for name in names}
        parts.append(f"with {listed(own)}")
    return ", ".join(parts)


def _given(study: Any, dotted: str) -> Any:
    """The study's own value of a searched key, if the study spells it out."""
    for key in dotted.split("."):
        study = study.get(key) if isinstance(study, dict) else None
    return "as given" if study is None else study


def describe_seeds(unseeded: Task, seeded: Sequence[Task], has_folds: bool) -> str:
    before, found, original = map(shaped_parameters, (unseeded, *seeded))
    drawn = sum(p.numel() for name, p in found.items() if not is_equal(p, before[name]))
    changed = "shuffling, augmentation and dropout"
    if not drawn:
        changed += " (not the model's starting weights)"
    elif 2 * drawn < sum(p.numel() for p in found.values()):
        changed = f"starting weights that are not pretrained or fixed, the {changed}"
    else:
        changed = f"starting weights, {changed}"
    limit = "" if is_equal(found, original) else " as far as their models allow"
    split = "the seeds take the run's folds in turn" if has_folds else "the split is the run's own"
    return f"each changes the {changed}, alike for both recipes{limit}; {split}"
