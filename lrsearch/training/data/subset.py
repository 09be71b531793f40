"""Choosing validation batches that can stand for all of them, however the rows are ordered.

The part must hold its share of everything that can be counted in the batches: each class, each
label of several, and the spread of the other numbers, in which outliers show.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lrsearch.core.records import FEWEST_RUNG_BATCHES
from lrsearch.training.nested import leaves_by_path, sample_count

_TOLERANCE = 0.2
"""How far the part's share of anything may be from its share of the rows."""
_FEWEST = 5
"""The part must have so many samples of each class."""
_MOST_VALUES = 256
"""More whole numbers than this, with several in a row, are tokens or quantities and not classes."""
_MOST_PIXELS = 2**17
"""Of a batch of images, only about so many numbers are looked at."""

Table = NDArray[np.float64]
"""A row for each batch, and a column for each thing that is counted."""


def representative_batches(batches: Iterable[Any], length: int, share: float) -> list[int] | None:
    """The indices of about a `share` of the `length` batches, or None if no such part is found."""
    count = max(FEWEST_RUNG_BATCHES, round(length * share))
    if count >= length:
        return None
    rows, profiles = [], defaultdict[str, _Profile](_Profile)
    for index, batch in enumerate(batches):
        rows.append(sample_count(batch))
        for path, leaf in leaves_by_path(batch):
            if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
                leaf = torch.tensor(leaf, device="cpu")
            if isinstance(leaf, torch.Tensor) and leaf.dim() and leaf.numel():
                profiles[path].add(index, leaf)
    if not profiles or len(rows) != length:
        return None
    counts = [column for each in profiles.values() for column in each.counts(length)]
    if any(0 < column.sum() * count / length < _FEWEST for column in counts):
        return None
    columns = [np.array(rows), *counts, *(each.spread(length) for each in profiles.values())]
    shares = np.stack([column / column.sum() for column in columns if column.sum() > 0], 1)
    return _balanced(shares, count)


def _balanced(shares: Table, count: int) -> list[int] | None:
    """One batch from each of `count` stretches, exchanged until all columns match the first."""
    stretches = np.array_split(np.arange(len(shares)), count)
    chosen = [int(stretch[len(stretch) // 2]) for stretch in stretches]

    def errors(totals: Table) -> Table:
        return totals / np.maximum(totals[..., :1], 1e-12) - 1

    for _ in range(4):
        for place, stretch in enumerate(stretches):
            totals = shares[chosen].sum(0)
            if np.abs(errors(totals)).max() <= _TOLERANCE / 4:
                return chosen
            trials = errors(totals - shares[chosen[place]] + shares[stretch])
            chosen[place] = int(stretch[np.square(trials).sum(1).argmin()])
    return chosen if np.abs(errors(shares[chosen].sum(0))).max() <= _TOLERANCE else None


class _Profile:
    """What one entry of the batches holds, by batch."""

    def __init__(self) -> None:
        self._moments: dict[int, tuple[int, float, float]] = {}
        self._values: dict[float, dict[int, int]] | None = defaultdict(dict)
        self._flags: dict[int, Table] | None = {}
        self._is_labels = False

    def add(self, index: int, tensor: torch.Tensor) -> None:
        if tensor.layout != torch.strided or tensor.is_complex():
            return
        self._is_labels = tensor.numel() == len(tensor) and not tensor.is_floating_point()
        if tensor.dim() > 2:  # an odd stride meets all columns of an image
            tensor = tensor.flatten()[:: tensor.numel() // _MOST_PIXELS | 1]
        numbers = np.nan_to_num(tensor.detach().cpu().double().numpy(), nan=0, posinf=0, neginf=0)
        self._moments[index] = numbers.size, numbers.sum(), np.square(numbers).sum()
        if self._values is not None and (numbers == numbers.round()).all():
            for value, count in zip(*np.unique(numbers, return_counts=True), strict=True):
                self._values[value][index] = count
            if len(self._values) > _MOST_VALUES and not self._is_labels:
                self._values = None
        else:
            self._values = None
        are_flags = numbers.ndim == 2 and numbers.min() >= 0 and numbers.max() <= 1
        if self._flags is not None and are_flags:
            self._flags[index] = numbers.sum(0)
        else:
            self._flags = None

    def counts(self, length: int) -> list[Table]:
        """For each class or flag, how many of it each batch has."""
        values = list((self._values or {}).values())
        if all(sum(by_batch.values()) == 1 for by_batch in values):  # these number the rows
            values = []
        columns = [_by_batch(by_batch, length) for by_batch in values]
        if self._flags and len({len(sums) for sums in self._flags.values()}) == 1:
            sums = np.stack(list(self._flags.values()), 1)
            columns += [_by_batch(dict(zip(self._flags, s, strict=True)), length) for s in sums]
        return columns

    def spread(self, length: int) -> Table:
        """Each batch's sum of squared distances from the mean of all. Classes have none."""
        if self._values or not self._moments:
            return np.zeros(length)
        size, total, squares = np.array(list(self._moments.values())).T
        mean = total.sum() / size.sum()
        distances = np.maximum(squares - 2 * mean * total + size * mean**2, 0)
        return _by_batch(dict(zip(self._moments, distances, strict=True)), length)


def _by_batch(numbers: dict[int, Any], length: int) -> Table:
    column = np.zeros(length)
    column[list(numbers)] = list(numbers.values())
    return column
