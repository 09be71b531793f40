"""From a module to a task: what is refused, and which settings its Trainer brings."""

import math
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from lrsearch.adapters.lightning.fit_loop import FitLoop
from lrsearch.adapters.lightning.logs import is_of_training, score_name
from lrsearch.adapters.lightning.objects import LightningObjects
from lrsearch.adapters.refusals import ONE_PROCESS, refuse
from lrsearch.core.errors import InputError
from lrsearch.task import Task
from lrsearch.training.nested import tensors_in

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
"""Lightning is published twice, and the two share no class."""


def from_lightning(
    module: Any,
    datamodule: Any = None,
    *,
    train_loader: Iterable[Any] | None = None,
    valid_loader: Iterable[Any] | None = None,
    test_loader: Iterable[Any] | None = None,
    trainer: Any = None,
    pretrained: bool = False,
) -> Task:
    """The task that `trainer.fit(module, datamodule)` would train, for `search(task=...)`.

    A search borrows these objects, and leaves them as they were.

    Args:
        datamodule: A `LightningDataModule`. A loader that is given by itself comes first, and the
            module's own `*_dataloader` methods last.
        trainer: It runs with its callbacks. Its length, accumulation, clipping, precision and
            monitor apply unless the search is given its own.
        pretrained: Whether the module starts from trained weights.
    """
    module = getattr(module, "_orig_mod", module)  # what `torch.compile` has wrapped
    package = _package_of(module, {"LightningDataModule": datamodule, "Trainer": trainer})
    given = {"train": train_loader, "valid": valid_loader, "test": test_loader}
    given = {split: _as_one_loader(loader) for split, loader in given.items()}
    objects = LightningObjects(FitLoop, package, module, datamodule, given, trainer)
    refuse("LightningModule", _refusals(objects))
    with objects.started() as loop:
        settings = _monitor(package, loop.all_callbacks)
        if trainer is not None:
            settings |= _settings(objects) | _length(objects, loop.pass_length())
        if objects.is_seeded:
            settings["seed"] = objects.settings.seed
        return objects.task_of(
            loop,
            ", ".join(type(each).__name__ for each in loop.schedulers()) or None,
            test_loader=[] if objects.has_test_data() else None,
            settings=settings,
            pretrained=pretrained,
            counts_passes=True,
        )


def _package_of(module: Any, others: Mapping[str, Any]) -> Any:
    """The Lightning that the module comes from. The `others` must be of its classes, or None."""
    loaded = (sys.modules[name] for name in _PACKAGES if name in sys.modules)
    package = next((each for each in loaded if isinstance(module, each.LightningModule)), None)
    if package is None:
        raise _wrong_kind("LightningModule", module)
    for name, value in others.items():
        if value is not None and not isinstance(value, getattr(package, name)):
            raise _wrong_kind(f"{package.__name__}.{name}", value)
    return package


def _wrong_kind(wanted: str, value: Any) -> InputError:
    kind = f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
    return InputError(
        f"from_lightning expects a {wanted}, not {kind}. Call it as from_lightning(module, "
        "datamodule), and name the others: train_loader=, valid_loader=, trainer=."
    )


def _as_one_loader(given: Any) -> Any:
    """Lightning would take a list of batches for several loaders."""
    if isinstance(given, list | tuple) and any(True for _ in tensors_in(given[:1])):
        return DataLoader(given, batch_size=None)  # type: ignore[arg-type]
    return given


def _refusals(objects: LightningObjects) -> dict[str, str]:
    package, module, trainer, found = objects.package, objects.module, objects.trainer, {}
    if not isinstance(trainer.strategy, package.strategies.SingleDeviceStrategy):
        found[type(trainer.strategy).__name__] = ONE_PROCESS
    if not module.automatic_optimization:
        found["manual optimization"] = "return the loss from training_step, and use one optimizer."
    held_out = "a search compares its branches on data that they did not train on."
    for name in ("fast_dev_run", "overfit_batches"):
        if getattr(trainer, name):
            found[name] = f"{held_out} Turn it off."
    if not (objects.defines(module, "validation_step") and trainer.limit_val_batches):
        found["no validation"] = f"{held_out} It needs a validation_step, and batches for it."
    if trainer.reload_dataloaders_every_n_epochs > 1:
        found["reload_dataloaders_every_n_epochs"] = "a fork loads the data anew. Set it to 1."
    finders = package.callbacks.LearningRateFinder, package.callbacks.BatchSizeFinder
    for callback in trainer.callbacks:
        if isinstance(callback, finders):
            found[type(callback).__name__] = "it would run again for each branch. Take it off."
    return found


def _monitor(package: Any, callbacks: list[Any]) -> dict[str, Any]:
    """That of a ModelCheckpoint, or else of EarlyStopping."""
    for kind in (package.callbacks.ModelCheckpoint, package.callbacks.EarlyStopping):
        for each in callbacks:
            if isinstance(each, kind) and each.monitor and not is_of_training(each.monitor):
                column = f"valid_{score_name(each.monitor, 'valid')}"
                return {"monitor": column, "direction": each.mode}
    return {}


def _settings(objects: LightningObjects) -> dict[str, Any]:
    """The study's keys that say what the Trainer says."""
    own = objects.settings
    return {
        "accumulate": own.accumulate,
        "validate_every": objects.trainer.check_val_every_n_epoch or 1,
        "precision": own.precision,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        **{key: getattr(own, key) for key in ("clip_norm", "clip_value") if getattr(own, key)},
    }


def _length(objects: LightningObjects, per_pass: int | None) -> dict[str, int]:
    """The study's keys for `max_epochs` and `max_steps`."""
    (epochs, updates), accumulate = objects.own_limits, objects.settings.accumulate
    if updates <= 0:
        return {"epochs": epochs} if epochs > 0 else {}
    if not per_pass:
        return {"epochs": 1, "steps_per_epoch": updates * accumulate}
    passes, rest = divmod(updates, math.ceil(per_pass / accumulate))
    total = passes * per_pass + rest * accumulate
    total = min(total, epochs * per_pass) if epochs > 0 else total
    if total % per_pass == 0:
        return {"epochs": total // per_pass}
    # A study's epochs are equally long, so `max_steps` is split into parts that are near a pass.
    small = [n for n in range(1, math.isqrt(total) + 1) if total % n == 0]
    lengths = [n for n in (*small, *(total // n for n in small)) if n > 1 or total == 1]
    length = min(lengths, key=lambda n: abs(math.log(n / per_pass)))
    return {"epochs": total // length, "steps_per_epoch": length}
