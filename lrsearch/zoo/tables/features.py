"""Columns as inputs to a model, with statistics from the training rows alone."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lrsearch.config.data import Table
from lrsearch.core.errors import StudyError
from lrsearch.zoo.data.loader import Rows
from lrsearch.zoo.data.memory import TensorSource
from lrsearch.zoo.data.prepared import PreparedData, digest_of, listed, loader_for
from lrsearch.zoo.data.splits import Splitter
from lrsearch.zoo.tables.cells import is_missing
from lrsearch.zoo.tables.sheet import canonical
from lrsearch.zoo.tables.targets import Sheets, mean_and_std, read_targets

MAX_CATEGORIES = 100
_SYNONYMS = {"yes": "true", "no": "false"}


@dataclass(frozen=True)
class Feature:
    """A number or date is standardized, with its mean in gaps and a flag if training had `gaps`.

    A category is one-hot over `levels`; any other value is all zeros.
    """

    name: str
    type: str
    mean: float = 0.0
    std: float = 1.0
    gaps: bool = False
    levels: Sequence[str] = ()

    def encode(self, sheets: Sheets) -> NDArray[Any]:
        if self.type == "category":
            index = {level: position for position, level in enumerate(self.levels)}
            positions = [index.get(level, -1) for level in _levels(sheets, self.name)]
            return np.eye(len(index) + 1, len(index), dtype=np.float32)[positions]
        values = (sheets.values(self.name, self.type) - self.mean) / self.std
        return np.stack([np.nan_to_num(values), np.isnan(values)][: 1 + self.gaps], axis=1)

    def unseen(self, sheets: Sheets) -> str | None:
        """A note on categories that training did not teach."""
        if self.levels and (new := sorted({*_levels(sheets, self.name)} - {*self.levels, ""})):
            return f"In {self.name}, rare or unknown in training and taken as none: {listed(new)}."
        return None


def encode(features: Sequence[Feature], sheets: Sheets) -> Tensor:
    columns = [feature.encode(sheets).astype(np.float32) for feature in features]
    return torch.from_numpy(np.concatenate(columns, axis=1))


def _levels(sheets: Sheets, name: str) -> list[str]:
    cells = sheets.texts(name)
    folded = {
        cell: "" if is_missing(cell) else canonical(cell).removesuffix(".0") for cell in {*cells}
    }
    return [_SYNONYMS.get(folded[cell], folded[cell]) for cell in cells]


def _fit(sheets: Sheets, name: str, type: str, train: Rows) -> Feature | None:
    """None for a column that the training rows cannot teach anything about."""
    if type == "category":
        levels = _levels(sheets, name)
        counts = Counter(levels[row] for row in np.sort(train))
        common = sorted(level for level, count in counts.most_common(MAX_CATEGORIES) if count > 1)
        return Feature(name, type, levels=common) if any(common) else None
    values = sheets.values(name, type)[train]
    if (gaps := np.isnan(values)).all():
        return None
    mean, std = mean_and_std(values[~gaps])
    return Feature(name, type, float(mean), float(std), bool(gaps.any()))


def prepare(settings: Table, base: Path, splitter: Splitter, kind: str | None) -> PreparedData:
    sheets = Sheets.read(settings, base)
    labelled = read_targets(sheets, settings, splitter, kind)
    find = sheets.main.find
    identifier = find(settings.id or "id")
    roles = (*settings.target, *settings.ignore, settings.group, settings.time, identifier)
    taken = {find(name) for name in roles if name}
    names = [find(name) or name for name in settings.features or ()]
    if leaks := [name for name in names if name in map(find, settings.target)]:
        raise StudyError.at(("data", "features"), f"{leaks[0]!r} is a target")
    names = names or [name for name in sheets.main.columns if name not in taken]

    categorical = {find(name) for name in settings.categorical}
    fitted = {
        name: _fit(sheets, name, type, labelled.splits["train"])
        for name in names
        if not name.startswith("Unnamed: ")  # a row index, saved without a heading
        and (type := "category" if name in categorical else sheets.type_of(name))
    }
    if not (features := [feature for feature in fitted.values() if feature]):
        raise StudyError.at(("data", "path"), f"{sheets.main.path} has no column to learn from")
    inputs = encode(features, sheets)
    source, splits = TensorSource(inputs, labelled.values), labelled.splits
    return PreparedData(
        {split: loader_for(split, source, rows, settings) for split, rows in splits.items()},
        labelled.targets,
        [inputs.shape[1]],
        labelled.targets.count(labelled.values, splits),
        digest_of(inputs, labelled.values, [rows.tolist() for rows in splits.values()]),
        [*labelled.notes, *_notes(features, [name for name in names if not fitted.get(name)])],
        {"table": {"features": [asdict(feature) for feature in features], "id": identifier}},
    )


def _notes(features: Sequence[Feature], unused: Sequence[str]) -> list[str]:
    lists = {
        "Numbers": [each.name for each in features if each.type == "number"],
        "Dates": [each.name for each in features if each.type == "date"],
        "Categories": [f"{each.name} ({len(each.levels)})" for each in features if each.levels],
        "Empty cells are filled with the training mean, and flagged, in": [
            each.name for each in features if each.gaps
        ],
        f"Only the {MAX_CATEGORIES} most common values are told apart in": [
            each.name for each in features if len(each.levels) == MAX_CATEGORIES
        ],
        "Not used, being empty, unnamed or different in every row": unused,
    }
    return [f"{title}: {listed(names, 20)}." for title, names in lists.items() if names]
