"""How wide and how long a round can be within the budget."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lrsearch.config.study import Study
from lrsearch.controller.budget import Budget
from lrsearch.controller.history import SearchHistory
from lrsearch.controller.round_state import Script
from lrsearch.controller.space import Candidate, Parent, Space
from lrsearch.core.envelope import Clock
from lrsearch.core.records import Values

NARROWEST = 3
_WIDER = range(5, 18, 2)

Propose = Callable[[int], Sequence[Candidate]]
"""Gives a round's candidates, about so many for each parent."""


@dataclass(frozen=True)
class ForkPoint:
    """Where the next round starts, and what is known there.

    `momentum` gives an optimizer's heavy-ball momentum, and `step_cost` what its step takes from
    the budget, for a branch's values. `pace` gives the batches that it trains in a step of the run.
    """

    history: SearchHistory
    parents: Sequence[Parent]
    space: Space
    propose: Propose
    momentum: Callable[[Values], float]
    step_cost: Callable[[Values], float]
    pace: Callable[[Values], float]
    probes_overshoot: bool

    @property
    def has_rival_variants(self) -> bool:
        first, *others = (self.space.variant_of(parent.values) for parent in self.parents)
        return any(variant != first for variant in others)


class Lineup(NamedTuple):
    """A round's candidates and its length in steps.

    With a `script`, that runs the round. With neither, the winner goes on alone.
    """

    candidates: Sequence[Candidate]
    length: int
    script: Script | None = None
    validates_halfway: bool = False
    compares_variants: bool = False


class RoundPlanner:
    """Sizes the round that follows `history`, in a run that ends at step `total`."""

    def __init__(self, study: Study, clock: Clock, budget: Budget, history: SearchHistory) -> None:
        self.budget, self._history, self._horizon = budget, history, study.search.horizon
        self.steps_per_epoch, self.validate_every = clock.steps_per_epoch, study.validate_every
        self.total, self.is_open_ended = budget.end(history), study.epochs is None
        self.steps_left = self.total - history.step
        self.warm_up = round(clock.envelope.warmup * self.total)
        self.spare, self.spare_for_repeats = (
            budget.spare(history),
            budget.spare_for_repeats(history),
        )

    def length(self, usual: int) -> int:
        """The study's horizon, or else the `usual` length; never more than is left of the run."""
        wanted = max(1, round(self._horizon * self.steps_per_epoch)) if self._horizon else usual
        return min(wanted, self.steps_left)

    def even_length(self, usual: int) -> int:
        """About the `usual` length, so that equal rounds fill what is left of the run."""
        rounds = round(self.steps_left / usual)
        return self.aligned(self.steps_left // rounds) if rounds > 1 else self.steps_left

    def aligned(self, length: int) -> int:
        """End with an epoch where that costs little, which saves a validation."""
        over = (self._history.step + length) % self.steps_per_epoch
        return length - over if over * 8 <= length else length

    def at_fixed_length(self, propose: Propose, length: int, forks: int) -> Lineup:
        """If the budget cannot pay for every fork, spread those that it can over the run."""
        if forks < 1:
            return Lineup((), length)
        spare, history = self.spare, self._history
        candidates = self._widest(propose, length, spare / forks)
        cost = self.budget.extra(len(candidates), length)
        if cost <= spare / forks:
            return Lineup(candidates, length)
        is_due = not history.forks or (history.since_fork + 1) * (spare // cost) >= forks
        return Lineup(candidates if is_due and cost <= spare else (), length)

    def at_affordable_length(self, propose: Propose, length: int, forks: int) -> Lineup:
        """If the budget cannot pay for every fork, shorten this one.

        If that would leave less than a quarter of its usual length, do fewer forks instead.
        """
        alone = Lineup((), self.steps_left)
        if forks < 1:
            return alone
        spare = self.spare
        candidates = self._widest(propose, length, spare / forks)
        if self.budget.extra(len(candidates), length) <= spare / forks:
            return Lineup(candidates, self.aligned(length))
        for share in range(forks, 0, -1):
            affordable = self.budget.longest(len(candidates), length, spare / share)
            if affordable * 4 >= length:
                break
        return Lineup(candidates, self.aligned(affordable)) if affordable else alone

    def _widest(self, propose: Propose, length: int, allowance: float) -> Sequence[Candidate]:
        candidates = propose(NARROWEST)
        for width in _WIDER if self.budget.is_limited else ():
            wider = propose(width)
            if len(wider) <= len(candidates) or self.budget.extra(len(wider), length) > allowance:
                break
            candidates = wider
        return candidates
