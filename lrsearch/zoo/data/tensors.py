"""Data that is held as tensors, on the training device if there is room."""

from typing import Any

import torch
from torch import Tensor

from lrsearch.zoo.data.loader import DataSource, Rows
from lrsearch.zoo.transfers import send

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


def _memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return torch.mps.recommended_max_memory() if device.type == "mps" else 0
