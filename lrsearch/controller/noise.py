"""How much of a difference in validation loss is chance.

Every figure here is a difference of losses, so adding a constant to the loss changes none of them,
and multiplying the loss scales them all alike.
"""

import math
import statistics
from collections.abc import Sequence

_FEWEST_BATCHES = 3


def standard_error(values: Sequence[float]) -> float | None:
    """That of their mean. None if there are too few values to tell."""
    if len(values) < _FEWEST_BATCHES or not all(map(math.isfinite, values)):
        return None
    return statistics.stdev(values) / math.sqrt(len(values))


def paired_gap(one: Sequence[float], other: Sequence[float]) -> tuple[float | None, float | None]:
    """How much higher `other` is than `one`, batch for batch, and the gap's standard error."""
    gaps = [b - a for a, b in zip(one, other, strict=False)]
    error = standard_error(gaps)
    return (None, None) if error is None else (statistics.fmean(gaps), error)


def paired_noise(one: Sequence[float], other: Sequence[float]) -> float:
    return paired_gap(one, other)[1] or 0.0
