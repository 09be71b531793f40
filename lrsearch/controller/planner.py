"""How wide and how long a round can be within the budget."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lrsearch.controller.budget import Budget
from lrsearch.controller.history import SearchHistory
from lrsearch.controller.space import Candidate
from lrsearch.core.envelope import Clock

NARROWEST = 3
_WIDER = range(5, 18, 2)

Propose = Callable[[int], Sequence[Candidate]]
"""Gives a round's candidates, about so many for each parent."""


class Lineup(NamedTuple):
    """A round's candidates (with none, the winner goes on alone) and its length in steps."""

    candidates: Sequence[Candidate]
    length: int


@dataclass(frozen=True)
class RoundPlanner:
    """Shares out the budget between the `forks` that a strategy still means to make."""

    clock: Clock
    budget: Budget
    horizon: float | None
    validate_every: int

    def steps_left(self, history: SearchHistory) -> int:
        return self.clock.total - history.step

    def length(self, history: SearchHistory, usual: int) -> int:
        """The study's horizon, or else the `usual` length; never more than is left of the run."""
        wanted = max(1, round(self.horizon * self.clock.steps_per_epoch)) if self.horizon else usual
        return min(wanted, self.steps_left(history))

    def at_fixed_length(
        self, history: SearchHistory, propose: Propose, length: int, forks: int
    ) -> Lineup:
        """If the budget cannot pay for every fork, spread those that it can over the run."""
        if forks < 1:
            return Lineup((), length)
        spare = self.budget.spare(history)
        candidates = self._widest(propose, length, spare / forks)
        cost = self.budget.extra(len(candidates), length)
        if cost <= spare / forks:
            return Lineup(candidates, length)
        is_due = not history.forks or (history.since_fork + 1) * (spare // cost) >= forks
        return Lineup(candidates if is_due and cost <= spare else (), length)

    def at_affordable_length(
        self, history: SearchHistory, propose: Propose, length: int, forks: int
    ) -> Lineup:
        """If the budget cannot pay for every fork, shorten this one.

        If that would leave less than a quarter of its usual length, do fewer forks instead.
        """
        alone = Lineup((), self.steps_left(history))
        if forks < 1:
            return alone
        spare = self.budget.spare(history)
        candidates = self._widest(propose, length, spare / forks)
        if self.budget.extra(len(candidates), length) <= spare / forks:
            return Lineup(candidates, self._aligned(history.step, length))
        for share in range(forks, 0, -1):
            affordable = self.budget.longest(len(candidates), length, spare / share)
            if affordable * 4 >= length:
                break
        return Lineup(candidates, self._aligned(history.step, affordable)) if affordable else alone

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
