"""Steps in order, then normalization: everything between decoded images and a model's input."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lrsearch.zoo.images.steps import DRAWS, Draws, Fit, ImageBatch, Resize, Size, Step
from lrsearch.zoo.transfers import constant


@dataclass(frozen=True)
class Pipeline:
    """Steps in three stages: `cached` run once, `threaded` in the background, then `last`."""

    steps: Sequence[Step]
    size: Size
    rgb: bool = False
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    @cached_property
    def cached(self) -> range:
        """The steps that give the same result every time."""
        return range(len([*itertools.takewhile(lambda step: not step.random, self.steps)]))

    @cached_property
    def threaded(self) -> range:
        unsafe = (n for n, step in enumerate(self.steps) if step.global_generators)
        return range(self.cached.stop, next(unsafe, len(self.steps)))

    @property
    def last(self) -> range:
        return range(self.threaded.stop, len(self.steps))

    @property
    def at_least(self) -> int | None:
        """The smallest side at which a JPEG may be decoded, if the first step shrinks it anyway."""
        first = self.steps[0] if self.steps else None
        return int(np.max(first.size)) if isinstance(first, Fit | Resize) else None

    def draws(self, seed: int, count: int) -> Draws:
        shape = (len(self.steps), count, DRAWS)
        if len(self.cached) == len(self.steps):
            return np.broadcast_to(0.0, shape)
        return np.random.default_rng(seed).random(shape)

    def run(self, stage: range, parts: Sequence[ImageBatch], draws: Draws) -> Sequence[ImageBatch]:
        """Apply some steps to one batch or to single images, which are joined once they can be."""
        for index in stage:
            step, parts = self.steps[index], self._joined(parts)
            if len(parts) == 1 and (len(parts[0].images) == 1 or not step.global_generators):
                parts = [step(parts[0], draws[index])]
            else:  # a RandomTransform may give each image another size
                singles = parts[0].singles() if len(parts) == 1 else parts
                parts = [step(one, draws[index, n : n + 1]) for n, one in enumerate(singles)]
        return self._joined(parts)

    def _joined(self, parts: Sequence[ImageBatch]) -> Sequence[ImageBatch]:
        return [ImageBatch.join(parts)] if all(part.size == self.size for part in parts) else parts

    def apply(self, parts: Sequence[ImageBatch], seed: int = 0) -> ImageBatch:
        """All the steps."""
        draws = self.draws(seed, sum(len(part.images) for part in parts))
        return ImageBatch.join(self.run(range(len(self.steps)), parts, draws))

    def normalized(self, images: Tensor) -> Tensor:
        images = images.expand(-1, 3, -1, -1) if self.rgb else images
        floats = images.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        mean, std = (constant(each, images.device)[:, None, None] for each in (self.mean, self.std))
        return floats.div_(255).sub_(mean).div_(std)
