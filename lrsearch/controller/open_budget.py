"""A budget in place of `epochs`: the run is as long as what the search leaves of it.

The run's end is worked out anew before each round, from the records, so the warm-up and the decay
are ramps on each branch and not an envelope over the run.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from lrsearch.config.study import Study
from lrsearch.controller.budget import Budget
from lrsearch.controller.history import SearchHistory
from lrsearch.core.envelope import Clock, Ramp
from lrsearch.core.records import Extension, Round, Timing, Values

_SEARCH_SHARE = 0.37
_SEARCHING_UNTIL = 0.25
"""What the search has not spent when the lineage has taken this share goes to the lineage."""
_REPEAT_SHARE = 0.15
_WARM_UP, _DECAY, _SHORTEST_DECAY = 0.1, 0.5, 0.1


@dataclass(frozen=True, kw_only=True)
class OpenBudget(Budget):
    """`steps` in all, or `seconds` at first thought to pay for so many. `total` caps the run.

    `step_cost` compares the steps of variants, if those can differ much in the time they take.
    """

    steps: int
    search_share: float = _SEARCH_SHARE
    step_cost: Callable[[Values], float] | None = None

    def among_variants(self, count: int, step_cost: Callable[[Values], float]) -> "OpenBudget":
        """Variants cannot share their steps, so the search gets more."""
        return replace(self, search_share=0.5 if count == 2 else 0.6, step_cost=step_cost)

    @property
    def is_limited(self) -> bool:
        return True

    def end(self, history: SearchHistory) -> int:
        left = self._steps_left(history) - self._still_to_search(history)
        if self.seconds and history.trained:  # even when time has run out, the rate must decay
            left = max(left, math.ceil(history.step * _SHORTEST_DECAY * self._level(history)))
        return min(self.total, max(1, history.step + math.floor(left)))

    def spare(self, history: SearchHistory) -> float:
        return self._still_to_search(history)

    def spare_for_repeats(self, history: SearchHistory) -> float:
        """A repeat makes the run shorter. Half of what is left stays for the decay."""
        whole = history.spent + (left := self._steps_left(history))
        return min(left / 2, self._still_to_search(history) + _REPEAT_SHARE * whole)

    def ramp(self, history: SearchHistory, length: int) -> Ramp:
        start, end = history.step, self.end(history)
        if not start:
            warm_up = max(1, min(length, round(end * _WARM_UP)))
            return Ramp(0, warm_up - 1, 1 / warm_up, 1.0)
        if (level := self._level(history)) < 1:
            return Ramp(start, end, level, 0.0)
        return Ramp(max(start, round(end * (1 - _DECAY))), end, 1.0, 0.0)

    def _level(self, history: SearchHistory) -> float:
        """The factor on the rate where the lineage now stands."""
        ramp = history.survivors[0].ramp
        return ramp.at(history.step) if ramp else 1.0

    def _steps_left(self, history: SearchHistory) -> float:
        if not self.seconds:
            return max(0, self.steps - history.spent)
        pace = self.seconds / self.steps
        for last in history.rounds[-1:]:
            # Probes validate after a few steps, so they seem slower than training will be.
            measured = last.seconds / max(1, last.steps) * self._slowdown(last)
            pace = measured if history.trained else min(max(pace, measured), 3 * pace)
        return max(0, self.seconds - history.seconds) / max(pace, 1e-9)

    def _slowdown(self, last: Round) -> float:
        """How much longer the next steps will take than the last round's did, on average."""
        if not (self.step_cost and last.compares_variants):
            return 1.0
        costs = {o.branch.id: self.step_cost(o.branch.values) for o in last.outcomes}
        before = statistics.fmean(costs.values(), [o.steps for o in last.outcomes])
        return statistics.fmean(costs[id] for id in last.survivors) / before

    def _still_to_search(self, history: SearchHistory) -> float:
        whole = history.spent + (left := self._steps_left(history))
        if history.step >= _SEARCHING_UNTIL * whole:
            return 0
        unspent = self.search_share * whole - (history.spent - history.step)
        return max(0, min(left * max(0.5, self.search_share), unspent))


def budget_for(
    study: Study,
    clock: Clock,
    timing: Timing | None,
    rungs: Sequence[float],
    beam: int,
    extension: Extension | None = None,
) -> Budget:
    settings = study.search
    runs, seconds, epochs = settings.budget_runs, settings.budget_seconds, settings.budget_epochs
    if runs and extension:  # a "run" is then the steps that it adds
        runs = 1 + (runs - 1) * (1 - extension.step / clock.total)
    if study.epochs:
        return Budget(clock.total, runs, seconds, rungs, beam)
    if timing and seconds:
        seconds = max(seconds - timing.setup_seconds, seconds / 2)
        steps = seconds / max(timing.step_seconds.values())
    else:
        steps = (epochs or 0) * clock.steps_per_epoch
    return OpenBudget(clock.total, None, seconds, rungs, beam, steps=max(1, math.floor(steps)))
