"""What a search may still spend, and what a fork would cost at most."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass

from lrsearch.controller.eval_schedule import rung_steps
from lrsearch.controller.history import SearchHistory
from lrsearch.core.envelope import Ramp

_RUNS_UNTIL_TIMED = 2.0


@dataclass(frozen=True)
class Budget:
    """A ceiling in full `runs` of `total` steps, or in `seconds`, or none.

    Under a ceiling each of the `rungs` lets at most half of the branches through, whatever the
    pruner says, so that a round's cost is known before it starts.
    """

    total: int
    runs: float | None
    seconds: float | None
    rungs: Sequence[float]
    beam: int

    @property
    def is_limited(self) -> bool:
        return bool(self.runs or self.seconds)

    def end(self, history: SearchHistory) -> int:
        """The step at which the run ends."""
        return self.total

    def ramp(self, history: SearchHistory, length: int) -> Ramp | None:
        """What shapes the next round's rate in place of the run's envelope, if anything does."""
        return None

    def spare_for_repeats(self, history: SearchHistory) -> float:
        """The steps that a round may lose by going back. A duration is only best effort."""
        return math.inf if self.seconds else self.spare(history)

    def spare(self, history: SearchHistory) -> float:
        """The steps left for searching, once one branch has been taken to the end."""
        if self.seconds and history.spent and history.seconds:
            allowed = self.seconds / history.seconds * history.spent
        elif self.is_limited:
            allowed = math.floor((self.runs or _RUNS_UNTIL_TIMED) * self.total)
        else:
            return math.inf
        return max(0, allowed - history.spent - (self.total - history.step))

    def keeps(self, branches: int) -> list[int]:
        """How many branches may pass each rung."""
        passing = []
        for _ in self.rungs:
            branches = max(min(branches, self.beam), math.ceil(branches / 2))
            passing.append(branches)
        return passing

    def extra(self, branches: int, length: int) -> int:
        """The most steps that a round takes beyond its winner's."""
        marks = [0, *rung_steps(0, length, self.rungs), length]
        alive = [branches, *self.keeps(branches)]
        return sum((alive[i] - 1) * (marks[i + 1] - marks[i]) for i in range(len(marks) - 1))

    def longest(self, branches: int, length: int, allowance: float) -> int:
        """The longest round of up to `length` steps whose extra steps fit the allowance."""
        lengths = range(1, length + 1)
        return bisect.bisect_right(lengths, allowance, key=lambda n: self.extra(branches, n))
