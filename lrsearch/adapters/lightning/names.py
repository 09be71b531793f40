"""Lightning's own objects, found by name. It is published twice, and the copies share no class."""

import importlib
import re
from typing import Any

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_SPLITS = {
    "train": "training|train|trn",
    "valid": "validation|valid|val|eval|dev",
    "test": "test|validation|valid|val|eval",
}


def package_of(kind: Any) -> str | None:
    """The package that defines a class or function itself, if that is Lightning."""
    home = f"{getattr(kind, '__module__', None)}."
    return next((name for name in _PACKAGES if home.startswith(f"{name}.")), None)


def lightning_bases(value: Any) -> dict[str, type]:
    """Those of an object's classes that are Lightning's own, the most specific first."""
    return {kind.__name__: kind for kind in type(value).__mro__ if package_of(kind)}


def import_from(package: str, module: str) -> Any:
    return importlib.import_module(f"{package}.{module}")


def defines(holder: Any, hook: str) -> bool:
    """Whether a module or datamodule has its own version of one of Lightning's methods."""
    method = getattr(holder, hook, None)
    is_default = ".core." in f"{getattr(method, '__module__', None)}." and package_of(method)
    return callable(method) and (hook in vars(holder) or not is_default)


def score_name(logged: str, split: str) -> str:
    """A logged name without its split: "val_acc", "val/acc" and "acc/val" all give "acc"."""
    words = re.sub(r"[^\w@]+", "_", logged).strip("_")
    marker = rf"(?i)(?:^|_)(?:{_SPLITS[split]})(?=_|$)"
    name = re.sub(marker, "", words, count=1).strip("_") or words
    return "loss" if name.lower() == "loss" else name


def is_of_training(logged: str) -> bool:
    """Whether a monitored name is that of a training value or a counter, not of a score."""
    is_marked = re.search(rf"(?i)(?<![a-z])(?:{_SPLITS['train']})(?![a-z])", logged)
    return bool(is_marked) or logged in ("step", "epoch", "global_step")
