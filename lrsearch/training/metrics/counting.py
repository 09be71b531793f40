"""Updating the classification metrics that lrsearch builds, without torchmetrics' `update`.

That one selects with masks and calls `bincount`, which both make a GPU wait. On MPS, or with
deterministic algorithms, it also builds a table of samples x classes². On the CPU it takes 1.2
to 1.5 times as long. The states and `compute` stay torchmetrics' own.
"""

from typing import Any

import torch
from torch import Tensor


def only_counts_classes(metric: Any) -> bool:
    """Whether a metric's state is the same however its samples are divided into batches."""
    is_pooled = getattr(metric, "multidim_average", "global") == "global"
    return hasattr(metric, "num_classes") and is_pooled and not hasattr(metric, "thresholds")


def count_batch(metric: Any, predictions: Tensor, targets: Tensor) -> bool:
    """Add a batch to the metric's counts. False if it is not a metric that needs this."""
    if hasattr(metric, "confmat") and hasattr(metric, "threshold"):
        _count_flags(metric, predictions, targets)
    elif not only_counts_classes(metric):
        return False
    elif hasattr(metric, "confmat"):
        chosen, actual, counts = _classes(metric, predictions, targets)
        cells = _histogram(actual * metric.num_classes + chosen, counts, metric.num_classes**2)
        metric.confmat += cells.view_as(metric.confmat)
    elif metric.top_k == 1:
        _count_outcomes(metric, *_classes(metric, predictions, targets))
    else:
        return False
    return True


def _classes(metric: Any, predictions: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each position: the chosen class, the actual one, and whether it counts."""
    chosen = predictions.argmax(1) if predictions.dim() > targets.dim() else predictions
    actual = targets.flatten().long()
    counts = _is_counted(metric, actual)
    return chosen.flatten().long(), actual * counts, counts


def _is_counted(metric: Any, targets: Tensor) -> Tensor:
    if metric.ignore_index is None:
        return torch.ones_like(targets, dtype=torch.bool)
    return targets != metric.ignore_index


def _count_outcomes(metric: Any, chosen: Tensor, actual: Tensor, counts: Tensor) -> None:
    hits = _histogram(actual, counts & (chosen == actual), metric.num_classes)
    false_alarms = _histogram(chosen, counts, metric.num_classes) - hits
    misses = _histogram(actual, counts, metric.num_classes) - hits
    rest = counts.sum() - hits - false_alarms - misses
    for name, found in {"tp": hits, "fp": false_alarms, "fn": misses, "tn": rest}.items():
        total = getattr(metric, name)
        total += found.sum() if metric.average == "micro" else found


def _count_flags(metric: Any, predictions: Tensor, targets: Tensor) -> None:
    """A 2 x 2 table for a binary task, or one for each label. It takes probabilities."""
    chosen = predictions > metric.threshold
    counts = _is_counted(metric, targets)
    cells = 2 * targets * counts + chosen
    if labels := getattr(metric, "num_labels", 0):
        first_cells = torch.arange(0, 4 * labels, 4, device=cells.device)
        cells = cells + first_cells.view(-1, *[1] * (cells.dim() - 2))
    found = _histogram(cells.flatten(), counts.flatten(), metric.confmat.numel())
    metric.confmat += found.view_as(metric.confmat)


def _histogram(bins: Tensor, counts: Tensor, size: int) -> Tensor:
    empty = torch.zeros(size, dtype=torch.int32, device=bins.device)
    return empty.scatter_add_(0, bins, counts.int())
