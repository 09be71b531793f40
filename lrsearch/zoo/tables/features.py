"""Columns as inputs to a model, with statistics from the training rows alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from lrsearch.zoo.data.loader import DataSource, Rows
from lrsearch.zoo.data.prepared import listed
from lrsearch.zoo.data.tensors import TensorSource, constant
from lrsearch.zoo.tables.columns import NO_CATEGORY, ColumnType
from lrsearch.zoo.tables.joined import Sheets
from lrsearch.zoo.tables.numbers import Numbers
from lrsearch.zoo.tables.sheet import canonical
from lrsearch.zoo.tables.target_columns import mean_and_std

MAX_CATEGORIES = 100
_SYNONYMS = {"yes": "true", "no": "false"}

Encoded = list[NDArray[np.float32]]
"""A feature's columns of numbers. A category has one: the index of its level, or -1."""


@dataclass(frozen=True, kw_only=True)
class Feature(ColumnType):
    """A number or date is standardized, with its mean in gaps and a flag if training had `gaps`.

    A category is one-hot over `levels`; any other value is all zeros.
    """

    name: str
    mean: float = 0.0
    std: float = 1.0
    gaps: bool = False
    levels: Sequence[str] = ()

    def encode(self, sheets: Sheets) -> Encoded:
        if self.type == "category":
            return self.encode_levels(*sheets.distinct(self.name, _level))
        return self.encode_values(sheets.values(self.name, self))

    def encode_levels(self, texts: Sequence[str], indices: Rows) -> Encoded:
        index = {level: position for position, level in enumerate(self.levels)}
        return [np.array([index.get(text, -1) for text in texts], dtype=np.float32)[indices]]

    def encode_values(self, values: Numbers) -> Encoded:
        gaps = np.isnan(values)
        scaled = np.where(gaps, 0, (values - self.mean) / self.std)
        return [each.astype(np.float32) for each in [scaled, gaps][: 1 + self.gaps]]

    def unseen(self, sheets: Sheets) -> str | None:
        """A note on categories that training did not teach."""
        found = sheets.distinct(self.name, _level)[0] if self.levels else ()
        if new := sorted({*found} - {*self.levels, ""}):
            return f"In {self.name}, rare or unknown in training and taken as none: {listed(new)}."
        return None


def _level(cell: str) -> str:
    level = "" if cell.lower() in NO_CATEGORY else canonical(cell).removesuffix(".0")
    return _SYNONYMS.get(level, level)


def fit_feature(
    sheets: Sheets, name: str, held: ColumnType, train: Rows, is_stated: bool
) -> tuple[Feature, Encoded] | None:
    """None for a column that the training rows cannot teach anything about.

    A constant category is kept only if the study has stated its type.
    """
    if held.type == "category":
        texts, indices = sheets.distinct(name, _level)
        codes, seen = pd.factorize(indices[np.sort(train)])  # ties go to the level that comes first
        counts = np.bincount(codes)
        common = np.argsort(-counts, kind="stable")[:MAX_CATEGORIES]
        if not any(levels := sorted(texts[seen[each]] for each in common if counts[each] > 1)):
            return None
        if len(seen) == 1 and not is_stated:
            return None
        feature = Feature(**vars(held), name=name, levels=levels)
        return feature, feature.encode_levels(texts, indices)
    values = sheets.values(name, held)
    if (gaps := np.isnan(trained := values[train])).all():
        return None
    mean, std = map(float, mean_and_std(trained[~gaps]))
    feature = Feature(**vars(held), name=name, mean=mean, std=std, gaps=bool(gaps.any()))
    return feature, feature.encode_values(values)


@dataclass(frozen=True)
class OneHot:
    """Expands the indices of categories. Done batch by batch, a category takes 4 bytes a row.

    For each of the model's inputs, `columns` has the encoded column that it comes from, and
    `levels` the index that makes it 1, or -1 for a number.
    """

    columns: tuple[int, ...]
    levels: tuple[int, ...]

    @classmethod
    def of(cls, features: Sequence[Feature]) -> Self:
        encoded: list[Any] = []
        for feature in features:
            encoded += (
                [range(len(feature.levels))] if feature.levels else [[-1]] * (1 + feature.gaps)
            )
        pairs = [(column, level) for column, levels in enumerate(encoded) for level in levels]
        return cls(*zip(*pairs, strict=True))

    def __call__(self, encoded: Tensor) -> Tensor:
        if max(self.levels) < 0:
            return encoded
        levels = constant(self.levels, encoded.device)
        inputs = encoded.index_select(1, constant(self.columns, encoded.device, torch.int64))
        return inputs.where(levels < 0, inputs == levels)


def as_tensor(encoded: Sequence[Encoded]) -> Tensor:
    columns = [column for each in encoded for column in each]
    rows = np.empty((len(columns[0]), len(columns)), dtype=np.float32)
    for start in range(0, len(rows), 4096):  # in pieces that fit the CPU's cache
        piece = slice(start, start + 4096)
        np.stack([column[piece] for column in columns], axis=1, out=rows[piece])
    return torch.from_numpy(rows)


@dataclass(frozen=True)
class TableSource(DataSource):
    tensors: TensorSource
    one_hot: OneHot

    def finish(self, fetched: Rows, seed: int, device: torch.device) -> tuple[Tensor, Tensor]:
        encoded, targets = self.tensors.finish(fetched, seed, device)
        return self.one_hot(encoded), targets
