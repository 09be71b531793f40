"""A table file as columns of text, whichever program and country it was saved in."""

import csv
import difflib
import io
import itertools
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lrsearch.config.text import decode
from lrsearch.core.errors import InputError, did_you_mean

SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".parquet", ".pq")
_DELIMITERS = ",;\t|"
_INVISIBLE = dict.fromkeys(map(ord, "\0\x1a\u200b\ufeff"))
_TOTALS = {"total", "totals", "grand total", "sum", "summe", "gesamt", "totaal", "totale"}
_SAMPLE = 100
"""The header is looked for in this many lines."""

Record = tuple[int, list[str]]
"""A row's line number and its cells."""


@dataclass(frozen=True)
class Sheet:
    path: Path
    columns: Mapping[str, Sequence[str]]
    lines: Sequence[int]
    delimiter: str = ","
    notes: Sequence[str] = ()

    def where(self, row: int) -> str:
        return f"{self.path}:{self.lines[row]}"

    def find(self, name: str) -> str | None:
        """The sheet's spelling of a column's name."""
        if name in self.columns:
            return name
        return next((own for own in self.columns if canonical(own) == canonical(name)), None)

    def lacks(self, name: str) -> str:
        return f"{self.path} has no column {name!r}{did_you_mean(name, self.columns)}"

    def cells(self, name: str) -> Sequence[str]:
        if (own := self.find(name)) is None:
            raise InputError(self.lacks(name))
        return self.columns[own]


def canonical(text: str) -> str:
    """What is left of a name or a category when case, spacing and a full stop do not count."""
    words = unicodedata.normalize("NFKC", text).replace("_", " ").casefold().split()
    return " ".join(words).removesuffix(".")


def read_sheet(path: Path, expected: Collection[str], encoding: str | None = None) -> Sheet:
    """Read a table. The `expected` column names tell its header from any title above it."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot be read as a table: {error.strerror}") from error
    if raw.startswith(b"PAR1"):
        return _parquet(path)
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise InputError(f"{path}: is a workbook or an archive; save the table as CSV or Parquet")
    try:
        text, used = decode(raw, encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        message = f"is not {encoding or 'UTF-8'} text; set data.encoding"
        raise InputError(f"{path}:{line}: {message}") from None
    note = f"{path.name} is not UTF-8 and was read as Windows-1252; data.encoding changes that."
    notes = [note] if used == "cp1252" and not encoding else []
    text = unicodedata.normalize("NFC", text).translate(_INVISIBLE)
    delimiter, (line, header) = _find_header(text, path, expected)
    if above := [n for n, _ in itertools.takewhile(lambda r: r[0] < line, _rows(text, delimiter))]:
        notes.append(f"{path.name}: the header is on line {line}; skipped {len(above)} above it.")
    try:
        body = list(_rows(text, delimiter, strict=True, after=line))
    except csv.Error as error:
        raise InputError(f"{path}:{error}") from None

    asides = {n for n, cells in body if cells == header or _is_comment(cells, len(header))}
    if asides:
        notes.append(
            f"{path.name}: skipped comments or repeated headers on lines {sorted(asides)}."
        )
    if not (body := [record for record in body if record[0] not in asides]):
        raise InputError(f"{path}: has a header but no rows")
    columns = _columns(path, (line, header), body)
    *others, last = (cells[0] for _, cells in body)
    if canonical(last).removesuffix(":") in _TOTALS and last not in others:
        raise InputError(f"{path}:{body[-1][0]}: looks like a row of totals; remove it")
    return Sheet(path, columns, [number for number, _ in body], delimiter, notes)


def _rows(text: str, delimiter: str, strict: bool = False, after: int = 0) -> Iterator[Record]:
    """The rows that hold anything. `strict` refuses a quote that swallows the lines below it."""
    lines = itertools.islice(io.StringIO(text, newline=None), after, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    start = after + 1
    try:
        for cells in reader:
            if strict and cells and cells[-1].endswith("\n") and text.count('"') % 2:
                raise csv.Error("a quote is never closed")
            if any(cells := [cell.strip() for cell in cells]):
                yield start, cells
            start = after + reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise csv.Error(f"{start}: {error}") from None


def _find_header(text: str, path: Path, expected: Collection[str]) -> tuple[str, Record]:
    wanted = {canonical(name) for name in expected}

    def candidates() -> Iterator[tuple[tuple[int, ...], str, Record]]:
        for delimiter in _DELIMITERS:
            rows = list(itertools.islice(_rows(text, delimiter), _SAMPLE))
            for index, (line, cells) in enumerate(rows):
                names = {canonical(cell) for cell in cells if cell}
                if re.match("(?i)sep=", cells[0]) or _is_comment(cells, 2):
                    continue
                # A near miss still marks the header, where the message about it will point.
                near = sum(bool(difflib.get_close_matches(w, names, 1, 0.7)) for w in wanted)
                fits = all(len(below) == len(cells) for _, below in rows[index + 1 : index + 3])
                words = sum(not re.fullmatch(r"[-+\d.,e]+", name) for name in names)
                yield (len(names & wanted), near, words, fits, -line), delimiter, (line, cells)

    if not (best := max(candidates(), default=None)):
        raise InputError(f"{path}: is empty")
    return best[1], best[2]


def _is_comment(cells: Sequence[str], width: int) -> bool:
    return width > 1 and cells[0].startswith("#") and not any(cells[1:]) and len(cells) < width


def _columns(path: Path, header: Record, body: Sequence[Record]) -> dict[str, Sequence[str]]:
    line, names = header
    named = max(index for index, name in enumerate(names) if name) + 1
    for number, cells in body:
        # Programs that leave out a row's empty last cells do exist, but so do cut-off files.
        if len(cells) < named or any(cells[len(names) :]):
            raise InputError(
                f"{path}:{number}: has {len(cells)} cells, but the header on line {line} has "
                f"{named}: {', '.join(cells)!r:.80}"
            )
    columns: dict[str, Sequence[str]] = {}
    filled = itertools.zip_longest(*(cells for _, cells in body), fillvalue="")
    for index, (name, column) in enumerate(zip(names, filled, strict=False)):
        if name in columns:
            raise InputError(f"{path}:{line}: two columns are called {name!r}")
        if name or any(column):
            columns[name or f"Unnamed: {index}"] = column
    return columns


def _parquet(path: Path) -> Sheet:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.read_table(path)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path}: is a damaged Parquet file: {error}") from error
    if not table.num_rows:
        raise InputError(f"{path}: has no rows")
    # Columns of that name are pandas' row labels.
    columns = {k: v for k, v in table.to_pydict().items() if not k.startswith("__index_level_")}
    return sheet_of(columns, path)


def sheet_of(columns: Mapping[Any, Sequence[Any]], path: Path) -> Sheet:
    """Typed columns as text, so that they are read like any file's. Rows count from 1."""
    texts = {
        str(name): ["" if each is None or each != each else str(each).strip() for each in values]
        for name, values in columns.items()
    }
    return Sheet(path, texts, range(1, 1 + max(map(len, texts.values()), default=0)))
