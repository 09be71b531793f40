"""The transforms of a pipeline, as steps that take a batch of images with their masks.

torchvision's random transforms draw from the global generator, once for a whole call. The random
crops and flips here take their random numbers as an argument, a row for each image. So they can run
in any thread, and on a batch of small images they are 20 to 90 times faster than a call for each.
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

from lrsearch.zoo.data.targets import IGNORE
from lrsearch.zoo.seeding import seeded
from lrsearch.zoo.transfers import send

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

    def resize(self, size: int | Size) -> "ImageBatch":
        """Resize to (height, width), or the shorter side to one length."""
        from torchvision.transforms.v2 import InterpolationMode
        from torchvision.transforms.v2.functional import resize

        images = resize(self.images, size)
        if self.masks is None:
            return ImageBatch(images)
        # A colour's number has more digits than the float32 that resize would convert it to.
        masks = resize(self.masks.double(), size, InterpolationMode.NEAREST_EXACT)
        return ImageBatch(images, masks.int())

    def center_crop(self, size: Size) -> "ImageBatch":
        from torchvision.transforms.v2.functional import center_crop

        return self.pad_to(size).map(lambda each: center_crop(each, size))


class Step:
    """A transform. A `random` one may give another result each time, so it is never cached."""

    random: ClassVar[bool] = False
    global_generators: ClassVar[bool] = False

    def __call__(self, batch: ImageBatch, draws: Draws) -> ImageBatch:
        raise NotImplementedError


@dataclass(frozen=True)
class Resize(Step):
    size: int | Size

    def __call__(self, batch: ImageBatch, draws: Draws) -> ImageBatch:
        return batch.resize(self.size)


@dataclass(frozen=True)
class CenterCrop(Step):
    size: Size

    def __call__(self, batch: ImageBatch, draws: Draws) -> ImageBatch:
        return batch.center_crop(self.size)


@dataclass(frozen=True)
class Fit(Step):
    """The largest central part of the right proportions, resized."""

    size: Size

    def __call__(self, batch: ImageBatch, draws: Draws) -> ImageBatch:
        if batch.size == self.size:
            return batch
        scale = min(own / wanted for own, wanted in zip(batch.size, self.size, strict=True))
        height, width = (max(1, round(side * scale)) for side in self.size)
        return batch.center_crop((height, width)).resize(self.size)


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
class FixedTransform(Step):
    """One of torchvision's transforms that does the same to every image of a batch."""

    transform: Callable[..., Any]

    def __call__(self, batch: ImageBatch, draws: Draws) -> ImageBatch:
        return self.unseeded(batch)

    def unseeded(self, batch: ImageBatch) -> ImageBatch:
        from torchvision.tv_tensors import Image, Mask

        # A copy, since the original may be in the cache and a transform may work in place.
        images, masks = batch.map(lambda each: each.squeeze(0).clone())
        if masks is None:
            changed = ImageBatch(self.transform(Image(images)))
        else:
            changed = ImageBatch(*self.transform(Image(images), Mask(masks)))
        return changed.map(lambda each: each.as_subclass(Tensor).reshape(-1, *each.shape[-3:]))


class RandomTransform(FixedTransform):
    """Any other transform, for one image. It seeds the global generators, so needs one thread."""

    random = global_generators = True

    def __call__(self, batch: ImageBatch, draws: Draws) -> ImageBatch:
        with seeded(int(draws[0, 0] * 2**32)):
            return self.unseeded(batch)
