"""The classes of a segmentation, from the values that its masks hold."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from lrsearch.config.data import ImageMasks
from lrsearch.core.errors import InputError
from lrsearch.zoo.data.targets import IGNORE
from lrsearch.zoo.images.decode import COLOURS
from lrsearch.zoo.messages import listed
from lrsearch.zoo.transfers import constant

_MOST_CLASSES = 200
"""More values than this suggest blurred or resampled masks, which hold nearly every grey level."""
_SHADE = 32
"""Values at least this far apart were chosen to be seen, so 255 is one more shade among them."""
_MOST_UNLABELLED = 0.2

Pixels = Mapping[int, int]
"""How many pixels of a mask have each value."""


def count_pixels(mask: Tensor) -> Pixels:
    values, counts = mask.unique(return_counts=True)
    return dict(zip(values.tolist(), counts.tolist(), strict=True))


@dataclass(frozen=True)
class MaskClasses:
    """The mask value of each class, in rising order, and its name."""

    values: tuple[int, ...]
    names: Sequence[str]
    ignored: int | None

    @classmethod
    def find(cls, settings: ImageMasks, splits: Mapping[str, Mapping[Path, Pixels]]) -> Self:
        first: dict[int, Path] = {}
        for masks in splits.values():
            for path, pixels in masks.items():
                first |= dict.fromkeys(pixels.keys() - first.keys() - {IGNORE}, path)
        ignored = settings.ignore_index
        if ignored is None and _is_255_unlabelled(settings, splits["train"], first):
            ignored = 255
        values = sorted(first.keys() - {ignored})
        names = [_name(value) for value in values]
        if settings.classes:
            names = list(settings.classes)
            if values and len(values) != len(names):  # else they are named in rising order
                if values[-1] >= len(names):
                    raise InputError(
                        f"{first[values[-1]]}: has the value {_name(values[-1])}, but data.classes "
                        f"names only 0 to {len(names) - 1}; is it data.ignore_index?"
                    )
                values = list(range(len(names)))
        elif not 2 <= len(values) <= _MOST_CLASSES:
            raise InputError(
                f"{settings.path}: the masks hold {len(values)} different values, and each would "
                "be a class; if that is meant, name them in data.classes"
            )
        trained = {value for pixels in splits["train"].values() for value in pixels}
        for value in sorted(first.keys() - trained - {ignored}):
            raise InputError(
                f"{first[value]}: has the value {_name(value)}, as no training mask has"
            )
        return cls(tuple(values), names, ignored)

    def indices(self, masks: Tensor) -> Tensor:
        """Class indices for mask values. Any other value is to be ignored."""
        values = constant(self.values, masks.device, torch.int32)
        indices = torch.searchsorted(values, masks).clamp_(max=len(values) - 1)
        return indices.masked_fill_(values[indices] != masks, IGNORE)

    def count(self, masks: Mapping[Path, Pixels]) -> dict[str, int]:
        total = sum(map(Counter, masks.values()), Counter[int]())
        return {name: total[value] for name, value in zip(self.names, self.values, strict=True)}


def _is_255_unlabelled(
    settings: ImageMasks, masks: Mapping[Path, Pixels], found: Collection[int]
) -> bool:
    """255 marks borders and gaps beside class numbers, but is a class beside other shades."""
    values = sorted(found)
    if 255 not in values or len(values) <= 2 or values[-1] >= COLOURS:
        return False
    if settings.classes:
        return len(settings.classes) != len(values) and len(settings.classes) <= 255
    if np.diff(values).min() >= _SHADE:
        return False
    total = sum(map(Counter, masks.values()), Counter[int]())
    share = total[255] / total.total()
    if values[-1] == 255 and values[-2] < 2 * len(values) and share <= _MOST_UNLABELLED:
        return True
    raise InputError(
        f"{settings.path}: {share:.0%} of the masks' pixels have the value 255, which may be a "
        f"class or mean unlabelled. Set data.ignore_index: 255, or give data.classes a name for "
        f"each of the values {listed(values, 12)}"
    )


def _name(value: int) -> str:
    return f"#{value - COLOURS:06x}" if value >= COLOURS else str(value)
