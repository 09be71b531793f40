"""Comparing two trials, without taking random noise or rounding for a difference."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

Outcome = Mapping[str, Tensor | None]
"""What a trial computed, by a name that fits into a message."""

_REPEATS = 8
_ABOVE_NOISE = 100
"""A difference counts if it shows in every repeat, and is this many times that between repeats."""


def lasting_difference(
    trial: Callable[[], tuple[Outcome, Outcome]], tolerance: float
) -> tuple[str, Outcome] | None:
    """Where a trial's two outcomes differ, and the second of them; None if it may be noise."""
    first, noise = None, 0.0
    for _ in range(_REPEATS):
        pair = trial()
        size, name = gap(*pair)
        if first:
            noise = max(noise, gap(first[0], pair[0])[0], gap(first[1], pair[1])[0])
        if size <= max(tolerance, _ABOVE_NOISE * noise):
            return None
        first = first or pair
    return name, pair[1]


def gap(one: Outcome, other: Outcome) -> tuple[float, str]:
    """The largest difference, relative to the largest value that differs, and its name."""
    gaps, scale = {"": 0.0}, 0.0
    for name in {**other, **one}:
        a, b = one.get(name), other.get(name)
        if a is None or b is None or a.shape != b.shape:
            gaps[name] = 0.0 if a is b else math.inf
            continue
        a, b = a.to_dense(), b.to_dense()
        if not torch.equal(a, b):
            a, b = (t if t.is_complex() else t.double() for t in (a, b))
            is_alike = torch.equal(a.isnan(), b.isnan())
            gaps[name] = float((a - b).nan_to_num().abs().max()) if is_alike else math.inf
            scale = max(scale, float(a.nan_to_num(0, 0, 0).abs().max()))
    name = max(gaps, key=gaps.__getitem__)
    return gaps[name] / (scale or 1), name
