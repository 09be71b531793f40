"""The steps at which a round's branches are validated, and on which weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lrsearch.core.records import Kind, TrainRequest

_WINDOWS_PER_RUN = 16
"""Mean weights that may be the result are over this part of the run, which removes most noise."""


@dataclass(frozen=True)
class EvalPoint:
    """A request that lacks only its branches. `rung` counts from 1; None prunes nothing."""

    request: TrainRequest
    rung: int | None = None


@dataclass(frozen=True)
class EvalSchedule:
    """Lays out rounds. `kinds` are always validated; `score` is what branches are compared on."""

    steps_per_epoch: int
    total: int
    kinds: tuple[Kind, ...]
    score: Kind
    validate_every: int

    def points(
        self, start: int, end: int, rungs: Sequence[int] = (), compares: bool = False
    ) -> list[EvalPoint]:
        """The end of each epoch, each rung and the end of the round."""
        per_epoch = self.steps_per_epoch
        closing = {*range((start // per_epoch + 1) * per_epoch, end, per_epoch), end}
        validated = {s for s in closing if s % (per_epoch * self.validate_every) == 0} | {end}
        windows = (
            self._windows(start, [*rungs, end], validated, compares) if self.score == "mean" else {}
        )
        points = []
        for step in sorted({*closing, *rungs}):
            window = next((w for w in windows.values() if w[0] < step <= w[1]), None)
            kinds: tuple[Kind, ...] = (self.score,) if step in rungs else ()
            if step in validated:
                kinds = (*self.kinds, "mean") if step in windows else self.kinds
            partial = step in rungs and step not in validated
            request = TrainRequest((), step, kinds, partial, step in closing, window)
            points.append(EvalPoint(request, rungs.index(step) + 1 if step in rungs else None))
        return points

    def probe_points(self, length: int) -> list[EvalPoint]:
        """Probes are validated at their end."""
        *earlier, last = replace(self, validate_every=length + 1).points(0, length, compares=True)
        return [*earlier, EvalPoint(replace(last.request, kinds=(self.score,)))]

    def _windows(
        self, start: int, needed: Sequence[int], validated: set[int], compares: bool
    ) -> dict[int, tuple[int, int]]:
        """Mean weights wherever they are `needed`, and wherever else a whole window fits.

        Branches are compared on the mean of the last half of their steps. That stands in for the
        decay that is still to come, and so does not flatter a low rate.
        """
        usual = max(1, self.total // _WINDOWS_PER_RUN)
        windows, free = {}, start
        for step in sorted({*needed, *validated}):
            following = min(later for later in needed if later >= step)
            length = (
                max(1, (following - start) // 2) if compares and following < self.total else usual
            )
            if step == following:
                windows[step], free = (max(free, step - length), step), step
            elif free + usual <= step <= following - length:
                windows[step], free = (step - usual, step), step
        return windows


def rung_steps(start: int, end: int, shares: Sequence[float]) -> list[int]:
    steps = {start + round((end - start) * share) for share in shares}
    return sorted(step for step in steps if start < step < end)
