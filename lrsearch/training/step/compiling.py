"""torch.compile for a model whose settings are searched.

It takes a number in a module for a constant. Each new value is compiled anew, and after eight the
model runs uncompiled. So a searched dropout rate is given to compiled code as a tensor.
"""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from lrsearch.training.job import Job

_DIMENSIONS_DROPPED_WHOLE = {nn.Dropout: 0, nn.Dropout1d: 1, nn.Dropout2d: 2, nn.Dropout3d: 3}


def compiled(model: nn.Module, job: Job) -> Any:
    net: Any = torch.compile(model)
    if not any(name.startswith("model.") for name in job.study.search.dimensions):
        return net
    layers: list[Any] = [m for m in model.modules() if type(m) in _DIMENSIONS_DROPPED_WHOLE]
    for layer in layers:
        vars(layer).update(forward=MethodType(_dropout, layer), rate=_Rate(job.runtime.device))

    def write_rates(*_: Any) -> None:
        for layer in layers:
            layer.rate.write(layer.p)

    net.register_forward_pre_hook(write_rates)  # this runs outside the compiled code
    return net


class _Rate:
    """A dropout rate on the device. Snapshots pass over it, since it follows the layer's `p`."""

    def __init__(self, device: torch.device) -> None:
        self._written, self.share_kept = 0.0, torch.ones((), device=device)

    def write(self, rate: float) -> None:
        if rate != self._written:
            self._written = rate
            self.share_kept.fill_(1 - rate)


def _dropout(layer: Any, input: Tensor) -> Tensor:
    if not torch.compiler.is_compiling():
        return type(layer).forward(layer, input)
    if not layer.training:
        return input
    whole, share_kept = _DIMENSIONS_DROPPED_WHOLE[type(layer)], layer.rate.share_kept
    shape = [*input.shape[: input.dim() - whole], *[1] * whole]
    is_kept = torch.rand(shape, device=input.device) < share_kept
    return input * torch.where(is_kept, 1 / share_kept, 0).to(input.dtype)
