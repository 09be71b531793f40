"""Choosing the pipelines of a study's images: their size, their transforms and their scale."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import ValidationError

from lrsearch.config import imports
from lrsearch.config.data import ImageData, Transform
from lrsearch.config.resolved import plain
from lrsearch.core.errors import Key, StudyError
from lrsearch.zoo.images.pipeline import Pipeline
from lrsearch.zoo.images.steps import ImageBatch, Size
from lrsearch.zoo.images.transforms import Importer, Named, build_steps, size_named_in
from lrsearch.zoo.images.validation import without_randomness
from lrsearch.zoo.trust import untrusted

_MAX_NATIVE_SIDE = 256
_DEFAULT_SIZE = (224, 224)
_TRAIN, _VALID = ("data", "transforms"), ("data", "valid_transforms")


@dataclass(frozen=True)
class ExpectedInput:
    """What a model expects of images, where it has a preference."""

    rgb: bool = False
    size: Size | None = None
    mean: Sequence[float] = ()
    std: Sequence[float] = ()


@dataclass(frozen=True)
class Preprocessing:
    """The pipelines for training and validation. `about` records the latter for prediction."""

    train: Pipeline
    valid: Pipeline
    valid_transforms: Sequence[Named]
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
        transforms = spelt_out(settings.transforms, _TRAIN)
        fixed = spelt_out(settings.valid_transforms or (), _VALID)
        size = (
            settings.size
            or size_named_in(transforms)
            or size_named_in(fixed)
            or expected.size
            or (native if native and max(native) <= _MAX_NATIVE_SIDE else _DEFAULT_SIZE)
        )
        train = build_steps(transforms, size, masks, importer_at(base), _TRAIN)
        if settings.valid_transforms is None:
            fixed = without_randomness(transforms, train, examples)
        valid = build_steps(fixed, size, masks, importer_at(base), _VALID)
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
            raise StudyError.at(_VALID, message)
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
        names = ", ".join(each["name"] for each in self.valid_transforms)
        ending = f"; validation uses {names}." if names else "."
        return f"The model sees images of {width}x{height} pixels{ending}"


def spelt_out(transforms: Iterable[Any], key: Key) -> list[Named]:
    """Transforms as plain mappings. Those inside another one, as in RandomApply, are too."""
    found: list[Named] = []
    for index, each in enumerate(transforms):
        try:
            named = dict(Transform.model_validate(each))
        except ValidationError as error:
            raise StudyError.at((*key, index), error.errors()[0]["msg"]) from None
        if named["name"].isidentifier() and "transforms" in named:
            named["transforms"] = spelt_out(named["transforms"], (*key, index, "transforms"))
        found.append(named)
    return found


def importer_at(base: Path | None) -> Importer:
    """Imports a study's own transforms. With no `base`, the study is not trusted to run code."""

    def importer(transform: Named, key: Key) -> Any:
        if base is None:
            raise untrusted(f"the transform {transform['name']} is code")
        return imports.instantiate(Transform.model_validate(transform), base, key)

    return importer
