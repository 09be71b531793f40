"""Telling a column that numbers the rows from one that measures something.

Row numbers say nothing about new rows. Yet in a table that is sorted by its target they give the
target away, in validation too, so a model that learns from them looks far better than it is.
"""

import numpy as np

from lrsearch.core.errors import StudyError
from lrsearch.zoo.tables.columns import ColumnType, read_values
from lrsearch.zoo.tables.labelled import LabelledRows
from lrsearch.zoo.tables.numbers import Numbers, matches

_FEWEST_ROWS = 20
_YEARS = (1500, 2100)


def numbers_the_rows(rows: LabelledRows, name: str, held: ColumnType) -> bool:
    """Whether to leave a column out. One that could be either, and would matter, is refused."""
    sheet = rows.sheets.main
    head = sheet.cells(name)[:1000].cast("string")
    if held != ColumnType("number", "") or matches(head, r"\.\d*[1-9]\d{3}").any():
        return False  # the pattern spares reading most columns of fractions twice
    values = read_values(sheet, name, held, "list the column under data.categorical")
    known = np.flatnonzero(~np.isnan(values))
    values = values[known]
    if len(values) < _FEWEST_ROWS or (values % 1).any() or abs(values).max() >= 2**63:
        return False
    if _YEARS[0] <= values.min() and values.max() <= _YEARS[1]:
        return False

    targets = rows.values.numpy()[known[np.argsort(values, kind="stable")]]
    is_quantity = rows.targets.kind == "regression"
    if _is_a_count(values):
        if not is_quantity or _is_sorted(targets) or not _has_a_trend(targets):
            return True
    elif not (_is_monotonic(values) and _is_sorted(targets, by_class=not is_quantity)):
        return False
    raise StudyError.at(
        ("data", "ignore"),
        f"{name!r} seems to number the rows, and the target goes along with it. If it is an "
        "identifier, list it here; if new rows have it as a measurement, under data.numeric",
    )


def _is_a_count(values: Numbers) -> bool:
    """Whether the values lie so close together that measurements would repeat, and they do not."""
    gaps = np.diff(np.unique(values)).astype(np.int64)
    if not len(gaps):
        return False
    crowding = len(values) * np.gcd.reduce(gaps) / np.median(gaps)
    repeats = len(values) - len(gaps) - 1
    # By chance, about a third of `crowding` would be repeats.
    return bool(crowding >= _FEWEST_ROWS and repeats <= crowding / 50)


def _is_monotonic(values: Numbers) -> bool:
    steps = np.diff(values)
    return bool((steps > 0).all() or (steps < 0).all())


def _is_sorted(targets: Numbers, by_class: bool = False) -> bool:
    """Whether a target only rises or only falls; or `by_class`, whether each class is one block."""
    steps = np.diff(targets.reshape(len(targets), -1), axis=0)
    if by_class:
        return bool(steps.any(axis=1).sum() < len(np.unique(targets, axis=0)))
    return bool(((steps >= 0).all(axis=0) | (steps <= 0).all(axis=0)).any())


def _has_a_trend(targets: Numbers) -> bool:
    """Whether a row's target says more about the next one's than chance would."""
    centred = targets - targets.mean(axis=0)
    least = max(0.1, 3.5 / len(targets) ** 0.5)
    return bool(((centred[1:] * centred[:-1]).sum(0) > least * (centred**2).sum(0)).any())
