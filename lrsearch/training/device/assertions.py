"""Device-side assertions. One that fails leaves CUDA unusable for the rest of the process.

The error surfaces at some later call, perhaps while another branch is training. So the GPU keeps a
note in host memory of which branch it has got to.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_NO_BRANCH = -1
_FATAL = ("device-side assert", "illegal memory access", "unspecified launch failure")


def is_device_lost(error: BaseException) -> bool:
    """cuBLAS and cuDNN may report it first in words of their own; cleaning up then raises this."""
    if isinstance(error, RuntimeError) and any(words in str(error) for words in _FATAL):
        return True
    return error.__context__ is not None and is_device_lost(error.__context__)


@functools.cache
def _notes(device: torch.device) -> tuple[Tensor, Tensor]:
    with torch.inference_mode(False):
        on_host = torch.full((), _NO_BRANCH, device="cpu").pin_memory()
        return on_host, torch.empty_like(on_host, device=device)


def note_branch(device: torch.device, branch: int = _NO_BRANCH) -> None:
    """Say whose work comes next. The note is queued, so it arrives only if all before it worked."""
    on_host, on_device = _notes(device)
    on_host.copy_(on_device.fill_(branch), non_blocking=True)


def last_branch_on(device: torch.device) -> int | None:
    """The branch whose work a lost device was doing, if it was doing any branch's."""
    branch = int(_notes(device)[0]) if _notes.cache_info().currsize else _NO_BRANCH
    return None if branch == _NO_BRANCH else branch


def binary_cross_entropy(inputs: Tensor, targets: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """torch's own, but it passes NaN on as other losses do, where torch's would assert."""
    is_nan = inputs.isnan() | targets.isnan()
    inputs, targets = inputs.where(~is_nan, 0.5), targets.where(~is_nan, 0.5)
    loss = functional.binary_cross_entropy(inputs, targets, *args, **kwargs)
    return loss.where(~(is_nan if loss.dim() else is_nan.any()), torch.nan)
