"""Lightning's own classes, found by name. It is published twice, and the copies share none."""

import copy
from typing import Any

from torch.utils.data import Dataset

METHODS = {"train": "train_dataloader", "valid": "val_dataloader", "test": "test_dataloader"}
PRECISIONS = {"bf16": "bf16-mixed", "fp16": "16-mixed", "fp32": "32-true"}
_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_REPORTERS = {"Checkpoint", "ProgressBar", "ModelSummary", "Timer"}


def lightning_bases(value: Any) -> dict[str, str]:
    """The names of those of an object's classes that are Lightning's own, with their package."""
    return {
        kind.__name__: package
        for kind in type(value).__mro__
        for package in _PACKAGES
        if kind.__module__.startswith(f"{package}.")
    }


def may_train(callback: Any) -> bool:
    """Whether a callback is anything but one of Lightning's own for progress and checkpoints."""
    return _REPORTERS.isdisjoint(lightning_bases(callback))


def copy_of(datamodule: Any) -> Any:
    """Deep enough for what `setup` assigns, but without copying the data."""
    own = copy.copy(datamodule)
    for name, value in getattr(own, "__dict__", {}).items():
        if isinstance(value, dict | list | set | Dataset):
            vars(own)[name] = copy.copy(value)
    return own
