"""What a column holds, and its values. What could be read in two ways is refused, not guessed."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lrsearch.core.errors import InputError
from lrsearch.zoo.tables.dates import look_like_dates, read_dates
from lrsearch.zoo.tables.numbers import (
    Mask,
    Numbers,
    WrittenNumbers,
    cast_plain,
    is_currency,
    matches,
    same_unit,
)
from lrsearch.zoo.tables.sheet import Sheet, is_text

# The spellings of "no value", in lower case. Fewer count among text, where "none" may be a class.
NO_CLASS = frozenset({"", "na", "n/a", "#n/a", "n.a.", "<na>", "nan", "null", "(null)", "?", "\\n"})
NO_CATEGORY = frozenset(
    {"", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "--", "\u2014", "\\n"}
)
NO_NUMBER = NO_CLASS | NO_CATEGORY | {".", "..", "...", "\u2013", "nat", "unknown", "missing"}
NO_NUMBER |= {"#div/0!", "#value!", "#num!", "#null!", "#ref!", "#name?"}  # empty in a workbook too

_SAMPLE = 1000
_COMPACT_DATE = r"^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(\.0)?$"
_MOSTLY = 0.8
"""With this share of numbers or dates, a column's other cells are mistakes, not categories."""


@dataclass(frozen=True)
class ColumnType:
    """`type` is "number", "date" or "category". The rest is what the training file showed.

    With None as their `unit`, numbers are read leniently, as `data.numeric` asks: currencies and
    percentages may be mixed, and 2- is -2.
    """

    type: str
    unit: str | None = None
    day_first: bool | None = None


CATEGORY = ColumnType("category", "")
ANY_NUMBER = ColumnType("number")


def are_gaps(cells: Any, spellings: Collection[str] = NO_NUMBER) -> Mask:
    if not is_text(cells):
        return np.asarray(pc.is_null(cells, nan_is_null=True))
    return np.asarray(pc.is_in(pc.ascii_lower(cells), pa.array(list(spellings))))


def infer_type(sheet: Sheet, name: str) -> ColumnType:
    """Decided on a sample. Reading the column then refuses each cell that does not fit."""
    sample = _sample(sheet.cells(name))
    if len(sample) >= 10 and matches(sample, _COMPACT_DATE).all():
        return ColumnType("date", "")
    if not is_text(sheet.cells(name)) or (len(sample) and cast_plain(sample, ".") is not None):
        return ColumnType("number", "")
    if not matches(sample, r"\pN").any():
        return CATEGORY
    written = WrittenNumbers.of(sample)
    valid = (written.fits(".") | written.fits(",")) & ~written.odd_spaces
    valid &= ~written.doubtful_minus()
    some = sample.take(np.arange(0, len(sample), len(sample) // 100 + 1))
    if (valid & (written.units == "")).mean() < _MOSTLY <= look_like_dates(some).mean():
        return ColumnType("date", "", _shown_order(read_dates(_filled(sheet, name)[0])))
    unit = next((each for each, _ in Counter(written.units[valid]).most_common()), "")
    fitting = valid & [
        not each or (same_unit(each, unit) if unit else is_currency(each)) for each in written.units
    ]
    if fitting.mean() >= _MOSTLY or _is_quantity(np.array(sample.to_pylist()), valid, fitting):
        return ColumnType("number", unit)
    return CATEGORY


def _sample(cells: Any) -> Any:
    """Filled cells from all over the column, as text."""

    def spaced(cells: Any) -> Any:
        return cells.take(np.arange(0, len(cells), len(cells) // _SAMPLE + 1)).combine_chunks()

    some = spaced(cells)
    if len(filled := some.filter(~are_gaps(some))) < len(some) / 2:
        filled = spaced(cells.filter(~are_gaps(cells)))
    return filled.cast(pa.string())


def _is_quantity(texts: Any, valid: Mask, fitting: Mask) -> bool:
    """Whether these are measurements among markers such as <0.5, and not grades or codes."""
    numbers, others = set(texts[valid]), set(texts[~valid])
    if len(numbers) < len(others):
        return False
    decimals = sum(bool(re.search(r"\d[.,]\d", each)) for each in numbers)
    markers = {re.sub(r"[-\d.,]", "", each) for each in texts[~fitting]}
    return decimals >= 3 or (len(numbers) > 10 and len(markers) <= 4)


def numeric_example(sheet: Sheet, name: str) -> str | None:
    """A cell that could not be read, if a column of categories looks like numbers or dates."""
    sample = _sample(sheet.cells(name))
    numeric = matches(sample, r"^\PL{0,3}\d|\b(19|20)\d\d\b")
    if len(sample.unique()) <= 2 or numeric.mean() < 0.5:
        return None
    unread = ~matches(sample, r"^[-+]?[\d.,]+$")
    return sample[int(np.argmax(2 * unread + numeric))].as_py()


def read_values(sheet: Sheet, name: str, held: ColumnType, fix: str) -> Numbers:
    """Numbers, or dates as days since 1970. Gaps are NaN. `fix` ends a message about a cell."""
    if held.type == "number" and (values := _plain_numbers(sheet, name, held)) is not None:
        return values
    texts, indices = _filled(sheet, name)
    try:
        read = _dates if held.type == "date" else _numbers
        return np.append(read(texts, sheet, held, fix) if len(texts) else [], np.nan)[indices]
    except _CellError as error:
        index, problem = error.args
        where, cell = sheet.where(int(np.argmax(indices == index))), texts[index].as_py()
        raise InputError(f"{where}: {cell!r:.60} in column {name!r} {problem}") from None


class _CellError(Exception):
    """The index of a text, and what is wrong with it."""


def _refuse(wrong: Mask, problem: str) -> None:
    if wrong.any():
        raise _CellError(int(wrong.argmax()), problem)


def _filled(sheet: Sheet, name: str) -> tuple[Any, Any]:
    """The distinct cells that are no gaps, and each row's index among them; -1 for a gap."""
    texts, indices = sheet.distinct(name)
    filled = ~are_gaps(texts)
    return texts.filter(filled), np.where(filled, filled.cumsum() - 1, -1)[indices]


def _plain_numbers(sheet: Sheet, name: str, held: ColumnType) -> Numbers | None:
    """The values of an ordinary column, at Arrow's speed. None if a cell needs a closer look."""
    cells = sheet.cells(name)
    values: Numbers | None
    if not is_text(cells):
        values = np.asarray(cells, dtype=np.float64)
    else:
        mark = sheet.decimal or WrittenNumbers.of(cells[:100].combine_chunks()).shown_mark()
        if not mark and pc.any(pc.match_substring(cells, ".")).as_py():
            doubt = held.unit is not None and "," in sheet.decimal_marks
            if doubt or sheet.delimiter == ";":
                return None
        if (values := cast_plain(cells, mark or ".")) is None:
            values = cast_plain(pc.if_else(are_gaps(cells), None, cells), mark or ".")
    if values is None or np.isinf(values).any():
        return None
    return None if held.unit == "%" and (abs(values) > 1).any() else values


def _numbers(texts: Any, sheet: Sheet, held: ColumnType, fix: str) -> Numbers:
    written = WrittenNumbers.of(texts)
    values = written.values(
        sheet.decimal or written.shown_mark() or _likely_mark(written, sheet, held)
    )
    stray = f"is not a number like the others; correct it, leave it empty, or {fix}"
    _refuse(np.isnan(values), stray)
    units = dict.fromkeys(written.units)
    if held.unit is None:
        other = [unit for unit in units if unit not in ("", "%") and not is_currency(unit)]
        _refuse(np.isin(written.units, other), stray)
        return values
    _refuse(written.odd_spaces, stray)
    _refuse(
        written.doubtful_minus(),
        f"may be a grade or a negative number; list it under data.numeric, or {fix}",
    )

    unit = held.unit or next(filter(is_currency, units), "")
    other = [each for each in units if each and not same_unit(each, unit)]
    usual = f"is in {unit}" if unit else "has no unit"
    _refuse(
        np.isin(written.units, other),
        f"differs from the column, which {usual}; use one unit, or {fix}",
    )
    # 300 among 5k is another unit too. A file with no units at all is taken to be in training's.
    bare = (written.units == "") & (abs(values) > (1 if unit == "%" else 0))
    if unit == "%" or (len(units) > 1 and not is_currency(unit)):
        _refuse(bare, f"lacks the column's unit, {unit}; add it, or {fix}")
    return values


def _likely_mark(written: WrittenNumbers, sheet: Sheet, held: ColumnType) -> str:
    """The decimal mark of a column in which every number fits both, like 12 and 1,234."""
    doubtful = matches(written.digits, "[.,]") & written.fits(".")
    if not doubtful.any():
        return "."
    only_points = sheet.delimiter != ";" and not matches(written.digits, ",").any()
    marks = sheet.decimal_marks
    # "3,5" in one column may be a list, so it does not suffice to make another's 1.234 a thousand.
    if len(marks) == 1 and not (only_points and marks == {","} and held.unit is not None):
        return next(iter(marks))
    if not only_points or marks == {","}:
        _refuse(doubtful, 'may have a decimal or a thousands mark; set data.decimal to "." or ","')
    return "."


def _dates(texts: Any, sheet: Sheet, held: ColumnType, fix: str) -> Numbers:
    readings = read_dates(texts)
    orders = (sheet.day_first, _shown_order(readings), held.day_first)
    day_first = next((order for order in orders if order is not None), None)
    days = readings[bool(day_first)]
    _refuse(
        np.isnan(days), f"is not a date like the others; write it as 2024-12-31 23:59, or {fix}"
    )
    if day_first is None:
        fix = "set data.day_first to true or false, or write dates as 2024-12-31"
        _refuse(days != readings[True], f"may be day or month first; {fix}")
    return days


def _shown_order(readings: dict[bool, Numbers]) -> bool | None:
    """Whether the day comes first, if one order fits more cells than the other does."""
    day_first, month_first = (np.isfinite(readings[order]).sum() for order in (True, False))
    return None if day_first == month_first else bool(day_first > month_first)
