"""Columns as inputs to a model, in training and in prediction alike."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lrsearch.zoo.tables.columns import NO_CATEGORY, ColumnType
from lrsearch.zoo.tables.joined import Sheets
from lrsearch.zoo.tables.numbers import Numbers
from lrsearch.zoo.tables.sheet import canonical

_SYNONYMS = {"yes": "true", "no": "false"}

Encoded = list[NDArray[np.float32]]
"""The one or two columns of numbers that a feature becomes."""


@dataclass(frozen=True, kw_only=True)
class Feature(ColumnType):
    """A column that the model learns from, with what its training rows showed.

    A number or date becomes (value - center) / scale, and 0 in an empty cell. If training had
    `gaps`, a second column is 1 in empty cells. A category becomes its index in `levels`, or -1.
    """

    name: str
    center: float = 0.0
    scale: float = 1.0
    gaps: bool = False
    levels: Sequence[str] = ()

    def encode(self, sheets: Sheets) -> Encoded:
        if self.type == "category":
            return self.encode_levels(*sheets.distinct(self.name, level_of))
        return self.encode_values(sheets.values(self.name, self))

    def encode_levels(self, texts: Sequence[str], indices: NDArray[np.int64]) -> Encoded:
        index = {level: position for position, level in enumerate(self.levels)}
        return [np.array([index.get(text, -1) for text in texts], dtype=np.float32)[indices]]

    def encode_values(self, values: Numbers) -> Encoded:
        gaps = np.isnan(values)
        scaled = np.where(gaps, 0, (values - self.center) / self.scale)
        return [each.astype(np.float32) for each in [scaled, gaps][: 1 + self.gaps]]


def level_of(cell: str) -> str:
    """A category's name, in which case and spacing do not count. "" stands for no value."""
    level = "" if cell.lower() in NO_CATEGORY else canonical(cell).removesuffix(".0")
    return _SYNONYMS.get(level, level)


def as_tensor(encoded: Sequence[Encoded]) -> Tensor:
    columns = [column for each in encoded for column in each]
    rows = np.empty((len(columns[0]), len(columns)), dtype=np.float32)
    for start in range(0, len(rows), 4096):  # in pieces that fit the CPU's cache
        piece = slice(start, start + 4096)
        np.stack([column[piece] for column in columns], axis=1, out=rows[piece])
    return torch.from_numpy(rows)


def level_counts(features: Sequence[Feature]) -> list[int]:
    """For each encoded column, the number of its category's levels, or 0 if it holds numbers."""
    return [len(feature.levels) for feature in features for _ in range(1 + feature.gaps)]


def one_hot_layout(features: Sequence[Feature]) -> tuple[tuple[int, ...], ...]:
    """The arguments of `one_hot`: each output's column, and its level or -1 for a number."""
    counts = enumerate(level_counts(features))
    pairs = [(column, level) for column, count in counts for level in range(count) or [-1]]
    return tuple(zip(*pairs, strict=True))


def one_hot(encoded: Tensor, columns: Tensor, levels: Tensor) -> Tensor:
    """Replace each category's index by a column of 0 and 1 for each of its levels."""
    inputs = encoded.index_select(1, columns)
    return inputs.where(levels < 0, inputs == levels)
