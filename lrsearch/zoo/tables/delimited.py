"""CSV and its relatives: finding the header among titles, and reading the rows below it."""

import csv
import difflib
import io
import itertools
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from lrsearch.config.text import open_text
from lrsearch.core.errors import InputError
from lrsearch.zoo.messages import listed
from lrsearch.zoo.tables.aligned import AlignedColumns
from lrsearch.zoo.tables.numbers import Mask
from lrsearch.zoo.tables.sheet import ReadOptions, Sheet, canonical, heading

_DELIMITERS = ",;\t| "
_INVISIBLE = "\0\x1a\u200b\ufeff"
_TOTALS = {"total", "totals", "grand total", "sum", "summe", "gesamt", "totaal", "totale"}
_BLOCK = 2**21
"""The characters that are parsed at a time."""
HEADER_ROWS = 100
"""The header is looked for in this many rows."""

Record = tuple[int, list[str]]
"""A row's line number and its cells."""
Part = tuple[Any, Sequence[int]]
"""Some rows as an Arrow table of text, and their line numbers."""


def read_delimited(
    file: IO[bytes], path: Path, expected: Collection[str], options: ReadOptions
) -> Sheet:
    """The `expected` column names tell the header from any title above it."""
    text, delimiter = open_text(file, options.encoding, "surrogateescape"), options.delimiter
    blocks = _blocks(text, path)
    lines, first = next(blocks, (range(0), ""))
    if delimiter in (None, " ") and (layout := AlignedColumns.find(first, expected)):
        first, delimiter = layout.with_tabs(first, lines.start, path), "\t"
        blocks = ((each, layout.with_tabs(block, each.start, path)) for each, block in blocks)
    heads = {
        each: list(itertools.islice(_records(first, each), HEADER_ROWS))
        for each in delimiter or _DELIMITERS
    }
    delimiter, (line, names) = find_header(heads, path, expected)
    *above, rest = first.split("\n", line)
    header = line, _mended(names, above[-1], delimiter, heads[delimiter], line)
    parts = [
        _parse_regular(block, numbers, delimiter, len(header[1]))
        or as_part(_records(block, delimiter, numbers.start, path), header, path)
        for numbers, block in itertools.chain([(lines[line:], rest)], blocks)
    ]
    notes = []
    if text.encoding == "cp1252" and not options.encoding:
        notes.append("is not UTF-8 and was read as Windows-1252; data.encoding changes that.")
    return replace(as_sheet(parts, header, path, notes), delimiter=delimiter)


def _blocks(text: io.TextIOWrapper, path: Path) -> Iterator[tuple[range, str]]:
    """Runs of whole rows, each with the numbers of its lines."""
    line = 1
    while True:
        try:
            if not (block := text.read(_BLOCK) + text.readline()):
                return
            block += _rest_of_quote(text) if '"' in block and block.count('"') % 2 else ""
            if not block.isascii():
                block.encode()  # fails on bytes that were not decoded
                block = unicodedata.normalize("NFC", block)
        except (UnicodeEncodeError, UnicodeDecodeError) as error:
            line += error.object.count("\n", 0, error.start) if isinstance(error.object, str) else 0
            name = text.encoding.upper().replace("_", "-").replace("ASCII", "UTF-8")
            raise InputError(f"{path}:{line}: is not {name} text; set data.encoding") from None
        for character in filter(block.__contains__, _INVISIBLE):
            block = block.replace(character, "")
        block += "" if block.endswith("\n") else "\n"
        yield (lines := range(line, line + block.count("\n"))), block
        line = lines.stop


def _rest_of_quote(text: Iterable[str]) -> str:
    """The lines up to a closing quote. There may be none, as after 5" for inches."""
    lines = []
    for line in itertools.islice(text, 10_000):
        lines.append(line)
        if line.count('"') % 2:
            break
    return "".join(lines)


def _parse_regular(block: str, lines: range, delimiter: str, width: int) -> Part | None:
    """Arrow's fast parse, if each line is one ordinary row. Else None."""
    if delimiter == " " and any(each in f"\n{block}" for each in ("  ", "\t", " \n", "\n ")):
        return None
    if ' "' in block and re.search(rf'(?m)(^|{re.escape(delimiter)}) +"', block):
        return None  # Arrow would not take this quote for one
    raw, names = block.encode(), [str(index) for index in range(width)]
    reading = pyarrow.csv.ReadOptions(
        use_threads=False, block_size=len(raw) + 1, column_names=names
    )
    as_text = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
    try:
        parsing = pyarrow.csv.ParseOptions(delimiter=delimiter)
        table = pyarrow.csv.read_csv(pa.BufferReader(raw), reading, parsing, as_text)
    except pa.ArrowInvalid:
        return None
    if table.num_rows != len(lines) or table.columns[-1][-1].as_py().endswith("\n"):
        return None
    if not block.isascii() or any(space in block for space in " \t" if space != delimiter):
        table = pa.table(list(map(pc.utf8_trim_whitespace, table.columns)), names)
    return table, lines


def _records(
    block: str, delimiter: str, start: int = 1, path: Path | None = None
) -> Iterator[Record]:
    """The rows that hold anything. With a `path`, a quote that is never closed is refused."""
    lines = io.StringIO(block.replace("\t", " ") if delimiter == " " else block)
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), start
    try:
        for cells in reader:
            if path and cells and cells[-1].endswith("\n") and block.count('"') % 2:
                raise csv.Error
            if any(cells := [cell.strip() for cell in cells]):
                yield line, cells[:-1] if delimiter == " " and not cells[-1] else cells
            line = start + reader.line_num
    except csv.Error:  # also raised for a cell of over 128 KiB, which has the same cause
        if path:
            raise InputError(f"{path}:{line}: a quote is never closed") from None


def find_header(
    heads: Mapping[str, Sequence[Record]], path: Path, expected: Collection[str]
) -> tuple[str, Record]:
    """The header, and its key in `heads`: the first rows by each delimiter, or of each sheet."""
    wanted = {heading(name) for name in expected}
    candidates = [
        (key, index, {heading(cell) for cell in cells if cell})
        for key, rows in heads.items()
        for index, (_, cells) in enumerate(rows)
        if not (re.match("(?i)sep=", cells[0]) or _is_comment(cells, 2))
        # Titles and names hold spaces too, so spaces count as delimiters only if rows agree.
        and (key != " " or len(heads) == 1 or _fits(rows, index, slack=1))
    ]
    if not candidates:
        raise InputError(f"{path}: is empty")
    most = max(len(names & wanted) for *_, names in candidates)
    is_divided = any(key != " " and len(names) > 1 for key, _, names in candidates)
    for line, cells in () if most or is_divided else heads.get(" ", ()):
        if wanted < set(map(heading, cells)):
            raise InputError(
                f"{path}:{line}: looks like a header with spaces between its names, but the rows "
                "below have other numbers of cells. Quote cells that hold spaces, or save it as CSV"
            )

    def rank(candidate: tuple[str, int, set[str]]) -> tuple[int, ...]:
        key, index, names = candidate
        # A near miss still marks the header, where the message about it will point.
        misses = sorted(wanted - names)[:10]
        near = sum(bool(difflib.get_close_matches(miss, names, 1, 0.7)) for miss in misses)
        words = sum(not re.fullmatch(r"[-+\d.,e]+", name) for name in names)
        divides = key != " " and len(names) > 1
        return near, divides, words, _fits(heads[key], index), -heads[key][index][0]

    key, index, _ = max((each for each in candidates if len(each[2] & wanted) == most), key=rank)
    return key, heads[key][index]


def _fits(rows: Sequence[Record], index: int, slack: int = 0) -> bool:
    """Whether the two rows below a row are as wide as it is."""
    return all(
        abs(len(row) - len(rows[index][1])) <= slack for _, row in rows[index + 1 : index + 3]
    )


def _is_comment(cells: Sequence[str], width: int) -> bool:
    """A lone cell that starts with #, or the fence around a table pasted from Markdown."""
    return cells[0].startswith(("#", "```")) and not any(cells[1:]) and len(cells) < width


def _mended(
    names: list[str], text: str, delimiter: str, rows: Sequence[Record], line: int
) -> list[str]:
    """The names of a header that NumPy or R wrote with one cell more or less than the rows."""
    widths = {len(cells) for number, cells in rows if number > line}
    if delimiter == " " and names[0] == "#" and widths == {len(names) - 1}:
        return names[1:]
    if delimiter in " \t" and text.startswith('"') and widths == {len(names) + 1}:
        return ["", *names] if any(cells[-1] for number, cells in rows if number > line) else names
    return names


def as_part(records: Iterable[Record], header: Record, path: Path) -> Part:
    """Rows of the header's width. A comment becomes a repeated header, which is skipped later."""
    header_line, names = header
    width, named = len(names), max(index for index, name in enumerate(names) if name) + 1
    lines, rows = [], []
    for line, cells in records:
        cells = names if _is_comment(cells, width) else cells
        # Programs that leave out a row's empty last cells do exist, but so do cut-off files.
        if len(cells) < named or any(cells[width:]):
            raise InputError(
                f"{path}:{line}: has {len(cells)} cells, but the header on line {header_line} "
                f"has {named}: {', '.join(cells)!r:.80}"
            )
        lines.append(line)
        rows.append(cells + [""] * (width - named))
    columns = {str(n): pa.array([row[n] for row in rows], pa.string()) for n in range(width)}
    return pa.table(columns), lines


def as_sheet(parts: Sequence[Part], header: Record, path: Path, notes: list[str]) -> Sheet:
    """Join the parts, without empty rows and repeated headers. `notes` are about the file."""
    (line, names), table = header, pa.concat_tables(table for table, _ in parts)
    lines = np.concatenate([np.asarray(lines, np.int64) for _, lines in parts])
    if line > 1:
        notes.append(f"has its header on line {line}; what stands above it was skipped.")
    if (repeated := _rows_equal_to(names, table)).any():
        notes.append(
            f"has comments or repeated headers; skipped lines {listed([*lines[repeated]])}."
        )
    if (skipped := repeated | _rows_equal_to([""] * len(names), table)).any():
        table, lines = table.filter(~skipped), lines[~skipped]
    if not len(lines):
        raise InputError(f"{path}: has a header but no rows")
    columns = {}
    for index, (name, cells) in enumerate(zip(names, table.columns, strict=True)):
        if name in columns:
            raise InputError(f"{path}:{line}: two columns are called {name!r}")
        if name or pc.any(pc.not_equal(cells, "")).as_py():
            columns[name or f"Unnamed: {index}"] = cells
    first = next(iter(columns.values()))
    last = first[-1].as_py()
    if canonical(last).removesuffix(":") in _TOTALS and first.index(last).as_py() == len(lines) - 1:
        raise InputError(f"{path}:{lines[-1]}: looks like a row of totals; remove it")
    return Sheet(path, columns, lines, notes=[f"{path.name} {note}" for note in notes])


def _rows_equal_to(cells: Sequence[str], table: Any) -> Mask:
    equal = np.ones(table.num_rows, dtype=bool)
    for column, cell in zip(table.columns, cells, strict=True):
        if equal.any():
            equal &= np.asarray(pc.equal(column, cell))
    return equal
