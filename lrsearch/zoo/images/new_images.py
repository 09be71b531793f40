"""The image files that are to be predicted, prepared as a model's `images` record says."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lrsearch.core.errors import InputError
from lrsearch.zoo.images import listing
from lrsearch.zoo.images.decode import read_image, size_of, write_mask
from lrsearch.zoo.images.pipeline import Pipeline
from lrsearch.zoo.images.steps import ImageBatch
from lrsearch.zoo.images.transforms import Importer, build_steps
from lrsearch.zoo.tables.formats import SUFFIXES
from lrsearch.zoo.tables.new_rows import read_tables
from lrsearch.zoo.tables.sheet import ReadOptions

_THREADS = 8


class NewImages:
    """The images that were given as files, in folders, or by name in tables. Each has an id.

    `reading` has the options for such a table, its `column` of names, and the images' `root`.
    """

    def __init__(self, given: Sequence[Any], reading: Mapping[str, Any]) -> None:
        self.ids: list[str] = []
        self.paths: list[Path] = []
        found = listing.Listing()
        for each in given:
            if hasattr(each, "columns") or Path(each).suffix.lower() in SUFFIXES:
                self._add_listed(each, reading)
            elif (path := Path(each).expanduser()).exists():
                if not (images := found.images_in(path) if path.is_dir() else [path]):
                    raise InputError(f"{path}: holds no image")
                self.ids += [image.as_posix() for image in images]
                self.paths += images
            else:
                raise InputError(f"{path}: there is no such file or folder")
        self.notes = found.notes

    def _add_listed(self, table: Any, reading: Mapping[str, Any]) -> None:
        column = reading.get("column")
        expected = [column] if column else listing.IMAGE_COLUMNS
        sheets = read_tables([table], expected, ReadOptions.of(reading))
        column = (column and sheets.main.find(column)) or listing.image_column(sheets.main)
        names, beside = sheets.texts(column), sheets.main.path.parent
        root = beside / reading.get("root", "")
        is_in_root = root.is_dir() and not (beside / names[0]).exists()
        self.ids += names
        self.paths += listing.listed_images(sheets, column, root if is_in_root else None)

    def batches(
        self, images: Mapping[str, Any], size: int, masks: bool, importer: Importer
    ) -> Iterator[Tensor]:
        """The model's inputs, `size` images at a time."""
        pipeline = pipeline_of(images, masks, importer)
        at_least = None if masks else pipeline.at_least
        decoded = self._decoded(partial(read_image, grey=images["grey"], at_least=at_least))
        prepared = (pipeline.apply([ImageBatch(each)]).images for each in decoded)
        while batch := list(itertools.islice(prepared, size)):
            yield pipeline.normalized(torch.cat(batch))

    def _decoded(self, read: Any) -> Iterator[Tensor]:
        """A few files at a time, since a whole batch of large photos may not fit in memory."""
        with ThreadPoolExecutor(_THREADS) as pool:
            for start in range(0, len(self.paths), _THREADS):
                yield from pool.map(read, self.paths[start : start + _THREADS])

    def segmented(
        self, outputs: Iterator[Tensor], description: Mapping[str, Any], folder: Path | None
    ) -> Iterator[dict[str, Any]]:
        """A row for each image, with each class's share of it. Masks go into `folder`, if any."""
        names, taken = description["names"], set[str]()
        for id, path, output in zip(self.ids, self.paths, outputs, strict=True):
            indices = functional.interpolate(output, size_of(path), mode="bilinear")[0].argmax(0)
            row: dict[str, Any] = {"id": id}
            if folder:
                stems = (f"{path.stem}-{n}" if n > 1 else path.stem for n in itertools.count(1))
                stem = next(each for each in stems if each.casefold() not in taken)
                taken.add(stem.casefold())
                write_mask(indices, description["mask_values"], folder / f"{stem}.png")
                row["mask"] = f"{folder.name}/{stem}.png"
            shares = indices.flatten().bincount(minlength=len(names)) / indices.numel()
            yield row | {f"share_{k}": v for k, v in zip(names, shares.tolist(), strict=True)}


def pipeline_of(images: Mapping[str, Any], masks: bool, importer: Importer) -> Pipeline:
    """The pipeline of validation. But a predicted mask covers its whole image, so none is cut."""
    transforms, size = images["transforms"], (images["size"][0], images["size"][1])
    steps = build_steps(transforms, size, masks, importer, ("data", "valid_transforms"))
    cuts = [each["name"] in ("CenterCrop", "Pad") for each in transforms]
    if masks and any(cuts):  # the image then keeps the scale of the crops that were trained on
        named_steps = steps[-1 - len(transforms) : -1]
        steps = [step for step, is_cut in zip(named_steps, cuts, strict=True) if not is_cut]
    return Pipeline(steps, size, images["rgb"], tuple(images["mean"]), tuple(images["std"]))
