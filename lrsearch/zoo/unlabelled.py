"""What is to be predicted: image files, folders of them, or a table."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from lrsearch.config.study import Study
from lrsearch.core.errors import InputError
from lrsearch.zoo.data.loader import prefetch
from lrsearch.zoo.data.prepared import loading_threads
from lrsearch.zoo.images import listing
from lrsearch.zoo.images.decode import read_image
from lrsearch.zoo.images.pipeline import for_prediction
from lrsearch.zoo.images.steps import ImageBatch
from lrsearch.zoo.tables import new_rows
from lrsearch.zoo.tables.formats import SUFFIXES
from lrsearch.zoo.tables.joined import Sheets
from lrsearch.zoo.tables.sheet import ReadOptions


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
        ids, notes = new_rows.ids_and_notes(sheets, table)
        return cls(ids, sheets=sheets, notes=notes, given=given)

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
            yield from new_rows.batches(self.sheets, about["table"], size)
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
    return new_rows.read_tables(given, expected, ReadOptions.of(dict(study.data or {})))


def _root(sheets: Sheets, column: str, study: Study) -> Path | None:
    """If the images are not beside the table, a folder there with the name of `data.root`."""
    beside = sheets.main.path.parent
    folder = beside / Path(getattr(study.data, "root", None) or "").name
    return folder if folder.is_dir() and not (beside / sheets.texts(column)[0]).exists() else None
