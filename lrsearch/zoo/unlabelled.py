"""What is to be predicted: image files, folders of them, or a table."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from lrsearch.config.data import Tabular
from lrsearch.config.study import Study
from lrsearch.core.errors import InputError
from lrsearch.zoo.data.loader import ahead
from lrsearch.zoo.data.prepared import loading_threads, refuse
from lrsearch.zoo.images import listing
from lrsearch.zoo.images.decode import read_image
from lrsearch.zoo.images.pipeline import for_prediction
from lrsearch.zoo.images.steps import Pictures
from lrsearch.zoo.tables import sheet as sheets
from lrsearch.zoo.tables.cells import Cells
from lrsearch.zoo.tables.features import Feature, encode
from lrsearch.zoo.tables.labelled import Ledger


@dataclass(frozen=True)
class Unlabelled:
    """Either `images` or a `ledger` of rows, with an id for each."""

    ids: Sequence[Any]
    images: Sequence[Path] = ()
    ledger: Ledger | None = None
    notes: Sequence[str] = ()
    given: Sequence[Any] = ()

    @classmethod
    def read(cls, inputs: Any, study: Study, about: Mapping[str, Any]) -> Self:
        """`inputs` is a path, several, or a DataFrame."""
        if "table" not in about and "images" not in about:
            raise InputError(
                "only a run on built-in images or tables knows how to prepare new inputs; "
                "call the model of lrsearch.load(...) on your own"
            )
        one = isinstance(inputs, str | os.PathLike) or hasattr(inputs, "columns")
        given = [inputs] if one else list(inputs)
        if not given:
            raise InputError("there is nothing to predict: give files, folders or a table")
        if "table" in about:
            return cls._rows(given, study, about["table"])
        return cls._images(given, study, about["images"].get("column"))

    def files(self) -> set[Path]:
        """Those that were named one by one."""
        return {Path(each).resolve() for each in self.given if not hasattr(each, "columns")}

    @classmethod
    def _rows(cls, given: Sequence[Any], study: Study, table: Mapping[str, Any]) -> Self:
        names = [feature["name"] for feature in table["features"]]
        ledger = _ledger(given, study, names)
        ids: list[Any] = []
        for sheet in (part.sheet for part in ledger.parts.values()):
            refuse([sheet.lacks(name) for name in names if not sheet.find(name)])
            column = sheet.find(table["id"] or "id")
            ids += sheet.cells(column) if column else range(len(ids), len(ids) + len(sheet.lines))
        unseen = [Feature(**feature).unseen(ledger) for feature in table["features"]]
        return cls(ids, ledger=ledger, notes=[*ledger.notes, *filter(None, unseen)], given=given)

    @classmethod
    def _images(cls, given: Sequence[Any], study: Study, column: str | None) -> Self:
        found = listing.Listing()
        ids: list[str] = []
        for each in given:
            if hasattr(each, "columns") or Path(each).suffix.lower() in sheets.SUFFIXES:
                ledger = _ledger([each], study, [column] if column else listing.IMAGE_COLUMNS)
                own = (column and ledger.main.find(column)) or listing.image_column(ledger.main)
                ids += ledger.texts(own)
                found.images += listing.listed_images(ledger, own, _root(ledger, own, study))
            elif (path := Path(each).expanduser()).exists():
                images = found.images_in(path) if path.is_dir() else [path]
                if not images:
                    raise InputError(f"{path}: holds no image")
                ids += [image.as_posix() for image in images]
                found.images += images
            else:
                raise InputError(f"{path}: there is no such file or folder")
        return cls(ids, found.images, notes=found.notes, given=given)

    def batches(self, about: Mapping[str, Any], size: int, base: Path | None) -> Iterator[Tensor]:
        """The model's inputs, as validation would have made them."""
        if self.ledger:
            features = [Feature(**feature) for feature in about["table"]["features"]]
            yield from encode(features, self.ledger).split(size)
            return
        pipeline = for_prediction(about, base)
        at_least = None if about["kind"] == "segmentation" else pipeline.at_least

        def decode(index: int) -> Pictures:
            return Pictures(read_image(self.images[index], about["images"]["grey"], at_least))

        decoded = ahead(decode, range(len(self.images)), loading_threads())
        for _ in range(0, len(self.images), size):
            batch = [pipeline.apply([each]).images for each in itertools.islice(decoded, size)]
            yield pipeline.normalized(torch.cat(batch))


def _ledger(given: Sequence[Any], study: Study, expected: Sequence[str]) -> Ledger:
    settings = study.data if isinstance(study.data, Tabular) else None
    parts = {}
    for index, each in enumerate(given):
        if hasattr(each, "columns"):
            columns = each.astype(object).where(each.notna(), None).to_dict("list")
            parts[str(index)] = Cells(sheets.sheet_of(columns, Path("DataFrame")), ".")
        else:
            encoding, decimal = (settings.encoding, settings.decimal) if settings else (None, None)
            sheet = sheets.read_sheet(Path(each).expanduser(), expected, encoding)
            parts[str(index)] = Cells(sheet, decimal)
    return Ledger(parts)


def _root(ledger: Ledger, column: str, study: Study) -> Path | None:
    """A folder beside the table that is called like the study's `root`, if the names need it."""
    beside = ledger.main.path.parent
    folder = beside / Path(getattr(study.data, "root", None) or "").name
    return folder if folder.is_dir() and not (beside / ledger.texts(column)[0]).exists() else None
