"""Telling a column that numbers the rows from one that measures something.

Row numbers say nothing about new rows. Yet in a table that is sorted by its target they give the
target away, in validation too, so a model that learns from them looks far better than it is.
"""

import re
from typing import Literal

import numpy as np

from lrsearch.zoo.tables.columns import ColumnType, read_values
from lrsearch.zoo.tables.labelled import LabelledRows
from lrsearch.zoo.tables.numbers import Numbers, matches

_FEWEST_ROWS = 20
_YEARS = (1500, 2100)


def is_named_like_an_id(name: str) -> bool:
    """As patient_id and PassengerId are. An id that repeats has values like any other column's."""
    return bool(
        re.search(r"(?i:(^|[\W_])(id|uid|uuid|guid|identifier)$|^id[\W_])|[a-z]I[dD]$", name)
    )


def numbers_the_rows(
    rows: LabelledRows, name: str, held: ColumnType
) -> Literal["yes", "no", "perhaps"]:
    """The answer is "perhaps" for what could also be a measurement that the target follows."""
    sheet = rows.sheets.main
    head = sheet.cells(name)[:1000].cast("string")
    if held != ColumnType("number", "") or matches(head, r"\.\d*[1-9]\d{3}").any():
        return "no"  # the pattern spares reading most columns of fractions twice
    values = read_values(sheet, name, held, "list the column under data.categorical")
    known = np.flatnonzero(~np.isnan(values))
    values = values[known]
    if len(values) < _FEWEST_ROWS or (values % 1).any() or abs(values).max() >= 2**63:
        return "no"
    if _YEARS[0] <= values.min() and values.max() <= _YEARS[1]:
        return "no"

    targets = rows.values.numpy()[known[np.argsort(values, kind="stable")]]
    is_quantity = rows.targets.kind == "regression"
    if _is_a_count(values):
        follows = is_quantity and not _is_sorted(targets) and _has_a_trend(targets)
        return "perhaps" if follows else "yes"
    follows = _is_monotonic(values) and _is_sorted(targets, by_class=not is_quantity)
    return "perhaps" if follows else "no"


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
