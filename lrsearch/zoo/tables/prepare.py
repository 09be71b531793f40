"""From a study's table to loaders, with notes that say how each column was read."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lrsearch.config.data import Table
from lrsearch.core.errors import StudyError
from lrsearch.zoo.data.loader import Rows
from lrsearch.zoo.data.prepared import PreparedData, digest_of, loader_for
from lrsearch.zoo.data.splits import Splitter
from lrsearch.zoo.data.tensors import TensorSource
from lrsearch.zoo.messages import listed
from lrsearch.zoo.tables.columns import (
    ANY_NUMBER,
    CATEGORY,
    ColumnType,
    infer_type,
    numeric_example,
)
from lrsearch.zoo.tables.features import (
    Encoded,
    Feature,
    as_tensor,
    level_of,
    one_hot,
    one_hot_layout,
)
from lrsearch.zoo.tables.identifiers import is_named_like_an_id, numbers_the_rows
from lrsearch.zoo.tables.labelled import LabelledRows, mean_and_std, read_labelled
from lrsearch.zoo.tables.sheet import Sheet
from lrsearch.zoo.transfers import constant

_MOST_LEVELS = {False: 100, True: 10_000}
"""The most levels of one category that a model tells apart, by whether it embeds them."""


class OneHotSource(TensorSource):
    """Expands categories batch by batch, so that in memory each takes only 4 bytes a row."""

    def __init__(self, inputs: Tensor, targets: Tensor, features: Sequence[Feature]) -> None:
        super().__init__(inputs, targets)
        self.layout = one_hot_layout(features)

    def finish(self, fetched: Rows, seed: int, device: torch.device) -> tuple[Tensor, Tensor]:
        encoded, targets = super().finish(fetched, seed, device)
        layout = (constant(each, encoded.device, torch.int64) for each in self.layout)
        return one_hot(encoded, *layout), targets


def prepare_table(
    settings: Table, base: Path, splitter: Splitter, kind: str | None, embedded: bool
) -> PreparedData:
    """`embedded` asks for the inputs of the model `tabular`, which takes categories as indices."""
    rows = read_labelled(settings, base, splitter, kind)
    sheet, splits = rows.sheets.main, rows.splits
    stated = {sheet.find(name): ANY_NUMBER for name in settings.numeric or ()}
    stated |= {sheet.find(name): CATEGORY for name in settings.categorical}
    names, left_out = _inputs(sheet, settings)
    features, columns, warnings = [], [], []
    for name in names:
        held, fitted = stated.get(name) or infer_type(sheet, name), None
        if len(names) > 1 and not settings.features and _is_row_number(rows, name, held):
            left_out[name] = "numbers the rows; data.numeric brings it back"
            continue
        if held.type == "category":
            fitted = _fit_category(rows, name, embedded, keep_constant=name in stated)
        else:
            fitted = _fit_number(rows, name, held, embedded)
        if fitted:
            features.append(fitted[0])
            columns.append(fitted[1])
        if name not in stated:
            warnings += _warnings(sheet, name, held, fitted and fitted[0])
    notes = _notes(sheet, features, left_out, _MOST_LEVELS[embedded])
    if not features:
        message = " ".join([f"{sheet.path} has no column to learn from.", *notes])
        raise StudyError.at(("data", "path"), message)

    encoded = as_tensor(columns)
    source, width = TensorSource(encoded, rows.values), encoded.shape[1]
    if not embedded and any(feature.levels for feature in features):
        source = OneHotSource(encoded, rows.values, features)
        width = len(source.layout[0])
    table = {
        "features": [asdict(feature) for feature in features],
        "id": sheet.find(settings.id or "id"),
        "one_hot": not embedded,
    }
    return PreparedData(
        {split: loader_for(split, source, own, settings) for split, own in splits.items()},
        rows.targets,
        [width],
        rows.targets.count(rows.values, splits),
        digest_of(encoded, rows.values, *map(torch.from_numpy, splits.values())),
        [*rows.notes, *warnings, *notes],
        {"table": table, "labels": rows.labels, "training_rows": len(splits["train"])},
    )


def _inputs(sheet: Sheet, settings: Table) -> tuple[list[str], dict[str, str]]:
    """The columns to learn from, and why each of the others is left out."""
    named = {
        "names the rows": [settings.id or "id"],
        "data.ignore": settings.ignore,
        "data.group": [settings.group],
        "data.time": [settings.time],
        "the target": settings.target,
    }
    roles = {sheet.find(name): role for role, names in named.items() for name in names if name}
    names = [sheet.find(name) or name for name in settings.features or ()]
    if leaks := [name for name in names if roles.get(name) == "the target"]:
        raise StudyError.at(("data", "features"), f"{leaks[0]!r} is a target")
    names = names or [name for name in sheet.columns if name not in roles]
    others = [name for name in sheet.columns if name not in names]
    names = [name for name in names if not name.startswith("Unnamed: ")]  # a saved row index
    return names, {name: roles.get(name, "not among the features") for name in others}


def _is_row_number(rows: LabelledRows, name: str, held: ColumnType) -> bool:
    if (answer := numbers_the_rows(rows, name, held)) == "perhaps":
        raise StudyError.at(
            ("data", "ignore"),
            f"{name!r} seems to number the rows, and the target goes along with it. If it is an "
            "identifier, list it here; if new rows have it as a measurement, under data.numeric",
        )
    return answer == "yes"


def _fit_category(
    rows: LabelledRows, name: str, embedded: bool, keep_constant: bool
) -> tuple[Feature, Encoded] | None:
    """The most common levels of the training rows. None if they can teach nothing."""
    texts, indices = rows.sheets.distinct(name, level_of)
    codes, seen = pd.factorize(indices[np.sort(rows.splits["train"])])  # the first wins a tie
    counts = np.bincount(codes)
    common = np.argsort(-counts, kind="stable")[: _MOST_LEVELS[embedded]]
    fewest = np.clip(len(codes) // 100, 2, 5) if embedded else 2
    levels = sorted(texts[seen[each]] for each in common if counts[each] >= fewest)
    if not any(levels) or (len(seen) == 1 and not keep_constant):
        return None
    feature = Feature(**vars(CATEGORY), name=name, levels=levels)
    return feature, feature.encode_levels(texts, indices)


def _fit_number(
    rows: LabelledRows, name: str, held: ColumnType, embedded: bool
) -> tuple[Feature, Encoded] | None:
    """The center and scale of the training rows. None if all of them are empty."""
    values = rows.sheets.values(name, held)
    trained = values[rows.splits["train"]]
    known = trained[~np.isnan(trained)]
    if not len(known):
        return None
    center, scale = map(float, mean_and_std(known))
    if (
        embedded
    ):  # beside a mean that outliers have pulled away, float32 would lose the other values
        center = float(np.median(known))
    gaps = len(known) < len(trained)
    feature = Feature(**vars(held), name=name, center=center, scale=scale, gaps=gaps)
    return feature, feature.encode_values(values)


def _warnings(sheet: Sheet, name: str, held: ColumnType, feature: Feature | None) -> list[str]:
    if feature and is_named_like_an_id(name) and not 0 < len(feature.levels) < 20:
        return [
            f"Warning: {name} looks like an identifier. If new rows will have other values, "
            "make it data.group, or list it under data.ignore."
        ]
    if held.type == "category" and (example := numeric_example(sheet, name)):
        fate = "taken as categories" if feature else "not used"
        return [
            f"Warning: {name} looks like numbers or dates, but is {fate}, because of cells "
            f"like {example!r:.40}. Rewrite them, or list it under data.categorical."
        ]
    return []


def _notes(
    sheet: Sheet, features: Sequence[Feature], left_out: Mapping[str, str], most_levels: int
) -> list[str]:
    """Every column but the target is in one of these lists."""
    explained = {*left_out, *(feature.name for feature in features)}
    orders = {True: " (day first)", False: " (month first)", None: ""}
    lists = {
        "Numbers": [
            f"{each.name} (in {each.unit})" if each.unit else each.name
            for each in features
            if each.type == "number"
        ],
        "Dates": [each.name + orders[each.day_first] for each in features if each.type == "date"],
        "Categories": [f"{each.name} ({len(each.levels)})" for each in features if each.levels],
        "Empty cells are flagged as such in": [each.name for each in features if each.gaps],
        f"Only the {most_levels:,} most common values are told apart in": [
            each.name for each in features if len(each.levels) == most_levels
        ],
        "Not learnt from": [f"{k} ({why})" for k, why in left_out.items() if why != "the target"],
        "Not used, being empty, constant, unnamed or different in nearly every row": [
            name for name in sheet.columns if name not in explained
        ],
    }
    return [f"{title}: {listed(names, 60)}." for title, names in lists.items() if names]
