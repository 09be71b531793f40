"""What a search may still spend, and where its run ends."""

import math
import statistics
from dataclasses import dataclass

from lrsearch.config.study import Study
from lrsearch.controller.history import SearchHistory
from lrsearch.core.envelope import Ramp
from lrsearch.core.records import Round, RunInfo, Timing, Values

_SEARCH_SHARE, _SHARE_FOR_VARIANTS = 0.37, 0.6
"""Without `epochs`, each step of searching shortens the run. A search takes at most this share.
Variants cannot share their steps, so a search among them gets more."""
COOL_DOWN = 0.1
"""A run that has to end early decays over this share of its steps so far."""


@dataclass(frozen=True)
class Budget:
    """A ceiling in full `runs` of `total` steps, or in `seconds`, or none."""

    total: int
    runs: float | None
    seconds: float | None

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
        elif self.runs or self.seconds:  # until a round is timed, a duration counts as two runs
            allowed = math.floor((self.runs or 2) * self.total)
        else:
            return math.inf
        return max(0, allowed - history.spent - (self.total - history.step))


@dataclass(frozen=True, kw_only=True)
class OpenBudget(Budget):
    """A budget in place of `epochs`: the run is as long as what the search leaves of it.

    It has `steps` in all, or `seconds` that were at first thought to pay for so many. The run's end
    is worked out anew before each round, so the warm-up and the decay are ramps on each branch.
    """

    steps: int
    info: RunInfo
    search_share: float

    def end(self, history: SearchHistory) -> int:
        left = self._steps_left(history) - self._still_to_search(history)
        if self.seconds and history.trained:  # even when time has run out, the rate must decay
            left = max(left, math.ceil(history.step * COOL_DOWN * self._level(history)))
        return min(self.total, max(1, history.step + math.floor(left)))

    def spare(self, history: SearchHistory) -> float:
        return self._still_to_search(history)

    def spare_for_repeats(self, history: SearchHistory) -> float:
        """A repeat makes the run shorter. Half of what is left stays for the decay."""
        return self._steps_left(history) / 2

    def ramp(self, history: SearchHistory, length: int) -> Ramp:
        start, end = history.step, self.end(history)
        if not start:
            # In a warm-up the highest rate leads, so most of the race must come after it.
            warm_up = max(1, min(length // 3, round(end * self.info.clock.envelope.warmup)))
            return Ramp(0, warm_up - 1, 1 / warm_up, 1.0)
        if (level := self._level(history)) < 1:
            return Ramp(start, end, level, 0.0)
        return Ramp(max(start, round(end * (1 - self.info.clock.envelope.decay))), end, 1.0, 0.0)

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
        if last.phase == "probe":
            return 1.0
        costs = {o.branch.id: step_cost(self.info, o.branch.values) for o in last.outcomes}
        before = statistics.fmean(costs.values(), [o.steps for o in last.outcomes])
        return statistics.fmean(costs[id] for id in last.survivors) / before

    def _still_to_search(self, history: SearchHistory) -> float:
        whole = history.spent + (left := self._steps_left(history))
        if history.step >= whole / 4:  # what the search has not spent by now goes to the lineage
            return 0
        unspent = self.search_share * whole - (history.spent - history.step)
        return max(0, min(left * max(0.5, self.search_share), unspent))


def step_cost(info: RunInfo, values: Values) -> float:
    """The time that a step with these values takes, if the run's length is a duration. Else 1."""
    key = Timing.key(info.variant_of(values))
    return info.timing.step_seconds.get(key, 1.0) if info.timing else 1.0


def budget_for(study: Study, info: RunInfo, has_variants: bool) -> Budget:
    settings, clock, timing, extension = study.search, info.clock, info.timing, info.extension
    runs, seconds, epochs = settings.budget_runs, settings.budget_seconds, settings.budget_epochs
    if runs and extension:  # a "run" is then the steps that it adds
        runs = 1 + (runs - 1) * (1 - extension.step / clock.total)
    if study.epochs:
        return Budget(clock.total, runs, seconds)
    if timing and seconds:
        seconds = max(seconds - timing.setup_seconds, seconds / 2)
        steps = seconds / max(timing.step_seconds.values())
    else:
        steps = (epochs or 0) * clock.steps_per_epoch
    share = _SHARE_FOR_VARIANTS if has_variants else _SEARCH_SHARE
    steps = max(1, math.floor(steps))
    return OpenBudget(clock.total, None, seconds, steps=steps, info=info, search_share=share)
