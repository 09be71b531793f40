"""Steps in order, then normalization: everything between decoded images and a model's input."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from lrsearch.config.data import ImageData, Transform
from lrsearch.config.resolved import plain
from lrsearch.core.errors import StudyError
from lrsearch.zoo.data.tensors import constant
from lrsearch.zoo.images.steps import DRAWS, Draws, Fit, ImageBatch, Resize, Size, Step
from lrsearch.zoo.images.transforms import build_steps, size_named_in
from lrsearch.zoo.images.validation import without_randomness

_MAX_NATIVE_SIDE = 256
_DEFAULT_SIZE = (224, 224)


@dataclass(frozen=True)
class ExpectedInput:
    """What a model expects of images, where it has a preference."""

    rgb: bool = False
    size: Size | None = None
    mean: Sequence[float] = ()
    std: Sequence[float] = ()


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


@dataclass(frozen=True)
class Preprocessing:
    """The pipelines for training and validation. `about` records the latter for prediction."""

    train: Pipeline
    valid: Pipeline
    valid_transforms: Sequence[Transform]
    shape: Sequence[int] = ()

    @classmethod
    def plan(
        cls,
        settings: ImageData,
        expected: ExpectedInput,
        native: Size | None,
        masks: bool,
        base: Path,
        examples: Iterable[ImageBatch],
    ) -> Self:
        """`native` is the images' common size, if any. Transforms are tried on `examples`."""
        size = (
            settings.size
            or size_named_in(settings.transforms)
            or size_named_in(settings.valid_transforms or ())
            or expected.size
            or (native if native and max(native) <= _MAX_NATIVE_SIDE else _DEFAULT_SIZE)
        )
        train = build_steps(settings.transforms, size, masks, base, ("data", "transforms"))
        fixed = settings.valid_transforms
        if fixed is None:
            fixed = tuple(without_randomness(settings.transforms, train, examples))
        valid = build_steps(fixed, size, masks, base, ("data", "valid_transforms"))
        return cls(Pipeline(train, size, expected.rgb), Pipeline(valid, size, expected.rgb), fixed)

    def calibrated(
        self, settings: ImageData, expected: ExpectedInput, sample: Iterable[ImageBatch]
    ) -> Self:
        """Add the normalization and input shape, measured on some decoded training images."""
        shown = []
        for each in sample:
            shown.append(self.valid.normalized(self.valid.apply([each]).images))
        pixels = torch.cat(shown).transpose(0, 1).flatten(1).double()
        trained = self.train.normalized(self.train.apply([each.singles()[0]]).images)
        if trained.shape[1] != len(pixels):
            message = f"give {len(pixels)} channels, but data.transforms give {trained.shape[1]}"
            raise StudyError.at(("data", "valid_transforms"), message)
        given = settings.normalize or expected
        mean = tuple(given.mean or pixels.mean(1).round(decimals=4).tolist())
        std = tuple(given.std or [each or 1.0 for each in pixels.std(1).round(decimals=4).tolist()])
        if not {len(mean), len(std)} <= {1, len(pixels)}:
            message = f"needs one number, or one for each of the {len(pixels)} channels"
            raise StudyError.at(("data", "normalize"), message)
        train, valid = (replace(each, mean=mean, std=std) for each in (self.train, self.valid))
        return replace(self, train=train, valid=valid, shape=[len(pixels), *valid.size])

    def of(self, split: str) -> Pipeline:
        return self.train if split == "train" else self.valid

    def about(self, grey: bool) -> dict[str, Any]:
        valid = self.valid
        images = {"size": valid.size, "grey": grey, "rgb": valid.rgb}
        return {
            "images": plain(images | {"transforms": self.valid_transforms}),
            "normalize": {"mean": valid.mean, "std": valid.std},
        }

    @property
    def note(self) -> str:
        height, width = self.valid.size
        names = ", ".join(each.name for each in self.valid_transforms)
        ending = f"; validation uses {names}." if names else "."
        return f"The model sees images of {width}x{height} pixels{ending}"


def for_prediction(about: Mapping[str, Any], base: Path | None) -> Pipeline:
    """The validation pipeline, from what `Preprocessing.about` recorded."""
    images, masks = about["images"], about["kind"] == "segmentation"
    size = (images["size"][0], images["size"][1])
    transforms = [Transform.model_validate(each) for each in images["transforms"]]
    made = build_steps(transforms, size, masks, base, ("data", "valid_transforms"))
    if masks and any(each.name in ("CenterCrop", "Pad") for each in transforms):
        # A predicted mask covers the whole image, at the scale of the crops it learnt from.
        pairs = zip(transforms, made[-1 - len(transforms) :], strict=False)
        made = [step for each, step in pairs if each.name not in ("CenterCrop", "Pad")]
    mean, std = (tuple(about["normalize"][key]) for key in ("mean", "std"))
    return Pipeline(made, size, images["rgb"], mean, std)
