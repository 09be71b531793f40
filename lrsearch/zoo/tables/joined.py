"""Several files as one table, such as a study's files for training, validation and test."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lrsearch.zoo.messages import raise_all
from lrsearch.zoo.tables.columns import ColumnType, are_gaps, read_values
from lrsearch.zoo.tables.numbers import Mask, Numbers
from lrsearch.zoo.tables.sheet import Sheet


@dataclass(frozen=True)
class Sheets:
    """`parts` has each file under the name of its split. Rows are counted through all of them."""

    parts: Mapping[str, Sheet]

    @property
    def main(self) -> Sheet:
        return next(iter(self.parts.values()))

    @cached_property
    def given(self) -> list[str]:
        """The split of each row's file."""
        return [split for split, part in self.parts.items() for _ in range(len(part.lines))]

    @property
    def notes(self) -> list[str]:
        return [note for part in self.parts.values() for note in part.notes]

    def where(self, row: int) -> str:
        split = self.given[row]
        return self.parts[split].where(row - self.given.index(split))

    def keeping(self, kept: Mask) -> Self:
        ends = np.cumsum([len(part.lines) for part in self.parts.values()])
        pairs = zip(self.parts.items(), np.split(kept, ends[:-1]), strict=True)
        return type(self)({split: part.keeping(own) for (split, part), own in pairs})

    def distinct(
        self, name: str, convert: Callable[[str], str] = str
    ) -> tuple[list[str], NDArray[Any]]:
        """A column's distinct texts after `convert`, and each row's index among them."""
        texts: list[str] = []
        indices = []
        for own, own_indices in (part.distinct(name) for part in self.parts.values()):
            indices.append(own_indices + len(texts))
            texts += map(convert, own.to_pylist())
        merged, distinct = pd.factorize(np.array(texts, dtype=object))
        return distinct.tolist(), merged[np.concatenate(indices)]

    def texts(self, name: str, convert: Callable[[str], str] = str) -> list[str]:
        distinct, indices = self.distinct(name, convert)
        return np.array(distinct, dtype=object)[indices].tolist()

    def gaps(self, name: str, spellings: Collection[str]) -> Mask:
        return np.concatenate(
            [are_gaps(part.cells(name), spellings) for part in self.parts.values()]
        )

    def values(
        self, name: str, held: ColumnType, fix: str = "list the column under data.categorical"
    ) -> Numbers:
        return np.concatenate([read_values(part, name, held, fix) for part in self.parts.values()])

    def require(self, name: str, missing: Mask) -> None:
        message = f"has no value in column {name!r}; fill it in or remove the row"
        raise_all([f"{self.where(row)}: {message}" for row in np.flatnonzero(missing).tolist()])
