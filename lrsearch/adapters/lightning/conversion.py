"""From a module to a task: what is refused, and which settings its Trainer brings."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from lrsearch.adapters.lightning.fit_loop import FitLoop
from lrsearch.adapters.lightning.library import lightning_bases
from lrsearch.adapters.lightning.logged_names import column_of, is_of_training
from lrsearch.adapters.lightning.objects import LightningObjects
from lrsearch.adapters.refusals import ONE_PROCESS, refuse, scheduler_notes
from lrsearch.core.errors import InputError
from lrsearch.execution.frameworks.framework import task_of
from lrsearch.training.framework_task import FrameworkTask
from lrsearch.training.nested import tensors_in

_FINDERS = {"LearningRateFinder", "BatchSizeFinder"}


def build_task(
    module: Any, datamodule: Any, given: Mapping[str, Any], trainer: Any, pretrained: bool
) -> FrameworkTask:
    module = getattr(module, "_orig_mod", module)  # what `torch.compile` has wrapped
    _check_kinds({"LightningModule": module, "LightningDataModule": datamodule, "Trainer": trainer})
    given = {split: _as_one_loader(loader) for split, loader in given.items()}
    objects = LightningObjects(FitLoop, module, datamodule, given, trainer)
    refuse("LightningModule", _refusals(objects))
    with objects.started() as loop:
        assert isinstance(loop, FitLoop)
        scheduler = ", ".join(type(each).__name__ for each in loop.schedulers()) or None
        settings = _watching(loop.all_callbacks)
        if trainer is not None:
            settings |= _settings(objects, loop)
        if objects.is_seeded:
            settings["seed"] = loop.settings.seed
        return task_of(
            objects,
            loop,
            test_loader=[] if objects.has_test_data() else None,
            settings=settings,
            scheduler=scheduler,
            pretrained=pretrained,
            counts_passes=True,
            notes=scheduler_notes(scheduler),
        )


def _as_one_loader(given: Any) -> Any:
    """Lightning would take a list of batches for several loaders."""
    if isinstance(given, list | tuple) and any(True for _ in tensors_in(given[:1])):
        return DataLoader(given, batch_size=None)  # type: ignore[arg-type]
    return given


def _check_kinds(wanted: Mapping[str, Any]) -> None:
    for name, value in wanted.items():
        if name not in lightning_bases(value) and (value is not None or name == "LightningModule"):
            kind = (
                f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
            )
            raise InputError(
                f"from_lightning expects a {name}, not {kind}. Call it as from_lightning(module, "
                "datamodule), and name the others: train_loader=, valid_loader=, trainer=."
            )


def _refusals(objects: LightningObjects) -> dict[str, str]:
    module, trainer, found = objects.module, objects.trainer, {}
    if "SingleDeviceStrategy" not in lightning_bases(trainer.strategy):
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
    for callback in trainer.callbacks:
        if not _FINDERS.isdisjoint(lightning_bases(callback)):
            found[type(callback).__name__] = "it would run again for each branch. Take it off."
    return found


def _watching(callbacks: list[Any]) -> dict[str, Any]:
    """The monitor of a ModelCheckpoint, or else of EarlyStopping."""
    for kind in ("ModelCheckpoint", "EarlyStopping"):
        for each in callbacks:
            if kind in lightning_bases(each) and each.monitor and not is_of_training(each.monitor):
                return {"monitor": column_of(each.monitor), "direction": each.mode}
    return {}


def _settings(objects: LightningObjects, loop: FitLoop) -> dict[str, Any]:
    """The study's keys that say what the Trainer says."""
    trainer, own, per_pass = objects.trainer, loop.settings, loop.pass_length()
    settings: dict[str, Any] = {
        "accumulate": own.accumulate,
        "validate_every": trainer.check_val_every_n_epoch or 1,
        "precision": own.precision,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }
    settings |= {key: getattr(own, key) for key in ("clip_norm", "clip_value") if getattr(own, key)}
    epochs, steps = objects.own_limits
    if steps <= 0:
        return settings | ({"epochs": epochs} if epochs > 0 else {})
    length = per_pass or steps * own.accumulate
    passes, rest = divmod(steps, math.ceil(length / own.accumulate))
    total = passes * length + rest * own.accumulate
    total = min(total, epochs * length) if epochs > 0 else total
    if total % length == 0:
        return (
            settings
            | {"epochs": total // length}
            | ({} if per_pass else {"steps_per_epoch": length})
        )
    # A study's epochs are equally long, so `max_steps` is split into parts that are near a pass.
    small = [n for n in range(1, math.isqrt(total) + 1) if total % n == 0]
    lengths = [n for n in (*small, *(total // n for n in small)) if n > 1 or total == 1]
    length = min(lengths, key=lambda n: abs(math.log(n / (per_pass or n))))
    return settings | {"epochs": total // length, "steps_per_epoch": length}
