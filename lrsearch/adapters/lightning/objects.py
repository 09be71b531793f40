"""A module with its data and its Trainer, and how they are set up for a branch's fit."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset

from lrsearch.core.errors import InputError
from lrsearch.execution.frameworks.loop import LoopSettings, quiet_loggers, random_state
from lrsearch.execution.frameworks.objects import FrameworkObjects
from lrsearch.training.data import joined
from lrsearch.training.state import LoopBackup

METHODS = {"train": "train_dataloader", "valid": "val_dataloader", "test": "test_dataloader"}
LOGGERS = ("lightning", "lightning.pytorch", "lightning.fabric", "pytorch_lightning")
HOST = torch.device("cpu")
_PRECISIONS = {"bf16": "bf16-mixed", "fp16": "16-mixed", "fp32": "32-true"}
_SILENT = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")


def nothing(*_: Any, **__: Any) -> None:
    """For a step of Lightning that must not happen."""


class LightningObjects(FrameworkObjects):
    """A module, its data and its Trainer.

    Attributes:
        package: `lightning.pytorch` or `pytorch_lightning`.
        given: The loaders that were given by themselves, by split.
        prepared: A copy of the datamodule, which is set up by the first fit and then kept so.
        randomness: The global generators when the task was made, under which set-up hooks run.
        own_limits: The Trainer's `max_epochs` and `max_steps`, each below 1 if it has none.
        stream_length: The batches of a training loader without a length, once they are counted.
    """

    def __init__(
        self,
        loop_kind: Any,
        package: Any,
        module: Any,
        datamodule: Any,
        given: Mapping[str, Any],
        trainer: Any,
    ) -> None:
        self.loop_kind, self.package = loop_kind, package
        self.module, self.datamodule, self.given = module, datamodule, given
        self.prepared, self.is_prepared = _copy_of(datamodule), False
        self.randomness, self.stream_length = random_state(HOST), -1
        self.has_device = trainer is not None
        self.has_logger = trainer is None or bool(trainer.loggers)
        self.trainer = trainer = trainer or self.new_trainer(accelerator="cpu", log_every_n_steps=1)
        self.own_limits = trainer.max_epochs or 0, trainer.max_steps
        self.is_seeded = (seed := os.environ.get("PL_GLOBAL_SEED", "")).isdigit()  # seed_everything
        limit = trainer.gradient_clip_val or None
        by_value = trainer.gradient_clip_algorithm == "value"
        self.settings = LoopSettings(
            trainer.strategy.root_device,
            precision=next((k for k, v in _PRECISIONS.items() if v == trainer.precision), "fp32"),
            seed=int(seed) if self.is_seeded else 0,
            accumulate=trainer.accumulate_grad_batches,
            clip_norm=None if by_value else limit,
            clip_value=limit if by_value else None,
        )

    def new_trainer(self, **arguments: Any) -> Any:
        with quiet_loggers(LOGGERS):
            return self.package.Trainer(**dict.fromkeys(_SILENT, False), **arguments)

    def defines(self, holder: Any, hook: str) -> bool:
        """Whether a module or datamodule has its own version of one of Lightning's methods."""
        return self.package.utilities.model_helpers.is_overridden(hook, holder)

    def may_train(self, callback: Any) -> bool:
        """Whether a callback is anything but Lightning's own for progress and checkpoints."""
        own = self.package.callbacks
        return not isinstance(
            callback, own.Checkpoint | own.ProgressBar | own.ModelSummary | own.Timer
        )

    def backup(self) -> LoopBackup:
        callbacks, loaders = self.trainer.callbacks, self.given.values()
        combined = [x for x in loaders if isinstance(x, self.package.utilities.CombinedLoader)]
        roots = [self.module, self.trainer, *filter(self.may_train, callbacks), *combined]
        reporters = [*self.trainer.loggers, *(x for x in callbacks if not self.may_train(x))]
        data = [each for each in loaders if each not in combined]
        if self.is_prepared:
            roots.append(self.prepared)
        return LoopBackup(roots, [*data, *reporters, self.datamodule])

    def silence(self) -> None:
        trainer = self.trainer
        trainer.callbacks, trainer.loggers = list(filter(self.may_train, trainer.callbacks)), []
        trainer.profiler = self.package.profilers.PassThroughProfiler()
        self.release_model()

    def release_model(self) -> None:
        for module in self.module.modules():
            if "_trainer" in vars(module):
                vars(module)["_trainer"] = None

    def set_up(self, settings: LoopSettings, scratch: Path, is_new: bool) -> None:
        """Make the Trainer ready for a fit under these settings, which writes only to `scratch`."""
        trainer = self.trainer
        self.silence()
        if self.has_logger:
            folders = {"save_dir": str(scratch), "log_dir": str(scratch)}
            dummy = type("Logger", (self.package.loggers.logger.DummyLogger,), folders)
            trainer.loggers = [dummy()]
        trainer._default_root_dir, trainer.save_checkpoint = str(scratch), nothing
        trainer.num_sanity_val_steps = trainer.num_sanity_val_steps if is_new else 0
        self._apply(settings)
        self._renew_loops(settings)
        self._attach_data(settings.all_data)

    def _apply(self, settings: LoopSettings) -> None:
        trainer, own = self.trainer, self.settings
        if (settings.device, settings.precision) != (own.device, own.precision):
            kind, index = settings.device.type, settings.device.index
            is_own = settings.precision == own.precision
            other = self.new_trainer(
                accelerator=kind,
                devices=[index] if kind == "cuda" else 1,
                precision=trainer.precision if is_own else _PRECISIONS[settings.precision],
            )
            trainer._accelerator_connector = other._accelerator_connector
        trainer.accumulate_grad_batches = settings.accumulate
        if (settings.clip_norm, settings.clip_value) != (own.clip_norm, own.clip_value):
            trainer.gradient_clip_val = settings.clip_norm or settings.clip_value
            trainer.gradient_clip_algorithm = "norm" if settings.clip_norm else "value"
        trainer.limit_val_batches = settings.valid_steps or trainer.limit_val_batches

    def _renew_loops(self, settings: LoopSettings) -> None:
        """A Trainer that has fitted before would go on from where it was."""
        trainer, old = self.trainer, self.trainer.fit_loop
        epochs, steps = self.own_limits
        if clock := settings.clock:
            length = settings.pass_length or 0
            passes, rest = divmod(clock.total, length) if length else (0, clock.total)
            updates = settings.updates_in(clock.total, length)
            if steps <= 0 or updates != steps:
                epochs = passes + bool(rest) if length else -1
                steps = max(1, updates) if rest or steps > 0 else -1
        trainer.fit_loop = type(old)(trainer, old.min_epochs, epochs or (-1 if steps > 0 else 1000))
        trainer.fit_loop.epoch_loop = type(old.epoch_loop)(trainer, old.min_steps, steps)

    def _attach_data(self, all_data: bool) -> None:
        """Setting data up may be slow, so a datamodule is spared doing it for each branch."""
        trainer, data = self.trainer, self.prepared
        if data is not None:
            own = vars(self.module)
            own.update({name: data for name, value in own.items() if value is self.datamodule})
            if self.is_prepared:
                vars(data).update(prepare_data=nothing, setup=nothing)
            self.is_prepared = True
        attach = trainer._data_connector.attach_data

        def attach_data(*arguments: Any, **keywords: Any) -> None:
            attach(*arguments, **keywords)
            fit = trainer.fit_loop
            loops = {"train": [fit], "valid": [fit.epoch_loop.val_loop, trainer.validate_loop]}
            for split, each in loops.items():
                source = self.source(split)
                for loop in each:
                    loop._data_source.instance = source
            if all_data:
                sources = fit._data_source, trainer.validate_loop._data_source
                request = [type(each)(each.instance, each.name).dataloader for each in sources]
                sources[0].dataloader = lambda: joined(*(each() for each in request))

        trainer._data_connector.attach_data = attach_data

    def source(self, split: str, data: Any = None) -> Any:
        """A loader, or the object whose method gives one. `data` stands for the datamodule."""
        if self.given[split] is not None:
            return self.given[split]
        for owner in (data or self.prepared, self.module):
            if owner is not None and self.defines(owner, METHODS[split]):
                return owner
        raise InputError(
            f"There is no {METHODS[split]}. Give from_lightning a datamodule that has one, or "
            f"{split}_loader=."
        )

    def test_source(self) -> Any:
        """`setup("test")` may replace what training needs, so that is done on a copy."""
        if self.given["test"] is not None:
            return self.given["test"]
        owner = self.source("test", _copy_of(self.prepared))
        try:
            type(owner).setup(owner, stage=self.trainer.state.fn.TESTING)
            return owner.test_dataloader()
        except Exception as error:  # `Trainer.fit` would not have needed this data
            raise InputError(f"Loading the test data raised {error!r}.") from error

    def has_test_data(self) -> bool:
        """Whether `Trainer.test` would have any."""
        owners = (each for each in (self.prepared, self.module) if each is not None)
        has_method = any(self.defines(each, METHODS["test"]) for each in owners)
        has_own = has_method and self.defines(self.module, "test_step")
        return bool(self.trainer.limit_test_batches) and (has_own or self.given["test"] is not None)


def _copy_of(datamodule: Any) -> Any:
    """Deep enough for what `setup` assigns, but without copying the data."""
    own = copy.copy(datamodule)
    for name, value in getattr(own, "__dict__", {}).items():
        if isinstance(value, dict | list | set | Dataset):
            vars(own)[name] = copy.copy(value)
    return own
