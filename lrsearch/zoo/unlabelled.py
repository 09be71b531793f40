"""What is to be predicted: image files, folders of them, or a table."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from lrsearch.config.data import TableOptions
from lrsearch.config.study import Study
from lrsearch.core.errors import InputError
from lrsearch.zoo.data.loader import prefetch
from lrsearch.zoo.data.prepared import loading_threads, raise_all
from lrsearch.zoo.images import listing
from lrsearch.zoo.images.decode import read_image
from lrsearch.zoo.images.pipeline import for_prediction
from lrsearch.zoo.images.steps import ImageBatch
from lrsearch.zoo.tables.features import Feature, OneHot, as_tensor
from lrsearch.zoo.tables.formats import SUFFIXES, read_sheet
from lrsearch.zoo.tables.joined import Sheets
from lrsearch.zoo.tables.sheet import Sheet


@dataclass(frozen=True)
class Unlabelled:
    """Either `images` or the rows of `sheets`, with an id for each."""

    ids: Sequence[Any]
    images: Sequence[Path] = ()
    sheets: Sheets | None = None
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
        """The paths that the user gave, which an output must not overwrite."""
        return {Path(each).resolve() for each in self.given if not hasattr(each, "columns")}

    @classmethod
    def _rows(cls, given: Sequence[Any], study: Study, table: Mapping[str, Any]) -> Self:
        names = [feature["name"] for feature in table["features"]]
        sheets = _read_tables(given, study, names)
        ids: list[Any] = []
        for sheet in sheets.parts.values():
            raise_all([sheet.lacks(name) for name in names if not sheet.find(name)])
            column = sheet.find(table["id"] or "id")
            positions = range(len(ids), len(ids) + len(sheet.lines))
            ids += Sheets({"": sheet}).texts(column) if column else positions
        unseen = [Feature(**feature).unseen(sheets) for feature in table["features"]]
        return cls(ids, sheets=sheets, notes=[*sheets.notes, *filter(None, unseen)], given=given)

    @classmethod
    def _images(cls, given: Sequence[Any], study: Study, column: str | None) -> Self:
        found = listing.Listing()
        ids: list[str] = []
        for each in given:
            if hasattr(each, "columns") or Path(each).suffix.lower() in SUFFIXES:
                sheets = _read_tables([each], study, [column] if column else listing.IMAGE_COLUMNS)
                own = (column and sheets.main.find(column)) or listing.image_column(sheets.main)
                ids += sheets.texts(own)
                found.images += listing.listed_images(sheets, own, _root(sheets, own, study))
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
        if self.sheets:
            features = [Feature(**feature) for feature in about["table"]["features"]]
            encoded = as_tensor([feature.encode(self.sheets) for feature in features])
            yield from map(OneHot.of(features), encoded.split(size))
            return
        pipeline = for_prediction(about, base)
        at_least = None if about["kind"] == "segmentation" else pipeline.at_least

        def decode(index: int) -> ImageBatch:
            return ImageBatch(read_image(self.images[index], about["images"]["grey"], at_least))

        decoded = prefetch(decode, range(len(self.images)), loading_threads())
        for _ in range(0, len(self.images), size):
            batch = [pipeline.apply([each]).images for each in itertools.islice(decoded, size)]
            yield pipeline.normalized(torch.cat(batch))


def _read_tables(given: Sequence[Any], study: Study, expected: Sequence[str]) -> Sheets:
    options = study.data if isinstance(study.data, TableOptions) else TableOptions()

    def read(each: Any) -> Sheet:
        if not hasattr(each, "columns"):
            return read_sheet(Path(each).expanduser(), expected, options)
        sheet = Sheet.from_frame(each, Path("DataFrame"))
        return replace(sheet, decimal=".", day_first=options.day_first)

    return Sheets({str(index): read(each) for index, each in enumerate(given)})


def _root(sheets: Sheets, column: str, study: Study) -> Path | None:
    """If the images are not beside the table, a folder there with the name of `data.root`."""
    beside = sheets.main.path.parent
    folder = beside / Path(getattr(study.data, "root", None) or "").name
    return folder if folder.is_dir() and not (beside / sheets.texts(column)[0]).exists() else None
