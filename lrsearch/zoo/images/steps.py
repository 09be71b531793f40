"""The common transforms, for a whole batch at once with other random numbers for each sample.

torchvision's transforms use the global generator, once per call. These take their random numbers
as an argument, a row for each sample, so the result is the same in any thread and in any batch.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from lrsearch.zoo.data.loader import seeded
from lrsearch.zoo.data.targets import IGNORE
from lrsearch.zoo.data.tensors import send

Size = tuple[int, int]
Draws = NDArray[np.float64]
DRAWS = 22
"""How many uniform random numbers a step gets for each sample."""


class ImageBatch(NamedTuple):
    """Images of one size as (n, channels, height, width) bytes, and any masks as (n, 1, ...)."""

    images: Tensor
    masks: Tensor | None = None

    @property
    def size(self) -> Size:
        return self.images.shape[-2], self.images.shape[-1]

    def map(self, change: Callable[[Tensor], Tensor]) -> "ImageBatch":
        return ImageBatch(change(self.images), None if self.masks is None else change(self.masks))

    def singles(self) -> list["ImageBatch"]:
        masks = [None] * len(self.images) if self.masks is None else self.masks.split(1)
        return [ImageBatch(*pair) for pair in zip(self.images.split(1), masks, strict=True)]

    @staticmethod
    def join(parts: Sequence["ImageBatch"]) -> "ImageBatch":
        if len(parts) == 1:
            return parts[0]
        masks = [part.masks for part in parts if part.masks is not None]
        images = torch.cat([part.images for part in parts])
        return ImageBatch(images, torch.cat(masks) if masks else None)

    def crop(self, top: int, left: int, size: Size) -> "ImageBatch":
        return self.map(lambda each: each[..., top : top + size[0], left : left + size[1]])

    def pad(self, rows: int, columns: int) -> "ImageBatch":
        """Add this many rows and columns on each side."""
        if not (rows or columns):
            return self
        sides = (columns, columns, rows, rows)
        masks = None if self.masks is None else functional.pad(self.masks, sides, value=IGNORE)
        return ImageBatch(functional.pad(self.images, sides), masks)

    def pad_to(self, size: Size) -> "ImageBatch":
        lacking = (max(0, wanted - own) for wanted, own in zip(size, self.size, strict=True))
        return self.pad(*((each + 1) // 2 for each in lacking))

    def resize(self, size: Size) -> "ImageBatch":
        if size == self.size:
            return self
        images = self.images if self.images.is_cpu else self.images.float()
        images = functional.interpolate(images, size, mode="bilinear", antialias=True)
        images = images if self.images.is_cpu else images.round().byte()
        if self.masks is None:
            return ImageBatch(images)
        masks = functional.interpolate(self.masks.double(), size, mode="nearest-exact")
        return ImageBatch(images, masks.int())


class Step:
    random: ClassVar[bool] = False
    global_generators: ClassVar[bool] = False

    def __call__(self, batch: ImageBatch, draws: Draws) -> ImageBatch:
        raise NotImplementedError


@dataclass(frozen=True)
class Resize(Step):
    """Resize to (height, width), or the shorter side to one length."""

    size: int | Size

    def __call__(self, batch: ImageBatch, draws: Draws) -> ImageBatch:
        if not isinstance(self.size, int):
            return batch.resize(self.size)
        height, width = (self.size * side // min(batch.size) for side in batch.size)
        return batch.resize((height, width))


@dataclass(frozen=True)
class CenterCrop(Step):
    size: Size

    def __call__(self, batch: ImageBatch, draws: Draws) -> ImageBatch:
        batch = batch.pad_to(self.size)
        top, left = (round((batch.size[axis] - self.size[axis]) / 2) for axis in (0, 1))
        return batch.crop(top, left, self.size)


@dataclass(frozen=True)
class Fit(Step):
    """The largest central part of the right proportions, resized."""

    size: Size

    def __call__(self, batch: ImageBatch, draws: Draws) -> ImageBatch:
        if batch.size == self.size:
            return batch
        scale = min(own / wanted for own, wanted in zip(batch.size, self.size, strict=True))
        height, width = (max(1, round(side * scale)) for side in self.size)
        return CenterCrop((height, width))(batch, draws).resize(self.size)


@dataclass(frozen=True)
class RandomCrop(Step):
    random = True
    size: Size
    padding: int = 0

    def __call__(self, batch: ImageBatch, draws: Draws) -> ImageBatch:
        batch = batch.pad(self.padding, self.padding).pad_to(self.size)
        corners = (draws[:, :2] * (np.subtract(batch.size, self.size) + 1)).astype(np.int64)
        if len(corners) == 1:
            return batch.crop(int(corners[0, 0]), int(corners[0, 1]), self.size)
        index = np.column_stack([np.arange(len(corners)), corners])
        each, top, left = send(torch.from_numpy(index), batch.images.device).T
        height, width = self.size
        return batch.map(lambda x: x.unfold(2, height, 1).unfold(3, width, 1)[each, :, top, left])


@dataclass(frozen=True)
class RandomResizedCrop(Step):
    random = True
    size: Size
    scale: Sequence[float] = (0.08, 1.0)
    ratio: Sequence[float] = (3 / 4, 4 / 3)

    def __call__(self, batch: ImageBatch, draws: Draws) -> ImageBatch:
        pairs = zip(batch.singles(), draws.tolist(), strict=True)
        return ImageBatch.join([self._crop(single, row).resize(self.size) for single, row in pairs])

    def _crop(self, single: ImageBatch, draws: list[float]) -> ImageBatch:
        height, width = single.size
        for share, shape in zip(draws[2::2], draws[3::2], strict=True):
            area = height * width * (self.scale[0] + share * (self.scale[1] - self.scale[0]))
            ratio = self.ratio[0] * (self.ratio[1] / self.ratio[0]) ** shape
            rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < rows <= height and 0 < columns <= width:
                top = int(draws[0] * (height - rows + 1))
                return single.crop(top, int(draws[1] * (width - columns + 1)), (rows, columns))
        rows = max(1, min(height, round(width / min(self.ratio))))
        columns = max(1, min(width, round(height * max(self.ratio))))
        return single.crop((height - rows) // 2, (width - columns) // 2, (rows, columns))


@dataclass(frozen=True)
class RandomFlip(Step):
    random = True
    axis: int
    p: float = 0.5

    def __call__(self, batch: ImageBatch, draws: Draws) -> ImageBatch:
        chosen = send(torch.from_numpy(draws[:, 0] < self.p), batch.images.device)
        return batch.map(lambda x: x.flip(self.axis).where(chosen.view(-1, 1, 1, 1), x))


@dataclass(frozen=True)
class TorchvisionTransform(Step):
    """A deterministic torchvision transform, applied to one sample at a time."""

    transform: Callable[..., Any]

    def __call__(self, batch: ImageBatch, draws: Draws) -> ImageBatch:
        pairs = zip(batch.map(Tensor.cpu).singles(), draws[:, 0], strict=True)
        done = [self.apply(single, int(draw * 2**32)) for single, draw in pairs]
        return ImageBatch.join(done).map(lambda each: each.to(batch.images.device))

    def apply(self, single: ImageBatch, seed: int) -> ImageBatch:
        return self.unseeded(single)

    def unseeded(self, single: ImageBatch) -> ImageBatch:
        from torchvision.tv_tensors import Image, Mask

        # Copy it: the original may be in the cache and a transform may work in place.
        image = Image(single.images[0].clone())
        if single.masks is None:
            changed = ImageBatch(self.transform(image))
        else:
            changed = ImageBatch(*self.transform(image, Mask(single.masks[0].clone())))
        return changed.map(lambda each: each.as_subclass(Tensor)[None])


class RandomTransform(TorchvisionTransform):
    """A random or imported transform. It seeds the global generators, so is not thread-safe."""

    random = global_generators = True

    def apply(self, single: ImageBatch, seed: int) -> ImageBatch:
        with seeded(seed):
            return self.unseeded(single)
