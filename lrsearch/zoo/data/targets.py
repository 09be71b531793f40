"""What a model is to predict, and how its outputs map back to classes or units."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lrsearch.zoo.transfers import constant

IGNORE = -100
"""The target of an unlabelled pixel. Torch's losses skip this value unless told otherwise."""


@dataclass(frozen=True)
class Targets:
    """`names` has an entry for each output of the model: the classes, or the target columns.

    With `multilabel`, each class has a column of its own and a sample may be in several.
    Regression is trained on (value - mean) / std, so that the rate need not depend on the unit.
    """

    kind: Literal["classification", "regression", "segmentation"]
    names: Sequence[str]
    multilabel: bool = False
    mean: Sequence[float] = ()
    std: Sequence[float] = ()

    @property
    def default_loss(self) -> str:
        if self.kind == "regression":
            return "mse"
        return "bce_with_logits" if self.multilabel else "cross_entropy"

    @property
    def default_metrics(self) -> list[str]:
        if self.kind == "regression":
            return ["mae", "r2"]
        if self.kind == "segmentation":
            return ["iou", "accuracy"]
        many = len(self.names) > 10 and not self.multilabel
        return ["accuracy", "top5_accuracy"] if many else ["accuracy"]

    def in_units(self, predictions: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Undo the standardization of a regression, for its metrics."""
        mean, std = (constant(tuple(each), targets.device) for each in (self.mean, self.std))
        return predictions.float() * std + mean, targets.float() * std + mean

    def count(self, values: Tensor, splits: Mapping[str, Any]) -> dict[str, dict[str, int]]:
        """The samples of each class, in each split's rows."""
        counts = {}
        for split, rows in splits.items() if self.kind != "regression" else ():
            own, width = values[rows], len(self.names)
            totals = (own > 0.5).sum(0) if self.multilabel else own.bincount(minlength=width)
            counts[split] = dict(zip(self.names, totals.tolist(), strict=True))
        return counts


def index_labels(labels: Sequence[str]) -> tuple[list[str], NDArray[np.int64]]:
    """The classes, alphabetical or by value if all are whole numbers, and each label's index."""
    names = sorted(set(labels))
    if all(name.removeprefix("-").isdecimal() for name in names):
        names.sort(key=int)
    index = {name: position for position, name in enumerate(names)}
    return names, np.array([index[label] for label in labels], dtype=np.int64)
