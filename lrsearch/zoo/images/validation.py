"""Which of the training transforms validation needs too, found by trying them on a few images."""

import itertools
import pickle
import random
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from lrsearch.core.errors import StudyError
from lrsearch.zoo.images.steps import DRAWS, ImageBatch, RandomTransform, Step
from lrsearch.zoo.images.transforms import Named, is_users_own
from lrsearch.zoo.seeding import seeded

_IMAGES, _TRIES = 4, 24
_SHIFT = 32
"""So many levels of brightness, in the same direction at every try, are no mere augmentation."""


def without_randomness(
    transforms: Sequence[Named], steps: Sequence[Step], examples: Iterable[ImageBatch]
) -> list[Named]:
    """The default for validation: what training does to every image, and nothing random.

    `steps` are those that `build_steps` made of `transforms`.
    """
    images = list(itertools.islice(examples, _IMAGES))
    kept: list[Named] = []
    # The last step, and perhaps the first, only fit images to the model's size.
    for index, step in enumerate(steps[:-1], start=len(transforms) + 1 - len(steps)):
        each = transforms[index] if index >= 0 else None
        if each and each["name"] == "RandomCrop":
            if size := each.get("size"):
                kept.append({"name": "CenterCrop", "size": size})
        elif each and not (step.random and _is_random(step, images)):
            kept.append(each)
        elif each and is_users_own(each):
            _check_only_augments(step, images, each["name"])
        images = [step(image, np.full((1, DRAWS), 0.5)) for image in images]
    return kept


def _tries(step: Step, image: ImageBatch) -> Iterator[Tensor]:
    for draws in np.random.default_rng(0).random((_TRIES, 1, DRAWS)):
        yield step(image, draws).images


def _is_random(step: Step, images: Sequence[ImageBatch]) -> bool:
    changes_nothing = True
    for image in images:
        results = _tries(step, image)
        first = next(results)
        if not all(torch.equal(first, other) for other in results):
            return True
        changes_nothing &= torch.equal(first, image.images)
    # A transform that is seldom applied shows only by the random numbers that it draws.
    return changes_nothing and any(_draws_numbers(step, image) for image in images)


def _draws_numbers(step: Step, image: ImageBatch) -> bool:
    if not isinstance(step, RandomTransform):
        return step.random

    def state() -> bytes:
        return pickle.dumps(
            [torch.get_rng_state().tolist(), np.random.get_state(), random.getstate()]
        )

    with seeded(0):
        before = state()
        step.unseeded(image)
        return state() != before


def _check_only_augments(step: Step, images: Sequence[ImageBatch], name: str) -> None:
    """Refuse a random transform with a fixed part, such as an inversion followed by a flip."""

    def brightness(pixels: Tensor) -> Tensor:
        return pixels.float().mean((0, 2, 3))

    for image in images:
        shifts = torch.stack([*map(brightness, _tries(step, image))])
        if shifts.shape[1] != image.images.shape[1]:
            return  # other channels are refused once the pipelines are compared
        shifts -= brightness(image.images)
        if ((shifts > _SHIFT).all(0) | (shifts < -_SHIFT).all(0)).any():
            raise StudyError.at(
                ("data", "valid_transforms"),
                f"is required, because {name} is random, yet always changes an image's colours. "
                "List what validation should do, or split the transform into a fixed and a "
                "random one",
            )
