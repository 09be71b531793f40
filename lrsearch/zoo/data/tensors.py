"""Data that is held as tensors, on the training device if there is room."""

import functools
from typing import Any

import torch
from torch import Tensor

from lrsearch.zoo.data.loader import DataSource, Rows

_DEVICE_SHARE = 0.2
"""The most of a device's memory that data may take; the rest is for branches."""


class TensorSource(DataSource):
    """Inputs and targets, batched by indexing."""

    def __init__(self, inputs: Tensor, targets: Tensor) -> None:
        self.inputs, self.targets = inputs, targets
        self._placed: dict[torch.device, tuple[Tensor, Tensor]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_placed": {}}

    def finish(self, fetched: Rows, seed: int, device: torch.device) -> tuple[Tensor, Tensor]:
        if device not in self._placed:
            size = self.inputs.nbytes + self.targets.nbytes
            place = device if size <= _DEVICE_SHARE * _memory_of(device) else torch.device("cpu")
            self._placed[device] = self.inputs.to(place), self.targets.to(place)
        inputs, targets = self._placed[device]
        rows = send(torch.from_numpy(fetched), inputs.device)
        return send(inputs.index_select(0, rows), device), send(targets[rows], device)

    def leave_device(self) -> None:
        self._placed.clear()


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


def _memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return torch.mps.recommended_max_memory() if device.type == "mps" else 0
