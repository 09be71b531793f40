"""A module with its data and its Trainer, and how they are set up for a branch's fit."""

import importlib
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from lrsearch.adapters.lightning.library import (
    METHODS,
    PRECISIONS,
    copy_of,
    lightning_bases,
    may_train,
)
from lrsearch.core.errors import InputError
from lrsearch.execution.frameworks.backup import Backup
from lrsearch.execution.frameworks.framework import Framework
from lrsearch.execution.frameworks.paused_loop import (
    LoopSettings,
    quiet_loggers,
    random_state,
)
from lrsearch.training.data import joined

LOGGERS = ("lightning", "lightning.pytorch", "lightning.fabric", "pytorch_lightning")
HOST = torch.device("cpu")
_SILENT = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")


def nothing(*_: Any, **__: Any) -> None:
    """For a step of Lightning that must not happen."""


class LightningObjects(Framework):
    """A module, its data and its Trainer.

    Attributes:
        prepared: A copy of the datamodule, which is set up by the first fit and then kept so.
        randomness: The global generators when the task was made, under which set-up hooks run.
        own_limits: The Trainer's `max_epochs` and `max_steps`, each below 1 if it has none.
        stream_length: The batches of a training loader without a length, once they are counted.
    """

    def __init__(
        self, loop_kind: Any, module: Any, datamodule: Any, given: Mapping[str, Any], trainer: Any
    ) -> None:
        self.loop_kind = loop_kind
        self.package_name = lightning_bases(module)["LightningModule"]
        self.module, self.datamodule, self.given = module, datamodule, given
        self.prepared, self.is_prepared = copy_of(datamodule), False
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
            precision=next((k for k, v in PRECISIONS.items() if v == trainer.precision), "fp32"),
            seed=int(seed) if self.is_seeded else 0,
            accumulate=trainer.accumulate_grad_batches,
            clip_norm=None if by_value else limit,
            clip_value=limit if by_value else None,
        )

    @property
    def package(self) -> Any:
        return importlib.import_module(self.package_name)

    def new_trainer(self, **arguments: Any) -> Any:
        with quiet_loggers(LOGGERS):
            return self.package.Trainer(**dict.fromkeys(_SILENT, False), **arguments)

    def defines(self, holder: Any, hook: str) -> bool:
        """Whether a module or datamodule has its own version of one of Lightning's methods."""
        return self.package.utilities.model_helpers.is_overridden(hook, holder)

    def backup(self) -> Backup:
        callbacks = self.trainer.callbacks
        combined = [
            each for each in self.given.values() if "CombinedLoader" in lightning_bases(each)
        ]
        roots = [self.module, self.trainer, *filter(may_train, callbacks), *combined]
        reporters = [*self.trainer.loggers, *(each for each in callbacks if not may_train(each))]
        data = [each for each in self.given.values() if each not in combined]
        if self.is_prepared:
            roots.append(self.prepared)
        return Backup(roots, [*data, *reporters, self.datamodule])

    def silence(self) -> None:
        trainer = self.trainer
        trainer.callbacks, trainer.loggers = list(filter(may_train, trainer.callbacks)), []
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
            trainer.loggers = [
                type("Logger", (self.package.loggers.logger.DummyLogger,), folders)()
            ]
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
                precision=trainer.precision if is_own else PRECISIONS[settings.precision],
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
            length, accumulate = settings.pass_length or 0, settings.accumulate
            passes, rest = divmod(clock.total, length) if length else (0, clock.total)
            updates = passes * math.ceil(length / accumulate) + rest // accumulate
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
        if self.given[split] is not None:
            return self.given[split]
        for owner in (data or self.prepared, self.module):
            if owner is not None and self.defines(owner, METHODS[split]):
                return owner
        raise InputError(
            f"There is no {METHODS[split]}. Give from_lightning a datamodule that has one, or "
            f"{split}_loader=."
        )

    def has_test_data(self) -> bool:
        """Whether `Trainer.test` would have any."""
        owners = (each for each in (self.prepared, self.module) if each is not None)
        has_method = any(self.defines(each, METHODS["test"]) for each in owners)
        has_own = has_method and self.defines(self.module, "test_step")
        return bool(self.trainer.limit_test_batches) and (has_own or self.given["test"] is not None)
