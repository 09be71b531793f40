"""Averages of a branch's weights, and BatchNorm statistics to go with them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm  # these layers have no public base class

_SAMPLES_PER_WINDOW = 32


class Average:
    """A running average of some tensors, by name. It takes no memory before its first update."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._names, self._sources = list(tensors), [t.detach() for t in tensors.values()]
        self.values: list[Tensor] = []
        self.count = 0

    def update(self, share: float) -> None:
        if self.count:
            torch._foreach_lerp_(self.values, self._sources, share)
        else:
            self.values = [source.clone() for source in self._sources]
        self.count += 1

    def write(self) -> None:
        """Overwrite the live tensors with their average."""
        if self.count:
            torch._foreach_copy_(self._sources, self.values)

    def named(self) -> dict[str, Tensor] | None:
        return dict(zip(self._names, self.values, strict=True)) if self.count else None

    def load(self, named: Mapping[str, Tensor] | None, count: int) -> None:
        self.count = count
        pairs = zip(self._names, self._sources, strict=True)
        self.values = [torch.empty_like(t).copy_(named[name]) for name, t in pairs] if named else []


class WindowMean(Average):
    """The mean over a window of steps. It scores like weights after a cool-down of the rate."""

    window: tuple[int, int] | None = None

    def is_due(self, step: int, window: tuple[int, int] | None) -> bool:
        """Whether to sample this step. Neighbouring steps are alike, so a few are enough."""
        if window is None or not window[0] < step <= window[1]:
            return False
        return (window[1] - step) % max(1, (window[1] - window[0]) // _SAMPLES_PER_WINDOW) == 0

    def observe(self, step: int, window: tuple[int, int] | None) -> None:
        if self.is_due(step, window):
            self.count = self.count if window == self.window else 0
            self.window = window
            self.update(1 / (self.count + 1))


class MovingAverage(Average):
    """An exponential moving average. Its decay warms up, so the initial weights soon fade."""

    def observe(self, decay: float) -> None:
        self.update(1 - min(decay, (1 + self.count) / (10 + self.count)))


def learning_norms(model: nn.Module) -> list[Any]:
    """The BatchNorm layers that gather statistics. The model must be in training mode."""
    layers = (module for module in model.modules() if isinstance(module, _BatchNorm))
    return [layer for layer in layers if layer.training and layer.track_running_stats]


@contextmanager
def recomputing_statistics(norms: list[Any]) -> Iterator[None]:
    """Forward passes made inside replace the layers' statistics with their plain average."""
    momenta = [layer.momentum for layer in norms]
    for layer in norms:
        layer.reset_running_stats()
        layer.momentum, layer.training = None, True
    try:
        yield
    finally:
        for layer, momentum in zip(norms, momenta, strict=True):
            layer.momentum, layer.training = momentum, False
