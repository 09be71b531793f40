"""How wide and how long the next round is: where a budget is planned for."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lrsearch.config.search import SearchSettings
from lrsearch.controller.budget import Budget
from lrsearch.controller.history import SearchHistory
from lrsearch.controller.space import Candidate
from lrsearch.core.envelope import Clock
from lrsearch.core.records import root_arguments

_ROUNDS = {"lookahead": 4, "pbt": 8}
"""Without a horizon, a round is at most this part of the run."""
_SHORTEST = 4
"""Rather than shrink to less than this part of its usual length, a fork takes others' share."""
NARROWEST = 3
_WIDER = range(5, 18, 2)

Propose = Callable[[int], Sequence[Candidate]]


@dataclass(frozen=True)
class Pacing:
    settings: SearchSettings
    clock: Clock
    budget: Budget
    validate_every: int

    @property
    def horizon(self) -> int:
        """A round's usual length in steps."""
        if self.settings.horizon:
            return max(1, round(self.settings.horizon * self.clock.steps_per_epoch))
        if rounds := _ROUNDS.get(self.settings.strategy):
            return math.ceil(self.clock.total / rounds)
        return self.validate_every * self.clock.steps_per_epoch

    def next_round(
        self, history: SearchHistory, propose: Propose
    ) -> tuple[Sequence[Candidate], int]:
        """The candidates (none: the winner goes on alone) and the round's length in steps."""
        left = self.clock.total - history.step
        length = min(self.horizon, left)
        is_elastic = self.settings.strategy == "lookahead" and not self.settings.horizon
        if is_elastic and (warm_up := self._lone_warm_up(history, propose)):
            return (), min(warm_up, length)
        forks = _ROUNDS["lookahead"] - history.forks if is_elastic else math.ceil(left / length)
        if self.settings.strategy == "lookahead" and (history.step or forks > 1):
            forks -= 1  # by the last round the envelope has left little to steer
        alone = (), left if is_elastic else length
        if forks < 1:
            return alone
        spare = self.budget.spare(history)
        candidates = self._widest(propose, length, spare / forks)
        cost = self.budget.extra(len(candidates), length)
        if cost <= spare / forks:
            return candidates, self._aligned(history.step, length) if is_elastic else length
        if is_elastic:
            for share in range(forks, 0, -1):
                shorter = self.budget.longest(len(candidates), length, spare / share)
                if shorter * _SHORTEST >= length:
                    break
            return (candidates, self._aligned(history.step, shorter)) if shorter else alone
        # The horizon is set, so the forks that can be paid for are spread over the run.
        is_due = not history.forks or (history.since_fork + 1) * (spare // cost) >= forks
        return (candidates, length) if is_due and cost <= spare else alone

    def _lone_warm_up(self, history: SearchHistory, propose: Propose) -> int:
        """The steps to take at the probes' rate before the first fork.

        During a warm-up the highest rate leads even if it will prove too high, so a fork there
        only misleads. Planned rates and variants of the task cannot wait, though.
        """
        if history.trained or not history.rounds or self.settings.planned_lrs:
            return 0
        if any(root_arguments(candidate.values) for candidate in propose(NARROWEST)):
            return 0
        return round(self.clock.envelope.warmup * self.clock.total)

    def _widest(self, propose: Propose, length: int, allowance: float) -> Sequence[Candidate]:
        candidates = propose(NARROWEST)
        for width in _WIDER if self.budget.is_limited else ():
            wider = propose(width)
            if len(wider) <= len(candidates) or self.budget.extra(len(wider), length) > allowance:
                break
            candidates = wider
        return candidates

    def _aligned(self, start: int, length: int) -> int:
        """End with an epoch where that costs little, which saves a validation."""
        over = (start + length) % self.clock.steps_per_epoch
        return length - over if over * 8 <= length else length
