"""One table as Arrow columns, each of which holds either numbers or trimmed text."""

import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lrsearch.core.errors import InputError, did_you_mean
from lrsearch.zoo.tables.numbers import Mask, WrittenNumbers


@dataclass(frozen=True)
class ReadOptions:
    """The study's keys that say how to read a file, where its content leaves a doubt."""

    delimiter: str | None = None
    decimal: str | None = None
    day_first: bool | None = None
    encoding: str | None = None
    sheet: str | None = None

    @classmethod
    def of(cls, keys: Mapping[str, Any]) -> Self:
        """Pick the options from the keys of a study's `data`."""
        return cls(**{each.name: keys.get(each.name) for each in fields(cls)})


@dataclass(frozen=True)
class Sheet:
    """`lines` has each row's line in the file. `decimal` and `day_first` are the study's.

    `declared_text` names the columns that a format with types, such as Parquet, holds as text.
    """

    path: Path
    columns: Mapping[str, Any]
    lines: NDArray[np.int64]
    delimiter: str = ","
    notes: Sequence[str] = ()
    decimal: str | None = None
    day_first: bool | None = None
    kept: Mask | None = None
    declared_text: Collection[str] = ()

    @classmethod
    def from_arrow(cls, table: Any, path: Path) -> Self:
        """Rows count from 1."""
        pairs = zip(table.column_names, table.columns, strict=True)
        # Columns of that name are pandas' row labels.
        columns = {k: _plain(v) for k, v in pairs if not k.startswith("__index_level_")}
        text = [each.name for each in table.schema if "string" in str(each.type)]
        return cls(path, columns, np.arange(1, table.num_rows + 1), declared_text=text)

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, path: Path) -> Self:
        def convert(column: pd.Series) -> Any:
            if column.dtype.kind in "iuf":
                return pa.array(column)
            return _as_text(column.astype(object).where(column.notna(), None))

        sheet = cls.from_arrow(pa.table({str(k): convert(v) for k, v in frame.items()}), path)
        text = [str(k) for k, v in frame.items() if pd.api.types.infer_dtype(v) == "string"]
        return replace(sheet, declared_text=text)

    def keeping(self, kept: Mask) -> Self:
        """Only these rows. `cells` filters one column at a time, which saves memory."""
        return self if kept.all() else replace(self, lines=self.lines[kept], kept=kept)

    def where(self, row: int) -> str:
        return f"{self.path}:{self.lines[row]}"

    def find(self, name: str) -> str | None:
        """The sheet's spelling of a column's name."""
        if name in self.columns:
            return name
        return next((own for own in self.columns if heading(own) == heading(name)), None)

    def lacks(self, name: str) -> str:
        """The message for a column that is not there."""
        hint = did_you_mean(name, self.columns)
        if len(self.columns) == 1:
            hint = (
                f", only {next(iter(self.columns))!r:.80}; if those are several, set data.delimiter"
            )
        return " ".join(
            [f"{self.path} has no column {name!r}{hint}", *map("({})".format, self.notes)]
        )

    def cells(self, name: str) -> Any:
        if (own := self.find(name)) is None:
            raise InputError(self.lacks(name))
        return self.columns[own] if self.kept is None else self.columns[own].filter(self.kept)

    def distinct(self, name: str) -> tuple[Any, NDArray[np.int32]]:
        """A column's distinct cells as text, in the order of the file, and each row's index."""
        coded = self.cells(name).dictionary_encode(null_encoding="encode").combine_chunks()
        texts = coded.dictionary
        return texts if is_text(texts) else _as_text(texts.to_pylist()), np.asarray(coded.indices)

    @cached_property
    def decimal_marks(self) -> set[str]:
        """The marks that the first rows show beyond doubt, in any column."""
        heads = (each[:1000].combine_chunks() for each in self.columns.values() if is_text(each))
        return {mark for head in heads if (mark := WrittenNumbers.of(head).shown_mark())}


def canonical(text: str) -> str:
    """What is left of a name or a category when case, spacing and a full stop do not count."""
    words = unicodedata.normalize("NFKC", text).replace("_", " ").casefold().split()
    return " ".join(words).removesuffix(".")


def heading(text: str) -> str:
    """The canonical form of a column's name, which some programs put in single quotes."""
    return canonical(text.strip("'"))


def is_text(cells: Any) -> bool:
    return cells.type == pa.string()


def _plain(cells: Any) -> Any:
    """Numbers stay as they are. Any other type becomes text, to be read like a CSV file's."""
    if pa.types.is_dictionary(cells.type):
        cells = cells.cast(cells.type.value_type)
    if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
        return cells.cast(pa.float32()) if cells.type == pa.float16() else cells
    if cells.type in (pa.string(), pa.large_string()):
        return pc.utf8_trim_whitespace(cells.cast(pa.string()).fill_null(""))
    return pa.chunked_array([_as_text(cells.to_pylist())])


def _as_text(values: Any) -> Any:
    def text(value: Any) -> str:
        is_gap = value is None or (isinstance(value, float) and np.isnan(value))
        return "" if is_gap else str(value).strip()

    return pa.array(map(text, values), pa.string())
