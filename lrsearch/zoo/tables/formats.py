"""Opening a table file, whose format and compression are told by its content, not its name."""

import bz2
import gzip
import io
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet
from python_calamine import CalamineError, CalamineWorkbook

from lrsearch.config.text import open_text
from lrsearch.core.errors import InputError, StudyError, did_you_mean
from lrsearch.zoo.messages import listed
from lrsearch.zoo.tables.delimited import (
    HEADER_ROWS,
    Record,
    as_part,
    as_sheet,
    find_header,
    read_delimited,
)
from lrsearch.zoo.tables.sheet import ReadOptions, Sheet

SUFFIXES = (
    *(".csv", ".tsv", ".tab", ".txt", ".dat", ".parquet", ".pq", ".json", ".jsonl"),
    *(".xlsx", ".xls", ".ods", ".gz", ".bz2", ".xz", ".zst", ".zip"),
)
_DECOMPRESSORS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": lambda file: io.BytesIO(pa.input_stream(file, "zstd").read()),
}
_ZIP, _OLD_EXCEL = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_JSON = rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"'
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, CalamineError)


def read_sheet(path: Path, expected: Collection[str], options: ReadOptions) -> Sheet:
    """Read a table. The `expected` column names tell its header from any title above it."""
    try:
        with ExitStack() as opened:
            file = _unpacked(opened.enter_context(path.open("rb")), path, opened)
            sheet = _read(file, path, expected, options)
    except _DAMAGE as error:
        reason = getattr(error, "strerror", None) or f"it is damaged or incomplete ({error})"
        raise InputError(f"{path}: cannot be read as a table: {reason}") from error
    if not len(sheet.lines):
        raise InputError(f"{path}: has no rows")
    return replace(sheet, decimal=options.decimal, day_first=options.day_first)


def _peek(file: IO[bytes]) -> bytes:
    start = file.read(512)
    file.seek(0)
    return start


def _unpacked(file: IO[bytes], path: Path, opened: ExitStack) -> IO[bytes]:
    start = _peek(file)
    for signature, decompress in _DECOMPRESSORS.items():
        if re.match(signature, start):
            return opened.enter_context(decompress(file))
    if not start.startswith(_ZIP):
        return file
    archive = opened.enter_context(zipfile.ZipFile(file))
    names = [name for name in archive.namelist() if not re.search(r"/$|(^|/)(\.|__MACOSX)", name)]
    if {"[Content_Types].xml", "content.xml"} & {*names}:  # a workbook is a ZIP file too
        file.seek(0)
        return file
    tables = [name for name in names if name.lower().endswith(SUFFIXES)] or names
    if len(tables) != 1:
        raise InputError(
            f"{path}: holds {listed(tables) or 'no file'}; unpack the one table to use"
        )
    try:
        return opened.enter_context(archive.open(tables[0]))
    except RuntimeError as error:  # a password, or a compression that Python lacks
        raise InputError(f"{path}: {error}; unpack the table first") from error


def _read(file: IO[bytes], path: Path, expected: Collection[str], options: ReadOptions) -> Sheet:
    start = _peek(file)
    if start.startswith(b"PAR1"):
        try:
            return Sheet.from_arrow(pyarrow.parquet.ParquetFile(file).read(), path)
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{path}: is a damaged Parquet file: {error}") from error
    if start.startswith((_ZIP, _OLD_EXCEL)):
        return _read_workbook(file, path, expected, options)
    if start[257:262] == b"ustar":
        raise InputError(f"{path}: is a tar archive; unpack the table first")
    if {".json", ".jsonl"} & {*path.suffixes} or re.match(_JSON, start):
        return _read_json(open_text(file, options.encoding), path)
    return read_delimited(file, path, expected, options)


def _read_json(file: IO[str], path: Path) -> Sheet:
    """A list of objects, or an object on each line."""
    try:
        text = file.read().lstrip("\ufeff \t\n")
        lines = map(json.loads, filter(str.strip, text.split("\n")))
        frame = pd.DataFrame(json.loads(text) if text.startswith("[") else list(lines))
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{path}: should be a JSON list of rows, or a row a line: {error}"
        ) from error
    return Sheet.from_frame(frame, path)


def _read_workbook(
    file: IO[bytes], path: Path, expected: Collection[str], options: ReadOptions
) -> Sheet:
    def text(value: Any) -> str:
        if isinstance(value, float):  # as a CSV export would have it
            return str(value).removesuffix(".0").replace(".", options.decimal or ".")
        return str(value).strip()

    def records(name: str, most: int | None = None) -> list[Record]:
        sheet = book.get_sheet_by_name(name, load_merged_cells=False)
        texts = ([*map(text, row)] for row in sheet.to_python(skip_empty_area=False, nrows=most))
        return [(number, cells) for number, cells in enumerate(texts, 1) if any(cells)]

    book = CalamineWorkbook.from_filelike(file)
    names = book.sheet_names
    if options.sheet and options.sheet not in names and len(names) > 1:
        message = f"{path} has no sheet {options.sheet!r}{did_you_mean(options.sheet, names)}"
        raise StudyError.at(("data", "sheet"), message)
    heads = {name: records(name, HEADER_ROWS) for name in names}
    chosen = {options.sheet: heads[options.sheet]} if options.sheet in heads else heads
    name, (line, header) = find_header(chosen, path, expected)
    alike = [other for other, rows in chosen.items() if any(row == header for _, row in rows)]
    if len(alike) > 1:
        raise InputError(
            f"{path}: the sheets {listed(alike)} have the same columns; set data.sheet"
        )
    part = as_part((each for each in records(name) if each[0] > line), (line, header), path)
    note = f"has {len(names)} sheets, and {name!r} was read; data.sheet changes that."
    return as_sheet([part], (line, header), path, [note] if len(chosen) > 1 else [])
