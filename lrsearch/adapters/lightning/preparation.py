"""What `Trainer.fit` does before its first epoch, done to copies of the module and datamodule."""

import copy
import math
import random
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from lrsearch.adapters.lightning.library import defines, lightning_bases
from lrsearch.adapters.lightning.loaders import Combined, FirstBatches, one_loader, pass_length
from lrsearch.adapters.lightning.options import Length
from lrsearch.adapters.lightning.stand_in import Plan, StandInTrainer, attach
from lrsearch.core.errors import InputError
from lrsearch.training.copying import copy_model
from lrsearch.training.loaders import length_of

_METHODS = {"train": "train_dataloader", "valid": "val_dataloader", "test": "test_dataloader"}


def copy_module(module: Any, datamodule: Any = None, its_copy: Any = None) -> Any:
    """A copy without the Trainer of an earlier fit, and with `its_copy` for the datamodule."""
    trainers = (vars(each).get("_trainer") for each in module.modules())
    replaced: dict[int, Any] = {id(trainer): None for trainer in trainers if trainer}
    replaced |= {id(v): copy.copy(v) for v in vars(module).values() if isinstance(v, Dataset)}
    own = copy_model(module, replaced | ({} if datamodule is None else {id(datamodule): its_copy}))
    attach(own, None)
    return own


def copy_datamodule(datamodule: Any) -> Any:
    """Deep enough for what `setup` assigns, but without copying the data."""
    own = copy.copy(datamodule)
    for name, value in getattr(own, "__dict__", {}).items():
        if isinstance(value, dict | list | set | Dataset):
            vars(own)[name] = copy.copy(value)
    return own


@dataclass(frozen=True)
class RandomState:
    """The global generators at one moment, so that a second set-up draws what the first drew."""

    python: Any = field(default_factory=random.getstate)
    numpy: Any = field(default_factory=np.random.get_state)
    tensor: Tensor = field(default_factory=torch.get_rng_state)

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.tensor)


class Preparer(StandInTrainer):
    """The Trainer that set-up hooks see.

    Args:
        given: The loaders that were passed by themselves, by split.
        study: The keys of the study that decide the run's length.
    """

    def __init__(
        self, module: Any, plan: Plan, given: Mapping[str, Any], study: Mapping[str, Any]
    ) -> None:
        super().__init__(module, plan, module.device)
        self._given, self._study, self._plan, self.loaders = given, study, plan, dict[str, Any]()
        self.length, self.per_pass = Length.of(plan.options, plan.per_pass, study), plan.per_pass
        self.fit_loop.setup_data = self.load_training
        self.train_dataloader = self.val_dataloaders = None
        attach(module, self)

    def __getattr__(self, name: str) -> Any:
        if "model" not in vars(self) and not name.startswith("_"):
            raise InputError(
                f"A loader asks the Trainer for {name}, but all branches share their batches. "
                "Give the data set a set_epoch method instead."
            )
        if name == "estimated_stepping_batches":
            self.load_training()
        return super().__getattr__(name)

    def set_up_data(self) -> None:
        """The plan's own datamodule is set up, so that later copies of it are ready too."""
        if self.datamodule is not None:
            self.datamodule = self._plan.datamodule
            self.datamodule.trainer = self
            self.datamodule.prepare_data()
            self.datamodule.setup(stage=self.state.fn)

    def set_up_model(self) -> None:
        self.call("prepare_data")
        self.call("setup", stage=self.state.fn)
        with self.precision_plugin.module_init_context():
            self.call("configure_sharded_model")
            self.call("configure_model")
        self.precision_plugin.convert_module(self.model)

    def start(self) -> None:
        """Once the optimizer is there."""
        self.call("on_fit_start")
        self.load_training()
        self.val_dataloaders = self._load("valid", self.options.limit_val_batches)
        valid = self.loaders["valid"]
        parts = valid.flattened if isinstance(valid, Combined) else [valid]
        self.num_val_batches = [length_of(part) or math.inf for part in parts]
        self.call("on_train_start")

    def load_training(self) -> None:
        if "train" not in self.loaders:
            options = self.options
            self.train_dataloader = self._load("train", options.limit_train_batches)
            most = options.max_steps * options.accumulate_grad_batches
            self.per_pass = self.per_pass or pass_length(self.loaders["train"], most)
            if self.per_pass == most and not length_of(self.loaders["train"]):  # it may be endless
                self.loaders["train"] = FirstBatches(self.loaders["train"], most)
            self.length = Length.of(options, self.per_pass, self._study)

    def load_test(self) -> Any:
        """`setup("test")` may replace what training needs, so this is for a Preparer of its own."""
        self.enter("test", self.new_logs())
        if self._given.get("test") is None:
            self._owner_of("test").setup(stage=self.state.fn)
        self._load("test", self.options.limit_test_batches)
        return self.loaders["test"]

    def _owner_of(self, split: str) -> Any:
        return next((o for o in (self.datamodule, self.model) if defines(o, _METHODS[split])), None)

    def _load(self, split: str, limit: float) -> Any:
        if (given := self._given.get(split)) is None:
            if (owner := self._owner_of(split)) is None:
                raise InputError(
                    f"There is no {_METHODS[split]}. Give from_lightning a datamodule that has "
                    f"one, or {split}_loader=."
                )
            given = getattr(owner, _METHODS[split])()
        self.loaders[split] = one_loader(self._plan.package, given, limit, split)
        return given.iterables if "CombinedLoader" in lightning_bases(given) else given

    def finished_plan(self) -> Plan:
        names = ("length", "per_pass", "datamodule", "train_dataloader", "val_dataloaders")
        found = {name: getattr(self, name) for name in (*names, "num_val_batches")}
        return replace(self._plan, **found)

    def close(self) -> None:
        """The datamodule or a data set may keep this object. It then has no state to tell."""
        attach(self.model, None)
        vars(self).clear()
