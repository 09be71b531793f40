"""BatchNorm over the samples of all ranks."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from lrsearch.execution.ranks.group import ProcessGroup


def synchronize_norms(model: nn.Module, team: ProcessGroup, device: torch.device) -> None:
    """Change the model's layers in place. Their parameters and `state_dict` stay the same."""
    if device.type == "cuda":
        nn.SyncBatchNorm.convert_sync_batchnorm(model, team.group(device))
        return
    for layer in model.modules():
        if type(layer) in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d):
            layer.__class__ = _HostSyncBatchNorm
            vars(layer)["team"] = team


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, team: ProcessGroup) -> Tensor:
        context.team = team
        return team.total(tensor.clone())

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None]:
        return context.team.total(grad.clone()), None


class _HostSyncBatchNorm(_BatchNorm):
    """Torch's SyncBatchNorm has kernels for GPUs only."""

    team: ProcessGroup

    def forward(self, input: Tensor) -> Tensor:
        # Without gradients, every rank is recomputing the statistics on the same whole batches.
        if not (self.training and torch.is_grad_enabled()):
            return super().forward(input)
        values = input.transpose(0, 1).flatten(1).double()
        ones = torch.full_like(values[:, 0], values.shape[1])
        moments = torch.stack([ones, values.sum(1), values.square().sum(1)])
        count, first, second = _Total.apply(moments, self.team)
        mean = first / count
        variance = second / count - mean.square()
        if self.track_running_stats:
            self._track(mean.detach(), (variance * count / (count - 1)).detach())
        scale = (variance + self.eps).rsqrt() * (self.weight if self.affine else 1)
        shift = (0 if self.bias is None else self.bias) - mean * scale
        shape = (-1, *[1] * (input.dim() - 2))
        return input * scale.to(input.dtype).view(shape) + shift.to(input.dtype).view(shape)

    def _check_input_dim(self, input: Tensor) -> None:
        """It stands in for layers of any number of dimensions."""

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        batches = self.get_buffer("num_batches_tracked").add_(1)
        share = 1 / float(batches) if self.momentum is None else self.momentum
        for name, value in (("running_mean", mean), ("running_var", variance)):
            (running := self.get_buffer(name)).lerp_(value.to(running.dtype), share)
