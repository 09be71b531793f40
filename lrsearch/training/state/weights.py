"""Copying, comparing and loading a model's weights, also where it is large, pruned or quantized."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

LARGE = 2**16
"""A tensor with so many values is worth not copying, and not reading whole."""
_STRIDE = 101


class OtherEntriesError(RuntimeError):
    """A model and the weights for it have different entries. The arguments are their names."""

    def __str__(self) -> str:
        return f"Only one of them has {', '.join(self.args)}."


def host_copy(tensor: Tensor) -> Tensor:
    """A large frozen parameter on the CPU shares memory with its copy, until either is written."""
    is_frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
    if is_frozen and tensor.is_cpu and tensor.numel() >= LARGE:
        with suppress(RuntimeError):  # its memory is not torch's own
            return torch._lazy_clone(tensor.data)
    return tensor.data.to("cpu", copy=True)


def looks_equal(one: Tensor, other: Tensor) -> bool:
    """Whether two tensors are equal. Of large ones, this reads only evenly spread samples."""
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    stride = _STRIDE if one.numel() >= LARGE else 1
    return torch.equal(*(each.data.reshape(-1)[::stride].cpu() for each in (one, other)))


@torch.no_grad()
def load_where_it_fits(own: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    """Frozen weights that are right already stay unwritten, and so keep sharing their memory."""
    for name in own.keys() & wanted.keys():
        tensor, value = own[name], wanted[name]
        fits = isinstance(tensor, Tensor) and tensor.shape == value.shape
        if fits and not looks_equal(tensor, value):
            tensor.copy_(value)


def load_model(
    model: nn.Module, weights: Mapping[str, Any], may_lack: Collection[str] = ()
) -> None:
    """Load weights that have all of the model's entries, and no others."""
    match_pruning(model, weights)
    missing, unknown = model.load_state_dict(weights, strict=False)
    own = model.state_dict() if unknown else {}  # a quantized layer does not load its scales
    wrong = [key for key in unknown if key not in own]
    wrong += [key for key in missing if key not in may_lack]
    if wrong:
        raise OtherEntriesError(*wrong)
    for module in model.modules():
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, prune.BasePruningMethod):
                hook(module, ())  # this applies the mask, as the next forward pass would


def match_pruning(model: nn.Module, weights: Mapping[str, Any]) -> None:
    """Give the model a mask of `torch.nn.utils.prune` exactly where the weights have one."""
    for path, module in model.named_modules():
        for name in [name for name, _ in module.named_parameters(recurse=False)]:
            key = f"{path}.{name}".lstrip(".")
            if f"{key}_orig" in weights and f"{key}_mask" in weights:
                prune.identity(module, name)
            elif key not in weights and key.removesuffix("_orig") in weights:
                prune.remove(module, name.removesuffix("_orig"))
