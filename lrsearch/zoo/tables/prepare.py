"""From a study's table to loaders, with notes that say how each column was read."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import torch

from lrsearch.config.data import Table
from lrsearch.core.errors import StudyError
from lrsearch.zoo.data.memory import TensorSource
from lrsearch.zoo.data.prepared import PreparedData, digest_of, loader_for
from lrsearch.zoo.data.splits import Splitter
from lrsearch.zoo.tables.columns import CATEGORY, ColumnType, are_gaps, infer_type, numeric_example
from lrsearch.zoo.tables.features import (
    MAX_CATEGORIES,
    Feature,
    OneHot,
    TableSource,
    as_tensor,
    fit_feature,
)
from lrsearch.zoo.tables.format1 import Format1Columns
from lrsearch.zoo.tables.joined import Sheets
from lrsearch.zoo.tables.numbers import matches
from lrsearch.zoo.tables.sheet import Sheet
from lrsearch.zoo.tables.targets import read_targets

_ID_WORDS = {"id", "uid", "uuid", "guid", "identifier"}
_COUNTER_WORDS = {"no", "nr", "num", "number", "key", "code", "index", "idx", "obs", "row"}
"""These name an identifier only if its values differ in every row."""


def prepare_table(
    settings: Table, base: Path, splitter: Splitter, kind: str | None, old: Format1Columns | None
) -> PreparedData:
    rows = read_targets(Sheets.read(settings, base), settings, splitter, kind, old)
    sheet, splits = rows.sheets.main, rows.splits
    roles = _roles(sheet, settings)
    categorical = {sheet.find(name) for name in settings.categorical}
    types = (
        old.features
        if old
        else {
            name: CATEGORY if name in categorical else infer_type(sheet, name)
            for name in _inputs(sheet, settings, roles)
        }
    )
    fitted = [fit_feature(rows.sheets, name, held, splits["train"]) for name, held in types.items()]
    if not (features := [each[0] for each in fitted if each]):
        raise StudyError.at(("data", "path"), f"{sheet.path} has no column to learn from")
    inferred = {name: held for name, held in types.items() if not (old or name in categorical)}
    notes = [
        *rows.notes,
        *_warnings(sheet, inferred, features),
        *_notes(sheet, features, types, roles),
    ]

    encoded, one_hot = as_tensor([each[1] for each in fitted if each]), OneHot.of(features)
    source = TableSource(TensorSource(encoded, rows.values), one_hot)
    if old:  # the checksum that the run has stored
        digest = digest_of(
            one_hot(encoded), rows.values, [each.tolist() for each in splits.values()]
        )
    else:
        digest = digest_of(encoded, rows.values, *map(torch.tensor, splits.values()))
    table = {"features": [*map(asdict, features)], "id": sheet.find(settings.id or "id")}
    return PreparedData(
        {split: loader_for(split, source, own, settings) for split, own in splits.items()},
        rows.targets,
        [len(one_hot.columns)],
        rows.targets.count(rows.values, splits),
        digest,
        notes,
        {"table": table},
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
    warnings, used = [], {feature.name for feature in features}
    for name, held in types.items():
        if held.type != "date" and name in used and _looks_like_identifier(sheet, name, held):
            warnings.append(
                f"Warning: {name} looks like an identifier, from which a model learns nothing "
                "that holds for new rows; list it under data.ignore, or make it data.id."
            )
        elif held.type == "category" and (example := numeric_example(sheet, name)):
            fate = "taken as categories" if name in used else "not used"
            warnings.append(
                f"Warning: {name} looks like numbers or dates, but is {fate}, because of cells "
                f"like {example!r:.40}. Rewrite them, or list it under data.categorical."
            )
    return warnings


def _looks_like_identifier(sheet: Sheet, name: str, held: ColumnType) -> bool:
    """By its name, or because it numbers the rows. Judged on the first 10,000 of them."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name) or [""]  # house_id, PassengerId
    ends = {words[0].lower(), words[-1].lower()}
    cells = sheet.cells(name)[:10_000].cast("string").fill_null("")
    if held.type == "category":
        return bool(ends & _ID_WORDS) and len(cells.unique()) > min(MAX_CATEGORIES, len(cells) // 5)
    whole = matches(cells, r"^\d{1,18}(\.0)?$")
    if not whole.any() or not (whole | are_gaps(cells)).all():
        return False
    values = np.asarray(pc.cast(cells.filter(whole), "float64"))
    distinct = len(np.unique(values))
    if ends & _ID_WORDS or distinct < len(values):
        return bool(ends & _ID_WORDS) and distinct > 2
    are_years = values.min() > 1500 and values.max() < 2200
    counts_rows = np.ptp(values) < 1.1 * len(sheet.lines) and not are_years
    rises = len(values) >= 100 and (np.diff(values) > 0).all() and not are_years
    return len(values) >= 10 and bool(counts_rows or rises or words[-1].lower() in _COUNTER_WORDS)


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
