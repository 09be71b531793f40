"""Giving batches to a torchmetrics metric at the moment when that is cheapest."""

import itertools
from typing import Any

import torch
from torch import Tensor

from lrsearch.training.metrics.building import update
from lrsearch.training.metrics.counting import only_counts_classes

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
        is_named = hasattr(metric, "lrsearch_layout")
        self._joins = is_named and only_counts_classes(metric)
        self._waits = is_named and hasattr(metric, "preds") and metric.ignore_index is not None

    def add(self, predictions: Any, targets: Any) -> None:
        self.batches += 1
        if self._waits or (self._joins and predictions.numel() <= _SMALL_BATCH):
            self._waiting.append((predictions.clone(), targets.clone()))  # a callback may edit them
            if self._joins and len(self._waiting) >= _MOST_JOINED:
                self.flush()
        else:
            update(self.metric, predictions, targets)

    def flush(self) -> None:
        pairs, self._waiting = self._waiting, []
        if self._joins:
            runs = itertools.groupby(pairs, lambda pair: [(t.shape[1:], t.dtype) for t in pair])
            pairs = [_joined(list(run)) for _, run in runs]
        for pair in pairs:
            update(self.metric, *pair)

    def reset(self) -> None:
        if self.batches:
            self.metric.reset()
        self.batches, self._waiting = 0, []


def _joined(pairs: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    return torch.cat([pair[0] for pair in pairs]), torch.cat([pair[1] for pair in pairs])
