"""Getting tensors to a device without making the host wait for it."""

import functools

import torch
from torch import Tensor


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a host tensor without making the host wait for a GPU's queue."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@functools.lru_cache(maxsize=64)
def constant(
    values: tuple[float, ...], device: torch.device, dtype: torch.dtype = torch.float32
) -> Tensor:
    """A few numbers on a device, sent there once and not at every step."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device=device)
