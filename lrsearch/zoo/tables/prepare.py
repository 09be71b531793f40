"""From a study's table to loaders, with notes that say how each column was read."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import torch

from lrsearch.config.data import Table
from lrsearch.core.errors import StudyError
from lrsearch.zoo.data.prepared import PreparedData, digest_of, loader_for
from lrsearch.zoo.data.splits import Splitter
from lrsearch.zoo.data.tensors import TensorSource
from lrsearch.zoo.tables.columns import (
    ANY_NUMBER,
    CATEGORY,
    ColumnType,
    infer_type,
    numeric_example,
)
from lrsearch.zoo.tables.features import (
    MAX_CATEGORIES,
    Feature,
    OneHot,
    TableSource,
    as_tensor,
    fit_feature,
)
from lrsearch.zoo.tables.identifiers import numbers_the_rows
from lrsearch.zoo.tables.joined import Sheets
from lrsearch.zoo.tables.sheet import Sheet
from lrsearch.zoo.tables.target_columns import read_targets

_NUMBERS_THE_ROWS = "numbers the rows; data.numeric brings it back"
_NAMED_ID = re.compile(r"(?i:(^|[\W_])(id|uid|uuid|guid|identifier)$|^id[\W_])|[a-z]I[dD]$")


def prepare_table(
    settings: Table, base: Path, splitter: Splitter, kind: str | None
) -> PreparedData:
    rows = read_targets(Sheets.read(settings, base), settings, splitter, kind)
    sheet, splits = rows.sheets.main, rows.splits
    roles = _roles(sheet, settings)
    stated = {sheet.find(name): ANY_NUMBER for name in settings.numeric or ()}
    stated |= {sheet.find(name): CATEGORY for name in settings.categorical}
    types, inputs = {}, _inputs(sheet, settings, roles)
    for name in inputs:
        held = stated.get(name) or infer_type(sheet, name)
        if len(inputs) > 1 and not settings.features and numbers_the_rows(rows, name, held):
            roles[name] = _NUMBERS_THE_ROWS
        else:
            types[name] = held
    fitted = [
        fit_feature(rows.sheets, name, held, splits["train"], name in stated)
        for name, held in types.items()
    ]
    features = [each[0] for each in fitted if each]
    column_notes = _notes(sheet, features, types, roles)
    if not features:
        message = " ".join([f"{sheet.path} has no column to learn from.", *column_notes])
        raise StudyError.at(("data", "path"), message)
    inferred = {name: held for name, held in types.items() if name not in stated}
    notes = [*rows.notes, *_warnings(sheet, inferred, features), *column_notes]

    encoded, one_hot = as_tensor([each[1] for each in fitted if each]), OneHot.of(features)
    source = TableSource(TensorSource(encoded, rows.values), one_hot)
    digest = digest_of(encoded, rows.values, *map(torch.from_numpy, splits.values()))
    table = {"features": [*map(asdict, features)], "id": sheet.find(settings.id or "id")}
    return PreparedData(
        {split: loader_for(split, source, own, settings) for split, own in splits.items()},
        rows.targets,
        [len(one_hot.columns)],
        rows.targets.count(rows.values, splits),
        digest,
        notes,
        {"table": table, "labels": rows.labels},
    )


def _roles(sheet: Sheet, settings: Table) -> dict[str | None, str]:
    """The columns that are not learnt from by default, each with the reason."""
    named = {
        "names the rows": [settings.id or "id"],
        "data.ignore": settings.ignore,
        "data.group": [settings.group],
        "data.time": [settings.time],
        "the target": settings.target,
    }
    return {sheet.find(name): role for role, names in named.items() for name in names if name}


def _inputs(sheet: Sheet, settings: Table, roles: Mapping[str | None, str]) -> list[str]:
    names = [sheet.find(name) or name for name in settings.features or ()]
    if leaks := [name for name in names if roles.get(name) == "the target"]:
        raise StudyError.at(("data", "features"), f"{leaks[0]!r} is a target")
    names = names or [name for name in sheet.columns if name not in roles]
    return [name for name in names if not name.startswith("Unnamed: ")]  # a saved row index


def _warnings(
    sheet: Sheet, types: Mapping[str, ColumnType], features: Sequence[Feature]
) -> list[str]:
    warnings, used = [], {feature.name: feature for feature in features}
    for name, held in types.items():
        # The values of a customer's number, say, are like those of any other number or category.
        if name in used and _NAMED_ID.search(name) and not 0 < len(used[name].levels) < 20:
            warnings.append(
                f"Warning: {name} looks like an identifier. If new rows will have other values, "
                "make it data.group, or list it under data.ignore."
            )
        elif held.type == "category" and (example := numeric_example(sheet, name)):
            fate = "taken as categories" if name in used else "not used"
            warnings.append(
                f"Warning: {name} looks like numbers or dates, but is {fate}, because of cells "
                f"like {example!r:.40}. Rewrite them, or list it under data.categorical."
            )
    return warnings


def _notes(
    sheet: Sheet,
    features: Sequence[Feature],
    types: Mapping[str, ColumnType],
    roles: Mapping[str | None, str],
) -> list[str]:
    """Every column but the target is in one of these lists."""
    used = {feature.name for feature in features}
    left = [name for name in sheet.columns if name not in used and roles.get(name) != "the target"]
    useless = [name for name in left if name in types or name.startswith("Unnamed: ")]
    orders = {True: " (day first)", False: " (month first)", None: ""}
    lists = {
        "Numbers": [
            f"{each.name} (in {each.unit})" if each.unit else each.name
            for each in features
            if each.type == "number"
        ],
        "Dates": [each.name + orders[each.day_first] for each in features if each.type == "date"],
        "Categories": [f"{each.name} ({len(each.levels)})" for each in features if each.levels],
        "Cells with no value get the training mean, and a flag, in": [
            each.name for each in features if each.gaps
        ],
        f"Only the {MAX_CATEGORIES} most common values are told apart in": [
            each.name for each in features if len(each.levels) == MAX_CATEGORIES
        ],
        "Not learnt from": [
            f"{name} ({roles.get(name, 'not among the features')})"
            for name in left
            if name not in useless
        ],
        "Not used, being empty, constant, unnamed or different in every row": useless,
    }
    return [f"{title}: {', '.join(names)}." for title, names in lists.items() if names]
