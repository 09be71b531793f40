"""The targets of a table's rows, and their splits. Rows without a target are left out."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lrsearch.config.data import LabelledTable
from lrsearch.config.settings import as_list
from lrsearch.core.errors import Fault, InputError, StudyError
from lrsearch.zoo.data.loader import Rows
from lrsearch.zoo.data.prepared import given_paths
from lrsearch.zoo.data.splits import Splits, Splitter, check_classes
from lrsearch.zoo.data.targets import Targets, index_labels
from lrsearch.zoo.messages import listed, raise_all
from lrsearch.zoo.tables.columns import (
    ANY_NUMBER,
    CATEGORY,
    NO_CLASS,
    NO_NUMBER,
    ColumnType,
    infer_type,
    numeric_example,
)
from lrsearch.zoo.tables.formats import read_sheet
from lrsearch.zoo.tables.joined import Sheets
from lrsearch.zoo.tables.numbers import Numbers
from lrsearch.zoo.tables.sheet import ReadOptions, canonical

_COLUMN_KEYS = "target group time id image features ignore categorical numeric".split()  # noqa: SIM905
_MOST_NUMBERED_CLASSES = 20
"""A target with more distinct whole numbers than this is taken for a quantity."""
_AS_CLASSES = "set data.kind: classification if these are classes"


@dataclass(frozen=True)
class LabelledRows:
    """`values` and `splits` refer to the rows of `sheets`, which all have a target.

    `labels` are the classes as numbers or booleans, where the table holds them as such.
    """

    sheets: Sheets
    targets: Targets
    values: Tensor
    splits: Splits
    notes: Sequence[str]
    labels: Sequence[float] | None = None


def read_labelled(
    settings: LabelledTable, base: Path, splitter: Splitter, kind: str | None
) -> LabelledRows:
    """Read the study's files and their targets, and split the rows. `kind` is the loss's."""
    sheets = _read_files(settings, base)
    main, classes, notes = sheets.main, settings.classes or (), sheets.notes
    numeric = set(map(main.find, settings.numeric or ()))
    types = {
        name: ANY_NUMBER if main.find(name) in numeric else infer_type(main, name)
        for name in settings.target
    }
    sheets, left_out = _with_targets(sheets, types, classes)
    kind, remarks = _choose_kind(
        sheets, types, "classification" if classes else settings.kind, kind
    )
    notes += left_out + remarks

    groups, times = None, _times(sheets, settings.time) if settings.time else None
    if settings.group:
        sheets.require(settings.group, sheets.gaps(settings.group, [""]))
        groups = sheets.texts(settings.group, canonical)
    if kind == "classification" and len(types) == 1:
        [(column, held)] = types.items()
        names, labels = _classes(sheets, column, held, classes)
        splits = splitter.split(sheets.given, labels=labels, groups=groups, times=times)
        check_classes(splits, labels, names, sheets.where)
        targets = Targets("classification", names)
        typed = None if main.find(column) in main.declared_text else _typed(names)
        return LabelledRows(sheets, targets, torch.from_numpy(labels), splits, notes, typed)

    values = _quantities(sheets, types)
    splits = splitter.split(sheets.given, groups=groups, times=times)
    if kind == "classification":
        outside = np.flatnonzero(((values < 0) | (values > 1)).any(axis=1)).tolist()
        raise_all([f"{sheets.where(row)}: class columns hold 0 to 1" for row in outside])
        targets = Targets("classification", settings.target, multilabel=True)
    else:
        mean, std = mean_and_std(values[splits["train"]])
        values = (values - mean) / std
        targets = Targets("regression", settings.target, mean=mean.tolist(), std=std.tolist())
    return LabelledRows(sheets, targets, torch.from_numpy(values).float(), splits, notes)


def _read_files(settings: LabelledTable, base: Path) -> Sheets:
    """The study's files. The first must have every column that the study names."""
    keys = dict(settings)
    named = [(key, name) for key in _COLUMN_KEYS for name in as_list(keys.get(key) or [])]
    names, options = [name for _, name in named], ReadOptions.of(keys)
    paths = given_paths(settings, base)
    sheets = Sheets({split: read_sheet(path, names, options) for split, path in paths.items()})
    main = sheets.main
    if faults := [Fault(("data", key), main.lacks(n)) for key, n in named if not main.find(n)]:
        raise StudyError(*faults)
    return sheets


def mean_and_std(values: Numbers) -> tuple[Numbers, Numbers]:
    """Mean and deviation to standardize by, which is 1 for a constant."""
    constant = values.min(axis=0) == values.max(axis=0)
    return values.mean(axis=0), np.where(constant, 1.0, values.std(axis=0))


def _with_targets(
    sheets: Sheets, types: Mapping[str, ColumnType], classes: Sequence[str]
) -> tuple[Sheets, list[str]]:
    named = {name.lower() for name in classes}
    gaps = [
        sheets.gaps(name, (NO_CLASS if held.type == "category" else NO_NUMBER) - named)
        for name, held in types.items()
    ]
    missing, names = np.any(gaps, axis=0), " or ".join(map(repr, types))
    if not missing.any():
        return sheets, []
    kept, notes = sheets.keeping(~missing), []
    for split, before in sheets.parts.items():
        if not len(after := kept.parts[split].lines):
            raise InputError(f"{before.path}: no row has a value in column {names}")
        if lines := np.setdiff1d(before.lines, after).tolist():
            notes.append(
                f"Left out {len(lines):,} of {len(before.lines):,} rows of {before.path.name}, "
                f"which have no value in {names}: line{'s' * (len(lines) > 1)} {listed(lines)}."
            )
    return kept, notes


def _choose_kind(
    sheets: Sheets, types: Mapping[str, ColumnType], stated: str | None, by_loss: str | None
) -> tuple[str, list[str]]:
    """Classification or regression, and notes on whatever the user may not expect."""
    (name, held), single = next(iter(types.items())), len(types) == 1
    if single and stated == "classification":
        return stated, []
    if single and held.type == "date" and by_loss != "classification":
        message = f"{name!r} holds dates; predict a number of days, or {_AS_CLASSES}"
        raise StudyError.at(("data", "target"), message)
    if single and held.type != "number" and not stated:
        example = numeric_example(sheets.main, name)
        warning = (
            f"Warning: {name} is taken as classes, because {example!r:.40} is no plain number."
        )
        return "classification", [warning] if example else []
    notes = [
        f"The target {name} is read in {each.unit}." for name, each in types.items() if each.unit
    ]
    if kind := stated or by_loss:
        return kind, notes
    values = np.unique(_quantities(sheets, types))
    few = len(values) <= min(_MOST_NUMBERED_CLASSES, len(sheets.given) // 2)
    if (few and not (values % 1).any()) if single else set(values) <= {0, 1}:
        return "classification", [
            "The targets are taken as classes; data.kind: regression changes that."
        ]
    return "regression", notes


def _quantities(sheets: Sheets, types: Mapping[str, ColumnType]) -> Numbers:
    columns = []
    for name, held in types.items():
        columns.append(sheets.values(name, ColumnType("number", held.unit), _AS_CLASSES))
        sheets.require(name, np.isnan(columns[-1]))
    return np.stack(columns, axis=1)


def _times(sheets: Sheets, name: str) -> Numbers:
    held = infer_type(sheets.main, name)
    held = ColumnType("number", "") if held == CATEGORY else held  # reading names the odd cell
    times = sheets.values(name, held, "use another data.time")
    sheets.require(name, np.isnan(times))
    return times


def _classes(
    sheets: Sheets, column: str, held: ColumnType, known: Sequence[str]
) -> tuple[list[str], Rows]:
    """The names of the classes, and each row's index. `known` are the study's classes."""

    def label(cell: str) -> str:
        if held.type != "number" or cell in known:
            return cell
        return cell.removesuffix(".0").removesuffix(",0")  # one program's 1 is another's 1.0

    labels, indices = sheets.distinct(column, label)
    if known:
        for index, each in enumerate(labels):
            if each not in known:
                where = sheets.where(int(np.argmax(indices == index)))
                raise InputError(f"{where}: class {each!r} is not among data.classes")
        return list(known), np.array([known.index(each) for each in labels], np.int64)[indices]
    spellings: dict[str, str] = {}
    for index, each in enumerate(labels):
        # Single letters are classes of their own, as in handwriting.
        if len(each) > 1 and (first := spellings.setdefault(canonical(each), each)) != each:
            raise InputError(
                f"{sheets.where(int(np.argmax(indices == index)))}: class {each!r} is spelt "
                f"{first!r} further up; use one spelling, or names that differ by more"
            )
    names, positions = index_labels(labels)
    return names, positions[indices]


def _typed(names: Sequence[str]) -> Sequence[float] | None:
    """The classes as booleans or numbers. None if that would lose their spelling, as for 007."""
    if sorted(name.lower() for name in names) == ["false", "true"]:
        return [name.lower() == "true" for name in names]
    if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", name) for name in names):
        return [int(name) for name in names]
    if all(re.fullmatch(r"-?(0|[1-9][0-9]{0,3})(\.[0-9]{0,3}[1-9])?", name) for name in names):
        return [float(name) for name in names]
    return None
