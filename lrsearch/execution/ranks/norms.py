"""BatchNorm over the samples of all ranks.

Each layer stays what it is, and only its call of `batch_norm` is replaced. torch's own conversion
swaps the layers, which drops the activation inside timm's and puts frozen ones in training mode.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules._functions import SyncBatchNorm  # the kernels behind nn.SyncBatchNorm
from torch.nn.modules.batchnorm import _BatchNorm  # these layers have no public base class
from torch.overrides import TorchFunctionMode

from lrsearch.execution.ranks.group import ProcessGroup


def synchronize_norms(model: nn.Module, group: ProcessGroup) -> None:
    """Change the model's layers in place. Their parameters and `state_dict` stay the same."""

    def forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # Without gradients, every rank is recomputing the statistics on the same whole batches.
        if not (layer.training and torch.is_grad_enabled()):
            return type(layer).forward(layer, *args, **kwargs)
        with _AcrossRanks(group):
            return type(layer).forward(layer, *args, **kwargs)

    for layer in model.modules():
        if isinstance(layer, _BatchNorm) and not isinstance(layer, nn.SyncBatchNorm):
            vars(layer)["forward"] = MethodType(forward, layer)


class _AcrossRanks(TorchFunctionMode):
    def __init__(self, group: ProcessGroup) -> None:
        super().__init__()
        self._group = group

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is functional.batch_norm and kwargs["training"]:
            return self._batch_norm(*args, **kwargs)
        return function(*args, **(kwargs or {}))

    def _batch_norm(
        self,
        input: Tensor,
        *running: Any,
        weight: Any,
        bias: Any,
        momentum: float,
        eps: float,
        **_: Any,
    ) -> Tensor:
        group = self._group
        if input.is_cuda:
            ranks = group.for_device(input.device), group.size
            return SyncBatchNorm.apply(input, weight, bias, *running, eps, momentum, *ranks)
        values = input.transpose(0, 1).flatten(1).double()
        ones = torch.full_like(values[:, 0], values.shape[1])
        moments = torch.stack([ones, values.sum(1), values.square().sum(1)])
        count, first, second = _AllReduce.apply(moments, group)
        mean = first / count
        variance = second / count - mean.square()
        for kept, value in zip(running, (mean, variance * count / (count - 1)), strict=True):
            if kept is not None:
                kept.lerp_(value.detach().to(kept.dtype), momentum)
        scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
        shift = (0 if bias is None else bias) - mean * scale
        shape = (-1, *[1] * (input.dim() - 2))
        return input * scale.to(input.dtype).view(shape) + shift.to(input.dtype).view(shape)


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, group: ProcessGroup) -> Tensor:
        context.group = group
        return group.all_reduce(tensor.clone())

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None]:
        return context.group.all_reduce(grad.clone()), None
