"""Models that return more than one tensor, as Inception and torchvision's segmenters do."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn


def main_and_auxiliary(output: Any) -> list[Tensor]:
    """The prediction, and then any auxiliary ones of the same shape."""
    if isinstance(output, Mapping):
        first = next((key for key in ("out", "logits") if key in output), next(iter(output)))
        output = [output[first], *(each for key, each in output.items() if "aux" in key)]
    if not isinstance(output, tuple | list):
        return [output]
    main, *rest = output
    return [main, *(each for each in rest if getattr(each, "shape", None) == main.shape)]


def is_softmax(output: Tensor) -> bool:
    return output.ndim > 1 and bool(((output >= 0).all(1) & (abs(output.sum(1) - 1) < 1e-4)).all())


def log_softmax_hook(model: nn.Module, inputs: Any, output: Any) -> Any:
    """A hook and not a layer, so that the model keeps its class and its `state_dict` keys."""
    if isinstance(output, Mapping):
        return {key: each.log_softmax(1) for key, each in output.items()}
    if isinstance(output, tuple):
        return tuple(each.log_softmax(1) for each in output if each is not None)
    return output.log_softmax(1)
