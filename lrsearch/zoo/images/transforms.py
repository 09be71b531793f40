"""Turns the transforms that a study names into steps, adding the resizing that it leaves out."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from lrsearch.core.errors import InputError, Key, StudyError, did_you_mean
from lrsearch.zoo.data.targets import IGNORE
from lrsearch.zoo.images import steps
from lrsearch.zoo.images.steps import Size, Step

Named = Mapping[str, Any]
"""A transform's "name" with its arguments, such as {"name": "Resize", "size": 256}."""
Importer = Callable[[Named, Key], Callable[..., Any]]
"""Makes a transform of the user's own, whose name is an import path."""

_FIXED = {"Resize", "CenterCrop", "Pad", "Grayscale"}
_TAKING_SIZE = {"Resize", "CenterCrop", "RandomCrop", "RandomResizedCrop"}
_FLIPS = {"RandomHorizontalFlip": -1, "RandomVerticalFlip": -2}
_RESCALING = {"RandomResizedCrop", "RandomResize", "RandomShortestSize", "ScaleJitter"}


def is_users_own(transform: Named) -> bool:
    return not transform["name"].isidentifier()


def size_named_in(transforms: Sequence[Named]) -> Size | None:
    sizes = [_size(each.get("size")) for each in transforms if each["name"] in _TAKING_SIZE]
    return next(filter(None, reversed(sizes)), None)


def build_steps(
    transforms: Sequence[Named], size: Size, masks: bool, importer: Importer, key: Key
) -> list[Step]:
    """Steps that end in `size`. Unless a transform sets a size, images are brought to it first."""
    fit = steps.Resize(size) if masks else steps.Fit(size)  # cropping would drop labelled pixels
    sized = size_named_in(transforms) or any(each["name"] in _RESCALING for each in transforms)
    made = [_step(each, size, importer, (*key, index)) for index, each in enumerate(transforms)]
    return [*made, fit] if sized or not made else [fit, *made, fit]


def _size(value: Any) -> Size | None:
    sides = list(value) if isinstance(value, list | tuple) else [value]
    if len(sides) in (1, 2) and all(type(side) is int and side > 0 for side in sides):
        return sides[0], sides[-1]
    return None


def _step(transform: Named, size: Size, importer: Importer, key: Key) -> Step:
    name = transform["name"]
    if name in _TAKING_SIZE:
        transform = {"size": size, **transform}
        if not _size(transform["size"]):
            raise StudyError.at((*key, "size"), "should be a side, or [height, width]")
    if batched := _batched_step(name, _arguments(transform)):
        return batched
    kind = steps.FixedTransform if name in _FIXED else steps.RandomTransform
    try:
        step = kind(_build_transform(transform, importer, key))
        if not is_users_own(transform):  # torchvision checks some arguments only when it is called
            side = max(_size(transform.get("size")) or size)
            blank = torch.zeros(1, 3, side, side, dtype=torch.uint8, device="cpu")
            step(steps.ImageBatch(blank), np.zeros((1, steps.DRAWS)))
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise StudyError.at(key, f"{name}: {error}") from error
    return step


def _arguments(transform: Named) -> dict[str, Any]:
    return {key: value for key, value in transform.items() if key != "name"}


def _batched_step(name: str, arguments: dict[str, Any]) -> Step | None:
    """Our faster equivalent of a torchvision transform, if there is one for these arguments."""
    size = _size(arguments.get("size"))
    rest = {key: value for key, value in arguments.items() if key != "size"}
    if name in _FLIPS and arguments.keys() <= {"p"}:
        p = arguments.get("p", 0.5)
        if type(p) in (int, float) and 0 <= p <= 1:
            return steps.RandomFlip(_FLIPS[name], p)
    if not size:
        return None
    if name == "Resize" and not rest:
        return steps.Resize(size if np.size(arguments["size"]) == 2 else size[0])
    if name == "CenterCrop" and not rest:
        return steps.CenterCrop(size)
    if name == "RandomCrop" and rest.keys() <= {"padding", "pad_if_needed"}:
        padding = rest.get("padding", 0)
        return steps.RandomCrop(size, padding) if type(padding) is int and padding >= 0 else None
    if name == "RandomResizedCrop" and rest.keys() <= {"scale", "ratio"}:
        return steps.RandomResizedCrop(size, **rest) if all(map(_is_range, rest.values())) else None
    return None


def _is_range(value: Any) -> bool:
    return np.shape(value) == (2,) and all(type(x) in (int, float) and x > 0 for x in value)


def _build_transform(transform: Named, importer: Importer, key: Key) -> Any:
    from torchvision import tv_tensors
    from torchvision.transforms import v2

    if is_users_own(transform):
        return importer(transform, key)
    kind, arguments = getattr(v2, transform["name"]), _arguments(transform)
    known = inspect.signature(kind).parameters
    for name in sorted(arguments.keys() - known):
        raise StudyError.at((*key, name), f"unknown key{did_you_mean(name, known)}")
    choices = {"interpolation": v2.InterpolationMode, "policy": v2.AutoAugmentPolicy}
    for name in arguments.keys() & choices.keys():
        arguments[name] = choices[name](str(arguments[name]).lower())
    if "fill" in known:  # padded pixels get no label
        arguments["fill"] = {tv_tensors.Mask: IGNORE, "others": arguments.get("fill", 0)}
    if "transforms" in arguments:
        arguments["transforms"] = [
            _build_transform(inner, importer, (*key, "transforms", index))
            for index, inner in enumerate(arguments["transforms"])
        ]
    return kind(**arguments)
