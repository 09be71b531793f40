"""How much of a difference in validation loss is chance.

Every figure here is a difference of losses, so adding a constant to the loss changes none of them,
and multiplying the loss scales them all alike.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from lrsearch.core.records import EvalResult, Kind, Round

FEWEST_BATCHES = 3
_MOST_POOLS = 16


def standard_error(values: Sequence[float]) -> float | None:
    """That of their mean. None if there are too few values to tell."""
    if len(values) < FEWEST_BATCHES or not all(map(math.isfinite, values)):
        return None
    return statistics.stdev(values) / math.sqrt(len(values))


def paired_gap(one: Sequence[float], other: Sequence[float]) -> tuple[float | None, float | None]:
    """How much higher `other` is than `one`, batch for batch, and the gap's standard error."""
    gaps = [b - a for a, b in zip(one, other, strict=False)]
    error = standard_error(gaps)
    return (None, None) if error is None else (statistics.fmean(gaps), error)


def paired_noise(one: Sequence[float], other: Sequence[float]) -> float:
    return paired_gap(one, other)[1] or 0.0


def with_pooled_losses(round: Round, results: Sequence[EvalResult], kind: Kind) -> Round:
    """A fork's record, with enough of its losses by batch to tell the noise of any gap later.

    They are kept at the steps where some branch ended, as the means of a few pools of batches.
    """
    if round.phase == "probe" or len(round.outcomes) == 1:
        return round
    ends = {round.start + outcome.steps for outcome in round.outcomes} - {round.start}

    def kept(reading: EvalResult, result: EvalResult) -> EvalResult:
        losses = result.batch_losses.get(kind, ())
        if result.step not in ends or not losses or not all(map(math.isfinite, losses)):
            return reading
        count = min(len(losses), _MOST_POOLS)
        pools = (statistics.fmean(losses[first::count]) for first in range(count))
        return replace(reading, batch_losses={kind: tuple(float(f"{p:.7g}") for p in pools)})

    return replace(round, readings=tuple(map(kept, round.readings, results)))
