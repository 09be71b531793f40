"""Data sets of image files. Every file is read once before training, which also fills the cache."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lrsearch.config.data import ImageFiles, ImageList, ImageMasks, ImageTree
from lrsearch.core.errors import InputError
from lrsearch.zoo.data.loader import DataSource, Rows, prefetch
from lrsearch.zoo.data.prepared import (
    PreparedData,
    digest_of,
    existing_path,
    given_paths,
    loader_for,
    loading_threads,
)
from lrsearch.zoo.data.splits import Splits, Splitter, check_classes
from lrsearch.zoo.data.targets import IGNORE, Targets, index_labels
from lrsearch.zoo.images import listing
from lrsearch.zoo.images.decode import read_image, read_mask, size_of
from lrsearch.zoo.images.masks import MaskClasses, Pixels, count_pixels
from lrsearch.zoo.images.pipeline import Pipeline
from lrsearch.zoo.images.preprocessing import ExpectedInput, Preprocessing
from lrsearch.zoo.images.steps import Draws, ImageBatch, Size
from lrsearch.zoo.messages import raise_all
from lrsearch.zoo.tables.labelled import read_labelled
from lrsearch.zoo.transfers import send

_SAMPLE = 64
"""How many training images are used to find the usual size and the channels' statistics."""


@dataclass
class ImageCache:
    """Keeps images until it is full. Evicting gains nothing: each epoch reads each image once.

    Images are kept by split and row, since each split's pipeline has its own first steps.
    """

    limit: int
    used: int = 0
    images: dict[tuple[str, int], ImageBatch] = field(default_factory=dict)
    full: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageCache, (self.limit,)  # a worker fills its own

    def offer(self, key: tuple[str, int], batch: ImageBatch) -> None:
        size = sum(each.nbytes for each in batch if each is not None)
        if self.used + size > self.limit:
            self.full = True
        else:
            self.used += size
            self.images[key] = batch


@dataclass(frozen=True)
class ImageFileSource(DataSource):
    """Image files with `targets`, or with `masks` whose values `classes` turns into targets."""

    images: Sequence[Path]
    split: str
    pipeline: Pipeline
    cache: ImageCache
    targets: Tensor | None = None
    masks: Sequence[Path] = ()
    classes: MaskClasses | None = None

    def load(self, row: int) -> ImageBatch:
        """One image after the deterministic first steps, from the cache if it is there."""
        if (known := self.cache.images.get((self.split, row))) is not None:
            return known
        pipeline = self.pipeline
        if self.masks:
            image, mask = read_image(self.images[row]), read_mask(self.masks[row])
            if image.shape[2:] != mask.shape[2:]:
                sizes = [f"{each.shape[3]}x{each.shape[2]}" for each in (mask, image)]
                raise InputError(f"{self.masks[row]}: is {sizes[0]}, but its image is {sizes[1]}")
            batch = ImageBatch(image, mask)
        else:
            batch = ImageBatch(read_image(self.images[row], at_least=pipeline.at_least))
        if pipeline.cached:
            (batch,) = pipeline.run(pipeline.cached, [batch], pipeline.draws(0, 1))
            # A crop is a view, which would keep the whole image in memory.
            batch = batch.map(lambda each: each.clone(memory_format=torch.channels_last))
        self.cache.offer((self.split, row), batch)
        return batch

    def fetch(self, rows: Rows, seed: int) -> tuple[Rows, Sequence[ImageBatch], Draws]:
        draws = self.pipeline.draws(seed, len(rows))
        loaded = [self.load(row) for row in rows.tolist()]
        return rows, self.pipeline.run(self.pipeline.threaded, loaded, draws), draws

    def finish(self, fetched: Any, seed: int, device: torch.device) -> tuple[Tensor, Tensor]:
        rows, parts, draws = fetched
        images, masks = ImageBatch.join(self.pipeline.run(self.pipeline.last, parts, draws))
        inputs = self.pipeline.normalized(send(images, device))  # bytes travel, not floats
        if self.classes and masks is not None:
            return inputs, self.classes.indices(send(masks[:, 0].contiguous(), device))
        assert self.targets is not None
        return inputs, send(self.targets[rows], device)

    def check_readable(self) -> None:
        for paths in (self.images, self.masks):
            for path in paths[:: len(paths) // 20 + 1]:
                read_image(path, at_least=1)


@dataclass(frozen=True)
class ImageIndex:
    """The files and their splits. No file is opened yet, so masks have no `targets`."""

    images: Sequence[Path]
    splits: Splits
    notes: Sequence[str]
    targets: Targets | None = None
    values: Tensor | None = None
    masks: Sequence[Path] = ()
    column: str | None = None
    labels: Sequence[float] | None = None


def index_images(
    settings: ImageFiles, base: Path, splitter: Splitter, kind: str | None
) -> ImageIndex:
    if isinstance(settings, ImageList):
        rows = read_labelled(settings, base, splitter, kind)
        column = settings.image or listing.image_column(rows.sheets.main)
        root = existing_path(base, settings.root, ("data", "root")) if settings.root else None
        images = listing.listed_images(rows.sheets, column, root)
        index = ImageIndex(images, rows.splits, rows.notes, rows.targets, rows.values)
        return replace(index, column=column, labels=rows.labels)

    assert isinstance(settings, ImageTree)
    lister = listing.list_masks if isinstance(settings, ImageMasks) else listing.list_classes
    found = lister(given_paths(settings, base))
    groups = _groups(found.images, settings.group) if settings.group else None
    if isinstance(settings, ImageMasks):
        splits = splitter.split(found.given, groups=groups)
        return ImageIndex(found.images, splits, found.notes, masks=found.masks)
    names, labels = index_labels(found.labels)
    splits = splitter.split(found.given, labels=labels, groups=groups)
    check_classes(splits, labels, names, lambda row: str(found.images[row]))
    targets = Targets("classification", names)
    return ImageIndex(found.images, splits, found.notes, targets, torch.from_numpy(labels))


def _groups(images: Sequence[Path], pattern: str) -> list[str]:
    matches = {path: re.search(pattern, path.name) for path in images}
    raise_all(
        [f"{path}: does not match data.group" for path, match in matches.items() if not match]
    )
    return [match[1 if match.lastindex else 0] for match in matches.values() if match]


def prepare(
    settings: ImageFiles, base: Path, found: ImageIndex, expected: ExpectedInput
) -> PreparedData:
    workers = loading_threads() if settings.workers is None else settings.workers
    some = [found.images[row] for row in found.splits["train"][:_SAMPLE]]
    masks = bool(found.masks)
    plan = Preprocessing.plan(settings, expected, _shared_size(some), masks, base, _examples(found))
    cache = ImageCache(settings.cache)
    sources = {
        split: ImageFileSource(
            found.images, split, plan.of(split), cache, found.values, found.masks
        )
        for split in found.splits
    }
    checksums, pixels = _scan(sources, found.splits, workers)

    sample = (ImageBatch(read_image(path, at_least=plan.valid.at_least)) for path in some)
    plan = plan.calibrated(settings, expected, sample)
    about, notes = plan.about(grey=False), [*found.notes, plan.note]
    about["images"]["column"], about["labels"] = found.column, found.labels
    classes = None
    if isinstance(settings, ImageMasks):
        classes = MaskClasses.find(settings, pixels)
        targets = Targets("segmentation", classes.names)
        counts = {split: classes.count(masks) for split, masks in pixels.items()}
        about |= {"ignore_index": IGNORE, "mask_values": list(classes.values)}
        if classes.ignored is not None:
            about["ignored_mask_value"] = classes.ignored
            notes.append(f"Pixels with the mask value {classes.ignored} are ignored.")
    else:
        assert found.targets and found.values is not None
        targets, counts = found.targets, found.targets.count(found.values, found.splits)
    if cache.full and cache.limit:
        kept, total = len(cache.images), len(checksums)
        notes.append(f"{kept:,} of {total:,} decoded images fit in data.cache.")

    loaders = {}
    for split, rows in found.splits.items():
        source = replace(sources[split], pipeline=plan.of(split), classes=classes)
        loaders[split] = loader_for(split, source, rows, settings, workers)
    digest = digest_of(checksums, targets, found.values)
    return PreparedData(loaders, targets, plan.shape, counts, digest, notes, about)


def _examples(found: ImageIndex) -> Iterator[ImageBatch]:
    """The training images that can be read. The scan names all the others at once."""
    for row in found.splits["train"]:
        with suppress(InputError):
            image = read_image(found.images[row])
            mask = read_mask(found.masks[row]) if found.masks else None
            if mask is None or mask.shape[2:] == image.shape[2:]:
                yield ImageBatch(image, mask)


def _shared_size(images: Sequence[Path]) -> Size | None:
    try:
        sizes = {size_of(path) for path in images}
    except InputError:
        return None  # the scan names all such files at once
    return sizes.pop() if len(sizes) == 1 else None


def _scan(
    sources: Mapping[str, ImageFileSource], splits: Splits, workers: int
) -> tuple[list[bytes], dict[str, dict[Path, Pixels]]]:
    """Decode everything; give each sample's checksum and, by split, the values in each mask."""
    samples = [(split, row) for split, rows in splits.items() for row in rows.tolist()]

    def inspect(index: int) -> tuple[bytes, Pixels] | InputError:
        source, row = sources[samples[index][0]], samples[index][1]
        mask = None
        try:
            if source.cache.full and not source.masks:
                read_image(source.images[row], at_least=1)  # the fastest way to find damage
            else:
                mask = source.load(row).masks
        except InputError as error:
            return error
        content = b"".join(each[row].read_bytes() for each in (source.images, source.masks) if each)
        return hashlib.sha256(content).digest()[:8], {} if mask is None else count_pixels(mask)

    checksums, problems = [], []
    pixels: dict[str, dict[Path, Pixels]] = {split: {} for split in splits}
    results = prefetch(inspect, range(len(samples)), workers)
    for (split, row), seen in zip(samples, results, strict=True):
        if isinstance(seen, InputError):
            problems.append(str(seen))
            continue
        checksums.append(seen[0])
        if seen[1]:
            pixels[split][sources[split].masks[row]] = seen[1]
    raise_all(sorted(problems))
    return checksums, pixels
