"""BatchNorm over the samples of all ranks."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lrsearch.execution.ranks.group import ProcessGroup


def synchronize_norms(model: nn.Module, group: ProcessGroup, device: torch.device) -> None:
    """Change the model's layers in place. Their parameters and `state_dict` stay the same."""
    if device.type == "cuda":
        nn.SyncBatchNorm.convert_sync_batchnorm(model, group.for_device(device))
        return
    for layer in model.modules():
        if type(layer) in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d):
            vars(layer)["forward"] = partial(_synchronized_forward, layer, group)


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, group: ProcessGroup) -> Tensor:
        context.group = group
        return group.all_reduce(tensor.clone())

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None]:
        return context.group.all_reduce(grad.clone()), None


def _synchronized_forward(layer: Any, group: ProcessGroup, input: Tensor) -> Tensor:
    """BatchNorm across ranks on the CPU, for which torch's SyncBatchNorm has no kernels."""
    # Without gradients, every rank is recomputing the statistics on the same whole batches.
    if not (layer.training and torch.is_grad_enabled()):
        return type(layer).forward(layer, input)
    values = input.transpose(0, 1).flatten(1).double()
    ones = torch.full_like(values[:, 0], values.shape[1])
    moments = torch.stack([ones, values.sum(1), values.square().sum(1)])
    count, first, second = _AllReduce.apply(moments, group)
    mean = first / count
    variance = second / count - mean.square()
    if layer.track_running_stats:
        batches = layer.num_batches_tracked.add_(1)
        share = 1 / float(batches) if layer.momentum is None else layer.momentum
        unbiased = variance * count / (count - 1)
        for running, value in ((layer.running_mean, mean), (layer.running_var, unbiased)):
            running.lerp_(value.detach().to(running.dtype), share)
    scale = (variance + layer.eps).rsqrt() * (layer.weight if layer.affine else 1)
    shift = (0 if layer.bias is None else layer.bias) - mean * scale
    shape = (-1, *[1] * (input.dim() - 2))
    return input * scale.to(input.dtype).view(shape) + shift.to(input.dtype).view(shape)
