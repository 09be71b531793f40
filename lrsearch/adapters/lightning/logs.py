"""What a module logs, from Lightning's own collections of results, under the history's names."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from lrsearch.core.records import Scores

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


def as_scores(logged: Mapping[str, Any], split: str) -> Scores:
    """By the history's names. With several loaders, "loss" is the first one's."""
    scores: dict[str, float] = {}
    # Of "acc" and "val_acc", the one that names the split keeps the short name.
    for name in sorted(logged, key=lambda name: score_name(name, split) == name):
        short = score_name(name, split)
        scores[f"{short}_" if short in scores else short] = float(logged[name])
    if "loss_dataloader_idx_0" in scores:
        scores.setdefault("loss", scores["loss_dataloader_idx_0"])
    return scores


def listen(results: Any, heard: Callable[[str, Any, Any, int], None]) -> None:
    """Call `heard(key, metric, value, batch size)` before each logged value is added up."""
    update = type(results).update_metrics

    def update_metrics(key: str, value: Any, batch_size: int) -> None:
        heard(key, results[key], value, batch_size)
        update(results, key, value, batch_size)

    results.update_metrics = update_metrics


def name_of(metric: Any) -> str:
    meta = metric.meta
    is_numbered = meta.add_dataloader_idx and meta.dataloader_idx is not None
    return f"{meta.name}/dataloader_idx_{meta.dataloader_idx}" if is_numbered else meta.name


def epoch_values(results: Any) -> dict[str, Tensor]:
    """Those that are reduced over the epoch, so far."""
    used = (each for each in results.values() if each.meta.on_epoch and not each.has_reset)
    return {name_of(each): results._get_cache(each, on_step=False) for each in used}


def epoch_sums(results: Any) -> dict[str, dict[str, Tensor]]:
    """What those values are computed from. Metric objects are a part of the module."""
    return {
        key: {
            name: v for name, v in vars(each).items() if name in ("value", "cumulated_batch_size")
        }
        for key, each in results.items()
        if each.is_tensor and each.meta.on_epoch and not each.has_reset
    }
