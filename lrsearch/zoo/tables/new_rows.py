"""The rows of a table that are to be predicted, prepared as a run's `table` record says.

The record has the `features`, the `id` column, and whether the model takes categories as `one_hot`.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lrsearch.zoo.messages import listed, raise_all
from lrsearch.zoo.tables.features import Feature, as_tensor, level_of, one_hot, one_hot_layout
from lrsearch.zoo.tables.formats import read_sheet
from lrsearch.zoo.tables.joined import Sheets
from lrsearch.zoo.tables.sheet import ReadOptions, Sheet


def read_tables(given: Sequence[Any], expected: Sequence[str], options: ReadOptions) -> Sheets:
    """Read files or DataFrames. The `expected` column names tell a header from a title."""

    def read(each: Any) -> Sheet:
        if not hasattr(each, "columns"):
            return read_sheet(Path(each).expanduser(), expected, options)
        sheet = Sheet.from_frame(each, Path("DataFrame"))
        return replace(sheet, decimal=".", day_first=options.day_first)

    return Sheets({str(index): read(each) for index, each in enumerate(given)})


def ids_and_notes(sheets: Sheets, table: Mapping[str, Any]) -> tuple[list[Any], list[str]]:
    """Each row's id or position, and what the user should know. A missing feature is refused."""
    features = [Feature(**each) for each in table["features"]]
    ids: list[Any] = []
    for sheet in sheets.parts.values():
        raise_all([sheet.lacks(each.name) for each in features if not sheet.find(each.name)])
        column = sheet.find(table["id"] or "id")
        positions = range(len(ids), len(ids) + len(sheet.lines))
        ids += Sheets({"": sheet}).texts(column) if column else positions
    notes = sheets.notes
    for each in features:
        found = sheets.distinct(each.name, level_of)[0] if each.levels else ()
        if new := sorted({*found} - {*each.levels, ""}):
            what = "rare or unknown in training and taken as none"
            notes.append(f"In {each.name}, {what}: {listed(new)}.")
    return ids, notes


def batches(sheets: Sheets, table: Mapping[str, Any], size: int) -> Iterator[Tensor]:
    """The model's inputs, `size` rows at a time."""
    features = [Feature(**each) for each in table["features"]]
    layout = [torch.tensor(each, device="cpu") for each in one_hot_layout(features)]
    for batch in as_tensor([each.encode(sheets) for each in features]).split(size):
        yield one_hot(batch, *layout) if table["one_hot"] else batch
