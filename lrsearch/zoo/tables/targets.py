"""The rows of one to three table files, with their targets and their splits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from lrsearch.config.data import Tabular
from lrsearch.core.errors import Fault, InputError, StudyError
from lrsearch.zoo.data.prepared import given_paths, raise_all
from lrsearch.zoo.data.splits import Splits, Splitter, check_classes
from lrsearch.zoo.data.targets import Targets, index_labels
from lrsearch.zoo.tables.cells import Cells, Numbers, is_missing
from lrsearch.zoo.tables.sheet import Sheet, canonical, read_sheet

_MOST_NUMBERED_CLASSES = 20
"""A target with more distinct whole numbers than this is taken for a quantity."""
_COLUMN_KEYS = ("target", "group", "time", "id", "image", "features", "ignore", "categorical")


@dataclass(frozen=True)
class Sheets:
    """The rows of several files as one table. `parts` has each file under the name of its split."""

    parts: Mapping[str, Cells]

    @classmethod
    def read(cls, settings: Tabular, base: Path) -> Self:
        named = [
            (key, name)
            for key in _COLUMN_KEYS
            if (value := getattr(settings, key, None))
            for name in ([value] if isinstance(value, str) else value)
        ]
        parts = {
            split: read_sheet(path, [name for _, name in named], settings.encoding)
            for split, path in given_paths(settings, base).items()
        }
        main = parts["train"]
        if faults := [Fault(("data", k), main.lacks(n)) for k, n in named if not main.find(n)]:
            raise StudyError(*faults)
        return cls({split: Cells(sheet, settings.decimal) for split, sheet in parts.items()})

    @property
    def main(self) -> Sheet:
        return next(iter(self.parts.values())).sheet

    @cached_property
    def given(self) -> list[str]:
        return [split for split, part in self.parts.items() for _ in part.sheet.lines]

    @property
    def notes(self) -> list[str]:
        return [note for part in self.parts.values() for note in part.sheet.notes]

    def where(self, row: int) -> str:
        split = self.given[row]
        return self.parts[split].sheet.where(row - self.given.index(split))

    def type_of(self, name: str) -> str:
        return next(iter(self.parts.values())).type_of(name)

    def texts(self, name: str) -> list[str]:
        return [cell for part in self.parts.values() for cell in part.sheet.cells(name)]

    def values(self, name: str, type: str = "number") -> Numbers:
        return np.concatenate([part.read(name, type) for part in self.parts.values()])

    def require(self, name: str, missing: Sequence[bool]) -> None:
        message = f"has no value in column {name!r}; fill it in or remove the row"
        raise_all([f"{self.where(row)}: {message}" for row in np.flatnonzero(missing).tolist()])

    def complete(self, name: str, type: str = "number") -> Numbers:
        values = self.values(name, type)
        self.require(name, np.isnan(values).tolist())
        return values


@dataclass(frozen=True)
class SplitTargets:
    targets: Targets
    values: Tensor
    splits: Splits
    notes: Sequence[str]


def read_targets(
    sheets: Sheets, settings: Tabular, splitter: Splitter, kind: str | None
) -> SplitTargets:
    """Read the targets and split the rows. `kind` is what the loss suggests."""
    columns, notes = settings.target, sheets.notes
    is_text = len(columns) == 1 and sheets.type_of(columns[0]) != "number"
    kind = settings.kind or ("classification" if is_text else kind)
    if kind is None and (kind := _guess_kind(sheets, columns)) == "classification":
        notes.append("The targets are taken as classes; data.kind: regression changes that.")

    groups = times = None
    if settings.group:
        groups = [canonical(cell) for cell in sheets.texts(settings.group)]
        sheets.require(settings.group, [not group for group in groups])
    if settings.time:
        times = sheets.complete(settings.time, sheets.type_of(settings.time))

    if kind == "classification" and len(columns) == 1:
        names, labels = index_labels(_labels(sheets, columns[0]))
        splits = splitter.split(sheets.given, labels=labels, groups=groups, times=times)
        check_classes(splits, labels, names, sheets.where)
        return SplitTargets(
            Targets("classification", names), torch.from_numpy(labels), splits, notes
        )

    values = np.stack([sheets.complete(column) for column in columns], axis=1)
    splits = splitter.split(sheets.given, groups=groups, times=times)
    if kind == "classification":
        outside = np.flatnonzero(((values < 0) | (values > 1)).any(axis=1)).tolist()
        raise_all([f"{sheets.where(row)}: class columns hold 0 to 1" for row in outside])
        targets = Targets("classification", columns, multilabel=True)
    else:
        mean, std = mean_and_std(values[splits["train"]])
        values = (values - mean) / std
        targets = Targets("regression", columns, mean=mean.tolist(), std=std.tolist())
    return SplitTargets(targets, torch.from_numpy(values).float(), splits, notes)


def mean_and_std(values: Numbers) -> tuple[Numbers, Numbers]:
    """Mean and deviation to standardize by, which is 1 for a constant."""
    constant = values.min(axis=0) == values.max(axis=0)
    return values.mean(axis=0), np.where(constant, 1.0, values.std(axis=0))


def _guess_kind(sheets: Sheets, columns: Sequence[str]) -> str:
    values = np.unique([sheets.complete(column) for column in columns])
    if len(columns) > 1:
        return "classification" if set(values) <= {0, 1} else "regression"
    few = len(values) <= min(_MOST_NUMBERED_CLASSES, len(sheets.given) // 2)
    return "classification" if few and not (values % 1).any() else "regression"


def _labels(sheets: Sheets, column: str) -> list[str]:
    labels = sheets.texts(column)
    # "None" and "NA" can be classes; in a column of numbers they are gaps.
    numeric = sheets.type_of(column) == "number"
    sheets.require(column, [is_missing(each) if numeric else not each for each in labels])
    if numeric:  # one program's 1 is another's 1.0
        labels = [each.removesuffix(".0").removesuffix(",0") for each in labels]
    spellings: dict[str, str] = {}
    for row, each in enumerate(labels):
        # Single letters are classes of their own, as in handwriting.
        if len(each) > 1 and (first := spellings.setdefault(canonical(each), each)) != each:
            raise InputError(
                f"{sheets.where(row)}: class {each!r} is spelt {first!r} further up; "
                "use one spelling, or names that differ by more"
            )
    return labels
