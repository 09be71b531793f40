"""Metrics that are plain functions. They see a whole set at once, since F1 or AUC is no mean."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lrsearch.training.device.memory import wait_for
from lrsearch.training.nested import holds_samples, map_tensors, size_in_bytes, tensors_in

VALIDATION_BYTES, TRAINING_BYTES = 512 * 2**20, 64 * 2**20
"""The most that a branch may collect. The second is smaller since checkpoints hold it."""

Batch = tuple[Any, int]
"""A pair of predictions and targets, and its number of rows."""


class UnevenError(Exception):
    """Batches differ in more than their number of rows, so they make no single tensor."""


def on_host(pair: Any) -> Any:
    """A copy that does not make a GPU wait. Call `wait_for` before reading it."""
    return map_tensors(lambda t: t.detach().to("cpu", copy=True, non_blocking=t.is_cuda), pair)


def size_of(batch: Batch) -> int:
    arrays = (part.nbytes for part in batch[0] if isinstance(part, np.ndarray))
    return size_in_bytes(batch[0]) + sum(arrays)


def apply(
    name: str, function: Any, batches: Sequence[Batch], device: torch.device, is_lenient: bool
) -> dict[str, float]:
    """A function's values for all batches together. UnevenError says that they cannot be joined.

    If it `is_lenient`, a ValueError means no value, as that of AUC for a single class does.
    """

    def call(pair: Any) -> dict[str, float]:
        try:
            result = function(*map_tensors(lambda t: t.to(device, copy=True), pair))
        except ValueError:
            if is_lenient or not all(t.isfinite().all() for t in tensors_in(pair)):
                return {}
            raise
        return {column: float(value) for column, value in flattened(name, result).items()}

    wait_for(device)
    pairs, rows = zip(*batches, strict=True)
    with suppress(UnevenError):
        return call(_joined_pair(pairs, rows))
    # Sequences of different lengths. A function that gives the same with each position as a row of
    # its own can see them all that way.
    with suppress(RuntimeError, IndexError, ValueError):
        flat = [_by_position(*pair) for pair in pairs]
        if all(map(_agree, map(call, flat), map(call, pairs))):
            return call(_joined_pair(flat, rows))
    raise UnevenError


def flattened(name: str, result: Any) -> dict[str, Any]:
    """A metric's result by column: its own name, or those of its components."""
    if not isinstance(result, Mapping):
        return {name: result}
    return {f"{name}_{part}" if part == "loss" else str(part): v for part, v in result.items()}


def _agree(one: Mapping[str, float], other: Mapping[str, float]) -> bool:
    return one.keys() == other.keys() and all(
        math.isclose(one[name], other[name], rel_tol=1e-5) or math.isnan(other[name])
        for name in one
    )


def _by_position(predictions: Any, targets: Any) -> tuple[Tensor, Tensor]:
    """A batch of N sequences or images, as one of many that are each a single position long."""
    if not (isinstance(predictions, Tensor) and isinstance(targets, Tensor)):
        raise UnevenError
    ones = [1] * (targets.dim() - 1)
    if predictions.shape[: targets.dim()] == targets.shape:
        rest = predictions.shape[targets.dim() :]
        return predictions.reshape(-1, *ones, *rest), targets.reshape(-1, *ones)
    classes = predictions.shape[1]
    return predictions.movedim(1, -1).reshape(-1, classes, *ones), targets.reshape(-1, *ones)


def _joined_pair(pairs: Sequence[Any], rows: Sequence[int]) -> tuple[Any, ...]:
    return tuple(_joined(side, rows) for side in zip(*pairs, strict=True))


def _joined(parts: Sequence[Any], rows: Sequence[int]) -> Any:
    first = parts[0]
    if len(parts) == 1 or first is None:
        return first
    if isinstance(first, Tensor | np.ndarray):
        if not first.ndim or any(part.shape[1:] != first.shape[1:] for part in parts):
            raise UnevenError
        return torch.cat(list(parts)) if isinstance(first, Tensor) else np.concatenate(parts)
    if isinstance(first, Mapping) and all(part.keys() == first.keys() for part in parts):
        return {key: _joined([part[key] for part in parts], rows) for key in first}
    if not isinstance(first, list | tuple):
        raise UnevenError
    is_even = all(len(part) == len(first) for part in parts)
    are_arrays = all(isinstance(item, Tensor | np.ndarray) for item in first)
    if not (is_even and are_arrays) or all(map(holds_samples, parts, rows)):
        return [item for part in parts for item in part]
    return type(first)(_joined(field, rows) for field in zip(*parts, strict=True))
