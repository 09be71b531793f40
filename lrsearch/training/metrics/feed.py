"""Giving batches to a torchmetrics metric in the layout that it expects, and when it is cheap."""

import itertools
from typing import Any

import torch
from torch import Tensor

from lrsearch.training.metrics.counting import count_batch, only_counts_classes

_SMALL_BATCH, _MOST_JOINED = 2**13, 64
"""Up to so many scores, an update's overhead outweighs its work. So many batches are joined."""


class MetricFeed:
    """Call `flush` before reading the `metric`, since two kinds of named metric get batches late.

    One that counts classes gets small batches many at a time. AUROC keeps all scores anyway, and
    leaving out ignored targets would make a GPU wait in each step.
    """

    def __init__(self, metric: Any) -> None:
        self.metric, self.batches = metric, 0
        self._waiting: list[tuple[Tensor, Tensor]] = []
        self._layout = getattr(metric, "lrsearch_layout", None)
        self._joins = self._layout and only_counts_classes(metric)
        self._waits = self._layout and hasattr(metric, "preds") and metric.ignore_index is not None

    def add(self, predictions: Any, targets: Any) -> None:
        self.batches += 1
        if self._waits or (self._joins and predictions.numel() <= _SMALL_BATCH):
            self._waiting.append((predictions.clone(), targets.clone()))  # a callback may edit them
            if self._joins and len(self._waiting) >= _MOST_JOINED:
                self.flush()
        else:
            self._update(predictions, targets)

    def flush(self) -> None:
        pairs, self._waiting = self._waiting, []
        for _, run in itertools.groupby(pairs, lambda pair: [(t.shape[1:], t.dtype) for t in pair]):
            self._update(*map(torch.cat, zip(*run, strict=True)))

    def reset(self) -> None:
        if self.batches:
            self.metric.reset()
        self.batches, self._waiting = 0, []

    def _update(self, predictions: Any, targets: Any) -> None:
        predictions, targets = _arranged(self._layout, predictions, targets)
        if squash := getattr(self.metric, "lrsearch_squash", None):
            predictions = predictions.sigmoid() if squash == "sigmoid" else predictions.softmax(1)
        if not (self._layout and count_batch(self.metric, predictions, targets)):
            self.metric.update(predictions, targets)


def _arranged(layout: str | None, predictions: Any, targets: Any) -> tuple[Any, Any]:
    """Predictions and targets in the layout that a named metric expects."""
    match layout:
        case "values":
            return predictions.reshape(targets.shape).contiguous(), targets.contiguous()
        case "flags":
            return predictions.reshape(targets.shape), (targets > 0.5).long()
        case "classes" if targets.shape == predictions.shape:  # the likeliest class is the label
            return predictions, targets.argmax(1)
        case "classes_last":
            targets = targets.argmax(-1) if targets.shape == predictions.shape else targets
            return predictions.flatten(0, -2), targets.flatten()
    return predictions, targets
