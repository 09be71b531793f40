"""The loss that a study names, adapted to the data's targets and the model's outputs."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lrsearch.config import imports
from lrsearch.config.objective import LOSSES, LossSettings
from lrsearch.core.errors import StudyError
from lrsearch.zoo.data.targets import IGNORE, Targets
from lrsearch.zoo.models.main_output import main_and_auxiliary

_DIRECT = (nn.BCELoss, nn.MSELoss, nn.L1Loss, nn.HuberLoss, nn.SmoothL1Loss)
"""These compare outputs with targets as they are."""
_ELEMENTWISE = (nn.BCEWithLogitsLoss, *_DIRECT)


def build_loss(
    settings: LossSettings, targets: Targets, several_outputs: bool, base: Path
) -> Callable[..., Any]:
    """The user's own loss is left as it is, and gets the model's whole output."""
    arguments = settings.arguments
    if settings.name in LOSSES:
        kind = getattr(nn, LOSSES[settings.name].split()[0])
        if settings.kind == "classification" and targets.kind == "regression":
            raise StudyError.at(("loss",), f"{settings.name} is for classes, not for quantities")
    else:
        kind = imports.resolve(settings.name, base, ("loss", "name"))
    if not getattr(kind, "__module__", "").startswith("torch."):
        return imports.instantiate(settings, base, ("loss",))

    for key in arguments.keys() & {"weight", "pos_weight"}:
        arguments[key] = _class_weights(arguments[key], targets, key)
    spec = settings.model_copy(update={"name": kind, **arguments})
    loss = imports.instantiate(spec, base, ("loss",))
    if isinstance(loss, _ELEMENTWISE) and targets.kind != "regression" and not targets.multilabel:
        loss = OnOneHot(loss)
    return WithAuxiliary(loss, settings.aux_weight) if several_outputs else loss


def compares_probabilities(loss: Any, targets: Targets) -> bool:
    """Whether the loss trains outputs towards 0 and 1 themselves, for classes that may coincide."""
    inner = loss.loss if isinstance(loss, WithAuxiliary) else loss
    return targets.multilabel and isinstance(inner, _DIRECT)


def _class_weights(weights: Any, targets: Targets, key: str) -> Tensor:
    if isinstance(weights, dict) and {*map(str, weights)} <= {*targets.names}:
        weights = [{str(k): v for k, v in weights.items()}.get(name, 1) for name in targets.names]
    count = len(targets.names)
    numbers = isinstance(weights, list) and all(isinstance(x, int | float) for x in weights)
    if not (numbers and len(weights) == count):
        message = f"should be {count} numbers, or a mapping from names of classes to numbers"
        raise StudyError.at(("loss", key), message)
    return torch.tensor(weights, dtype=torch.float32)


class OnOneHot(nn.Module):
    """A loss that compares element by element, on targets that are class indices."""

    def __init__(self, loss: nn.Module) -> None:
        super().__init__()
        self.loss = loss

    def forward(self, predictions: Tensor, targets: Tensor) -> Tensor:
        predictions = predictions.movedim(1, -1)
        if targets.ndim > 1:
            labelled = targets != IGNORE
            predictions, targets = predictions[labelled], targets[labelled]
        return self.loss(predictions, functional.one_hot(targets, predictions.shape[-1]).float())


class WithAuxiliary(nn.Module):
    """Adds the loss of auxiliary outputs in training. Validation scores only the main output."""

    def __init__(self, loss: Any, aux_weight: float) -> None:
        super().__init__()
        self.loss, self.aux_weight = loss, aux_weight

    @property
    def label_smoothing(self) -> float:
        """Passed through, so that a search reaches it as loss.label_smoothing with any model."""
        return self.loss.label_smoothing

    @label_smoothing.setter
    def label_smoothing(self, value: float) -> None:
        self.loss.label_smoothing = value

    def forward(self, output: Any, targets: Tensor) -> Tensor:
        main, *auxiliary = main_and_auxiliary(output)
        total = self.loss(main, targets)
        # Segmentation models return them in validation too, which shows by having no gradients.
        for each in auxiliary if main.requires_grad else ():
            total = total + self.aux_weight * self.loss(each, targets)
        return total
