"""Turns the transforms that a study names into steps, adding the resizing that it leaves out."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lrsearch.config import imports
from lrsearch.config.data import Transform
from lrsearch.config.settings import is_import_path
from lrsearch.core.errors import InputError, Key, StudyError
from lrsearch.zoo.data.targets import IGNORE
from lrsearch.zoo.images import steps
from lrsearch.zoo.images.steps import Size, Step
from lrsearch.zoo.trust import untrusted

_FIXED = {"Resize", "CenterCrop", "Pad", "Grayscale"}
_TAKING_SIZE = {"Resize", "CenterCrop", "RandomCrop", "RandomResizedCrop"}
_FLIPS = {"RandomHorizontalFlip": -1, "RandomVerticalFlip": -2}
_RESCALING = {"RandomResizedCrop", "RandomResize", "RandomShortestSize", "ScaleJitter"}


def size_named_in(transforms: Sequence[Transform]) -> Size | None:
    sizes = [_size(each.arguments.get("size")) for each in transforms if each.name in _TAKING_SIZE]
    return next(filter(None, reversed(sizes)), None)


def build_steps(
    transforms: Sequence[Transform], size: Size, masks: bool, base: Path | None, key: Key
) -> list[Step]:
    """Steps that end in `size`. Unless a transform sets a size, images are brought to it first.

    With no `base`, a transform that is an import path is refused.
    """
    fit = steps.Resize(size) if masks else steps.Fit(size)  # cropping would drop labelled pixels
    sized = size_named_in(transforms) or any(each.name in _RESCALING for each in transforms)
    made = [_step(each, size, base, (*key, index)) for index, each in enumerate(transforms)]
    return [*made, fit] if sized or not made else [fit, *made, fit]


def _size(value: Any) -> Size | None:
    sides = list(value) if isinstance(value, list | tuple) else [value]
    if len(sides) in (1, 2) and all(type(side) is int and side > 0 for side in sides):
        return sides[0], sides[-1]
    return None


def _step(transform: Transform, size: Size, base: Path | None, key: Key) -> Step:
    name, arguments = transform.name, transform.arguments
    if name in _TAKING_SIZE:
        arguments = {"size": size} | arguments
        if not _size(arguments["size"]):
            raise StudyError.at((*key, "size"), "should be a side, or [height, width]")
    if batched := _batched_step(name, arguments):
        return batched
    kind = steps.TorchvisionTransform if name in _FIXED else steps.RandomTransform
    try:
        step = kind(_build_transform(transform.model_copy(update=arguments), base, key))
        if not is_import_path(name):  # torchvision checks some arguments only when it is called
            side = max(_size(arguments.get("size")) or size)
            blank = torch.zeros(1, 3, side, side, dtype=torch.uint8, device="cpu")
            step(steps.ImageBatch(blank), np.zeros((1, steps.DRAWS)))
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise StudyError.at(key, f"{name}: {error}") from error
    return step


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


def _build_transform(transform: Transform, base: Path | None, key: Key) -> Any:
    from torchvision import tv_tensors
    from torchvision.transforms import v2

    arguments = transform.arguments
    if is_import_path(transform.name):
        if base is None:
            raise untrusted(f"the transform {transform.name} is code")
        return imports.instantiate(transform, base, key)

    kind = getattr(v2, transform.name)
    choices = {"interpolation": v2.InterpolationMode, "policy": v2.AutoAugmentPolicy}
    for name in arguments.keys() & choices.keys():
        arguments[name] = choices[name](str(arguments[name]).lower())
    if "fill" in inspect.signature(kind).parameters:  # padded pixels get no label
        arguments["fill"] = {tv_tensors.Mask: IGNORE, "others": arguments.get("fill", 0)}
    if "transforms" in arguments:
        arguments["transforms"] = [
            _build_transform(Transform.model_validate(inner), base, (*key, "transforms", index))
            for index, inner in enumerate(arguments["transforms"])
        ]
    return imports.call(kind, arguments, key)
