"""Data sets of image files. Every file is read once before training, which also fills the cache."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from lrsearch.config.data import ImageFiles, ImageFolder, ImageList, ImageMasks
from lrsearch.core.errors import InputError
from lrsearch.zoo.data.loader import ahead
from lrsearch.zoo.data.prepared import (
    Prepared,
    digest_of,
    existing,
    given_paths,
    loader_for,
    loading_threads,
    refuse,
)
from lrsearch.zoo.data.splits import Splits, Splitter, check_classes
from lrsearch.zoo.data.targets import IGNORE, Targets, index_labels
from lrsearch.zoo.images import listing
from lrsearch.zoo.images.decode import read_image, size_of
from lrsearch.zoo.images.masks import MaskClasses, Pixels, count_pixels
from lrsearch.zoo.images.pipeline import Expected, Preprocessing
from lrsearch.zoo.images.sources import Cache, Files
from lrsearch.zoo.images.steps import Pictures, Size
from lrsearch.zoo.tables.labelled import Ledger, label

_SAMPLE = 64
"""So many training images tell the usual size and the statistics of the channels."""


@dataclass(frozen=True)
class Catalogue:
    """Files in their splits, none yet opened. Masks' classes are not known until they are."""

    images: Sequence[Path]
    splits: Splits
    notes: Sequence[str]
    targets: Targets | None = None
    values: Tensor | None = None
    masks: Sequence[Path] = ()
    column: str | None = None


def catalogue(settings: ImageFiles, base: Path, splitter: Splitter, kind: str | None) -> Catalogue:
    if isinstance(settings, ImageList):
        ledger = Ledger.read(settings, base)
        column = settings.image or listing.image_column(ledger.main)
        root = existing(base, settings.root, ("data", "root")) if settings.root else None
        images = listing.listed_images(ledger, column, root)
        rows = label(ledger, settings, splitter, kind)
        return Catalogue(images, rows.splits, rows.notes, rows.targets, rows.values, column=column)

    assert isinstance(settings, ImageFolder | ImageMasks)
    lister = listing.list_masks if isinstance(settings, ImageMasks) else listing.list_classes
    found = lister(given_paths(settings, base))
    groups = _groups(found.images, settings.group) if settings.group else None
    if isinstance(settings, ImageMasks):
        splits = splitter.split(found.given, groups=groups)
        return Catalogue(found.images, splits, found.notes, masks=found.masks)
    names, labels = index_labels(found.labels)
    splits = splitter.split(found.given, labels=labels, groups=groups)
    check_classes(splits, labels, names, lambda row: str(found.images[row]))
    targets = Targets("classification", names)
    return Catalogue(found.images, splits, found.notes, targets, torch.from_numpy(labels))


def _groups(images: Sequence[Path], pattern: str) -> list[str]:
    matches = {path: re.search(pattern, path.name) for path in images}
    refuse([f"{path}: does not match data.group" for path, match in matches.items() if not match])
    return [match[1 if match.lastindex else 0] for match in matches.values() if match]


def prepare(settings: ImageFiles, base: Path, found: Catalogue, expected: Expected) -> Prepared:
    workers = loading_threads() if settings.workers is None else settings.workers
    some = [found.images[row] for row in found.splits["train"][:_SAMPLE]]
    plan = Preprocessing.plan(settings, expected, _shared_size(some), bool(found.masks), base)
    cache = Cache(settings.cache)
    sources = {
        split: Files(found.images, plan.of(split), cache, found.values, found.masks)
        for split in found.splits
    }
    checksums, pixels = _scan(sources, found.splits, workers)

    sample = (Pictures(read_image(path, at_least=plan.valid.at_least)) for path in some)
    plan = plan.calibrated(settings, expected, sample)
    about, notes = plan.about(grey=False), [*found.notes, plan.note]
    about["images"]["column"] = found.column
    classes = None
    if isinstance(settings, ImageMasks):
        classes = MaskClasses.find(settings, pixels)
        targets = Targets("segmentation", classes.names)
        counts = {split: classes.count(masks) for split, masks in pixels.items()}
        about |= {"ignore_index": IGNORE, "mask_values": list(classes.values)}
        if classes.ignored is not None:
            notes.append(f"Pixels with the mask value {classes.ignored} are ignored.")
    else:
        assert found.targets and found.values is not None
        targets = found.targets
        counts = {split: targets.count(found.values[rows]) for split, rows in found.splits.items()}
    if cache.full and cache.limit:
        kept, total = len(cache.pictures), len(checksums)
        notes.append(f"{kept:,} of {total:,} decoded images fit in data.cache.")

    sources = {
        k: replace(each, pipeline=plan.of(k), classes=classes) for k, each in sources.items()
    }
    return Prepared(
        {k: loader_for(k, sources[k], rows, settings, workers) for k, rows in found.splits.items()},
        targets,
        plan.shape,
        counts,
        digest_of(checksums, targets, found.values),
        notes,
        about,
    )


def _shared_size(images: Sequence[Path]) -> Size | None:
    try:
        sizes = {size_of(path) for path in images}
    except InputError:
        return None  # the scan names all such files at once
    return sizes.pop() if len(sizes) == 1 else None


def _scan(
    sources: Mapping[str, Files], splits: Splits, workers: int
) -> tuple[list[bytes], dict[str, dict[Path, Pixels]]]:
    """Decode everything; give each sample's checksum and, by split, the values in each mask."""
    samples = [(split, row) for split, rows in splits.items() for row in rows.tolist()]

    def look(index: int) -> tuple[bytes, Pixels] | InputError:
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
    for (split, row), seen in zip(samples, ahead(look, range(len(samples)), workers), strict=True):
        if isinstance(seen, InputError):
            problems.append(str(seen))
            continue
        checksums.append(seen[0])
        if seen[1]:
            pixels[split][sources[split].masks[row]] = seen[1]
    refuse(sorted(problems))
    return checksums, pixels
