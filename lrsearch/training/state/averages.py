"""Averages of a branch's weights, and BatchNorm statistics to go with them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm  # these layers have no public base class

_SAMPLES_PER_WINDOW = 32


class Average:
    """A running average of some tensors, by name. It takes no memory before its first update.

    It is kept in fp32 at least, since half precision would round a small share of a step to zero.
    One that `is_on_host` is brought to the device for each update, a tensor at a time. So the same
    kernel computes it, and it has the same bits.
    """

    is_on_host = False

    def __init__(self, model: nn.Module | None = None) -> None:
        """With a `model`, its running statistics are averaged too."""
        self._parameters: dict[str, Tensor] = {}
        modules = {} if model is None else dict(model.named_modules())
        names = () if model is None else running_statistics(model)
        paths = {name: name.rpartition(".") for name in names}
        self._buffers = {name: (modules[owner], own) for name, (owner, _, own) in paths.items()}
        self._values: dict[str, Tensor] = {}
        self._is_widened = False
        self.count = 0

    def track(self, parameters: Mapping[str, Tensor]) -> None:
        """One that is new must not have changed so far, since its average starts at its value."""
        self._parameters = dict(parameters)
        self.load(self.named(), self.count)

    def _live(self) -> dict[str, Tensor]:
        """A module may assign a new tensor to a buffer, so those are looked up each time."""
        return self._parameters | {name: getattr(*place) for name, place in self._buffers.items()}

    @torch.no_grad()
    def update(self, share: float) -> None:
        live = self._live()
        if not self.count:
            self.load(live, 0)
        elif self.is_on_host or self._is_widened:  # a tensor at a time, to save memory
            for name, kept in self._values.items():
                moved = kept.to(live[name].device)
                torch._foreach_lerp_([moved], [live[name].to(kept.dtype)], share)
                kept.copy_(moved)
        else:
            torch._foreach_lerp_([*self._values.values()], [live[n] for n in self._values], share)
        self.count += 1

    @torch.no_grad()
    def write(self) -> None:
        """Overwrite the live tensors with their average."""
        if self.count:
            live = self._live()
            for name, value in self._values.items():
                live[name].copy_(value)

    def named(self) -> dict[str, Tensor] | None:
        return self._values if self.count else None

    def load(self, named: Mapping[str, Tensor] | None, count: int) -> None:
        self.count, self._values = count, {}
        for name, tensor in self._live().items() if named else ():
            device, dtype = "cpu" if self.is_on_host else tensor.device, average_type(tensor)
            self._is_widened |= dtype != tensor.dtype
            own = torch.empty_like(tensor.detach(), dtype=dtype, device=device)
            self._values[name] = own.copy_((named or {}).get(name, tensor).detach())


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


def average_type(tensor: Tensor) -> torch.dtype:
    """The type in which a tensor is averaged."""
    return torch.float32 if tensor.element_size() < 4 else tensor.dtype


def is_running_statistic(name: str) -> bool:
    """These are the only buffers that can be averaged. A mask or a queue, say, cannot."""
    return name.endswith(("running_mean", "running_var"))


def running_statistics(model: nn.Module) -> dict[str, Tensor]:
    return {name: buffer for name, buffer in model.named_buffers() if is_running_statistic(name)}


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
