"""Numbers and dates from cells of text. What could be read in two ways is refused, not guessed."""

import contextlib
import re
import unicodedata
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lrsearch.core.errors import InputError
from lrsearch.zoo.tables.sheet import Sheet

Numbers = NDArray[np.float64]

_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "--", "\u2014", "\\n"}
_ORNAMENTS = str.maketrans("\u2212", "-", " '\u2019$€£¥₹")
_NUMBER = {
    point: re.compile(
        rf"[-+]?(?:(?:\d+|[1-9]\d{{0,2}}(?:\{group}\d{{2,3}})*\{group}\d{{3}})(?:\{point}\d*)?"
        rf"|\{point}\d+)(?:[eE][-+]?\d+)?"
    )
    for point, group in (".,", ",.")
}
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_CALENDARS = (
    *("%Y/%m/%d", "%d.%m.%Y", "%d.%m.%y", "%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y"),
    *("%d-%m-%Y", "%m-%d-%Y", "%d-%b-%Y", "%d-%b-%y", "%d %b %Y", "%d %B %Y"),
    *("%b %d, %Y", "%B %d, %Y"),
)
_MOSTLY = 0.8
"""With this share of numbers or dates, a column's other cells are mistakes, not categories."""


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


class Cells:
    """Reads the columns of one sheet. Missing values become NaN."""

    def __init__(self, sheet: Sheet, decimal: str | None) -> None:
        self.sheet, self.decimal = sheet, decimal

    def type_of(self, name: str) -> str:
        """Whether a column holds a "number", a "date" or a "category"."""
        filled = [cell for cell in self.sheet.cells(name) if not is_missing(cell)]
        sample = filled[:: len(filled) // 200 + 1]
        numbers = sum(any(_number(cell, mark) is not None for mark in ".,") for cell in sample)
        if numbers >= _MOSTLY * len(sample):
            return "number"
        dates = sum(bool(_layouts(cell)) for cell in sample[:20])
        return "date" if dates >= _MOSTLY * len(sample[:20]) else "category"

    def read(self, name: str, type: str) -> Numbers:
        return self.dates(name) if type == "date" else self.numbers(name)

    def numbers(self, name: str) -> Numbers:
        cells = self.sheet.cells(name)
        if self.decimal != "," and self.sheet.delimiter != ";":
            with contextlib.suppress(ValueError):  # the usual case, many times faster
                values = np.array([cell or "nan" for cell in cells], dtype=np.float64)
                if not np.isinf(values).any():
                    return values
        mark = self.decimal or self._mark(name)
        values = np.full(len(cells), np.nan)
        for row, cell in enumerate(cells):
            if is_missing(cell):
                continue
            if (value := _number(cell, mark)) is None or np.isinf(value):
                fix = "correct it, leave it empty, or list the column under data.categorical"
                raise self._error(name, row, f"is not a number like the others; {fix}")
            values[row] = value
        return values

    def dates(self, name: str) -> Numbers:
        """In days since 1970."""
        cells = self.sheet.cells(name)
        firsts = {cell: row for row, cell in reversed([*enumerate(cells)]) if not is_missing(cell)}
        ordered = sorted(firsts, key=firsts.__getitem__)
        layouts = _layouts(ordered[0]) if ordered else ["iso"]
        readings: dict[str, dict[str, float]] = {layout: {} for layout in layouts}
        for cell in ordered:
            for layout in list(readings):
                if (day := _day(cell, layout)) is None:
                    del readings[layout]
                else:
                    readings[layout][cell] = day
            if not readings:
                raise self._error(name, firsts[cell], "is not a date like the others")
        days, *others = readings.values()
        for cell in ordered:
            if any(other[cell] != days[cell] for other in others):
                fix = "write dates as 2024-12-31"
                raise self._error(name, firsts[cell], f"may be day or month first; {fix}")
        return np.array([days.get(cell, np.nan) for cell in cells])

    def _mark(self, name: str) -> str:
        """The decimal mark that the column shows, or else the one that the other columns show."""
        cells = self.sheet.cells(name)
        if mark := _shown_mark(cells):
            return mark
        doubtful = (n for n, cell in enumerate(cells) if _number(cell, ".") != _number(cell, ","))
        if (row := next(doubtful, None)) is None:
            return "."
        if len(self._marks) == 1:
            return next(iter(self._marks))
        if "," not in cells[row] and self.sheet.delimiter != ";":
            return "."
        fix = 'set data.decimal to "." or ","'
        raise self._error(name, row, f"may have a decimal or a thousands mark; {fix}")

    @cached_property
    def _marks(self) -> set[str]:
        return {mark for cells in self.sheet.columns.values() if (mark := _shown_mark(cells))}

    def _error(self, name: str, row: int, problem: str) -> InputError:
        cell = self.sheet.cells(name)[row]
        return InputError(f"{self.sheet.where(row)}: {cell!r:.60} in column {name!r} {problem}")


def _shown_mark(cells: Sequence[str]) -> str | None:
    """The mark of the first number that can be read in only one way."""
    for cell in cells:
        if "." in cell or "," in cell:
            marks = [mark for mark in ".," if _number(cell, mark) is not None]
            if len(marks) == 1:
                return marks[0]
    return None


def _number(cell: str, mark: str) -> float | None:
    text, scale = unicodedata.normalize("NFKC", cell).translate(_ORNAMENTS), 1.0
    if text.startswith("(") and text.endswith(")"):  # an accountant's minus
        text, scale = text[1:-1], -1.0
    elif text.endswith("-"):  # SAP's
        text, scale = text[:-1], -1.0
    if text.endswith("%"):
        text, scale = text[:-1], scale / 100
    if not _NUMBER[mark].fullmatch(text):
        return None
    return scale * float(text.replace("," if mark == "." else ".", "").replace(",", "."))


def _layouts(cell: str) -> list[str]:
    if not re.search(r"\d[-/. ]", cell) and not re.search(r"\d, ", cell):
        return []
    return [layout for layout in ("iso", *_CALENDARS) if _day(cell, layout) is not None]


def _day(cell: str, layout: str) -> float | None:
    for clock in _CLOCKS if ":" in cell else [""]:
        with contextlib.suppress(ValueError):
            if layout == "iso":
                moment = datetime.fromisoformat(cell)
            else:
                moment = datetime.strptime(cell, layout + clock)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / 86400
    return None
