"""What a model is to predict, and the way back from its outputs to the user's terms."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lrsearch.zoo.data.memory import constant

IGNORE = -100
"""The target of an unlabelled pixel. Torch's losses skip this value unless told otherwise."""


@dataclass(frozen=True)
class Targets:
    """`names` has an entry for each output of the model: the classes, or the target columns.

    With `multilabel`, each class has a column of its own and a sample may be in several.
    Regression is trained on (value - mean) / std, so that one rate suits prices and shares alike.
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

    def in_units(self, values: Tensor) -> Tensor:
        values = values.float()
        if not self.std:
            return values
        mean, std = (constant(tuple(each), values.device) for each in (self.mean, self.std))
        return values * std + mean

    def pair_in_units(self, predictions: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return self.in_units(predictions), self.in_units(targets)

    def count(self, targets: Tensor) -> dict[str, int]:
        """The samples of each class."""
        if self.kind == "regression":
            return {}
        if self.multilabel:
            counts = (targets > 0.5).sum(0)
        else:
            counts = targets[targets != IGNORE].bincount(minlength=len(self.names))
        return dict(zip(self.names, counts.tolist(), strict=True))


def index_labels(labels: Sequence[str]) -> tuple[list[str], NDArray[np.int64]]:
    """The classes in order, and the index of each label among them."""
    names = _in_order(set(labels))
    index = {name: position for position, name in enumerate(names)}
    return names, np.array([index[label] for label in labels], dtype=np.int64)


def _in_order(names: Iterable[str]) -> list[str]:
    """Alphabetical, as in torchvision; but class "10" is not to come before class "2"."""
    ordered = sorted(names)
    numbers = all(name.removeprefix("-").isdecimal() for name in ordered)
    return sorted(ordered, key=int) if numbers else ordered
