"""Batches of images, from tensors in memory or from files."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lrsearch.core.errors import InputError
from lrsearch.zoo.data.loader import DataSource, Rows
from lrsearch.zoo.data.memory import TensorSource, send
from lrsearch.zoo.images.decode import read_image, read_mask
from lrsearch.zoo.images.masks import MaskClasses
from lrsearch.zoo.images.pipeline import Pipeline
from lrsearch.zoo.images.steps import Draws, ImageBatch


@dataclass(frozen=True)
class ImageTensorSource(DataSource):
    """Images in memory, augmented on the device that holds them."""

    tensors: TensorSource
    pipeline: Pipeline

    def finish(self, fetched: Rows, seed: int, device: torch.device) -> tuple[Tensor, Tensor]:
        images, targets = self.tensors.finish(fetched, seed, device)
        images = self.pipeline.apply([ImageBatch(images)], seed).images
        return self.pipeline.normalized(images), targets


@dataclass
class ImageCache:
    """Keeps images until it is full. Evicting gains nothing: each epoch reads each image once."""

    limit: int
    used: int = 0
    images: dict[int, ImageBatch] = field(default_factory=dict)
    full: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageCache, (self.limit,)  # a worker fills its own

    def offer(self, row: int, batch: ImageBatch) -> None:
        size = sum(each.nbytes for each in batch if each is not None)
        if self.used + size > self.limit:
            self.full = True
        else:
            self.used += size
            self.images[row] = batch


@dataclass(frozen=True)
class ImageFileSource(DataSource):
    """Image files with `targets`, or with `masks` whose values `classes` turns into targets."""

    images: Sequence[Path]
    pipeline: Pipeline
    cache: ImageCache
    targets: Tensor | None = None
    masks: Sequence[Path] = ()
    classes: MaskClasses | None = None

    def load(self, row: int) -> ImageBatch:
        """One image after the deterministic first steps, from the cache if it is there."""
        if (known := self.cache.images.get(row)) is not None:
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
        self.cache.offer(row, batch)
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
