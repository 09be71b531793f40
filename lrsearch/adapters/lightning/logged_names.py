"""From the names that a module logs to those of the history's columns."""

import re

_SPLITS = {
    "train": "training|train|trn",
    "valid": "validation|valid|val|eval|dev",
    "test": "test|validation|valid|val|eval",
}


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


def column_of(monitored: str) -> str:
    if is_of_training(monitored):
        return f"train_{score_name(monitored, 'train').removesuffix('_epoch')}"
    return f"valid_{score_name(monitored, 'valid')}"
