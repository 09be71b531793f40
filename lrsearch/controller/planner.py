"""Where the search stands before a round, and the stages that its budget pays for there."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lrsearch.config.study import Study
from lrsearch.controller.eval_schedule import rung_steps
from lrsearch.controller.history import SearchHistory
from lrsearch.controller.judging import Board
from lrsearch.controller.space import Candidate, Parent, Space
from lrsearch.controller.stage import Stage, steps_of
from lrsearch.core.envelope import Clock
from lrsearch.core.records import Values

_WIDTHS = range(3, 18, 2)
"""The numbers of rates that a fork may have. More would differ by less than the noise."""
_SHORTEST_CONTEST = 0.25
"""A fork is decided no earlier than this share of its round. Beyond that, there are fewer forks."""


@dataclass(frozen=True, kw_only=True)
class Planner:
    """What a strategy plans the next stage from, in a run that ends at step `total`.

    Attributes:
        spare: The steps that are left for searching.
        rungs: The shares of a round at which the pruner is asked; none if there is no pruner.
        propose: The study's candidates for the parents, about so many for each.
        draw: So many of the sampler's candidates around a parent, in the light of a board.
        momentum: The heavy-ball momentum of the optimizer of a branch with these values.
        step_cost: What its step takes from the budget, in any unit.
        forks_in_mid_run: Whether a branch may have more than one child.
    """

    study: Study
    clock: Clock
    space: Space
    history: SearchHistory
    parents: Sequence[Parent]
    total: int
    spare: float
    beam: int
    rungs: Sequence[float]
    propose: Callable[[int], Sequence[Candidate]]
    draw: Callable[[Parent, int, Board], Sequence[Candidate]]
    momentum: Callable[[Values], float]
    step_cost: Callable[[Values], float]
    forks_in_mid_run: bool

    @property
    def steps_left(self) -> int:
        return self.total - self.history.step

    @property
    def has_variants(self) -> bool:
        """Whether the parents are of several variants of the task, beside their optimizers."""
        variants = {repr(self.space.variant_of(parent.values)) for parent in self.parents}
        return self.space.has_variants and len(variants) > 1

    def length(self, usual: int) -> int:
        """The study's horizon, or else the `usual` length; never more than is left of the run."""
        horizon = self.study.search.horizon
        wanted = max(1, round(horizon * self.clock.steps_per_epoch)) if horizon else usual
        return min(wanted, self.steps_left)

    def aligned(self, length: int) -> int:
        """End with an epoch where that costs little, which saves a validation."""
        over = (self.history.step + length) % self.clock.steps_per_epoch
        return length - over if over * 8 <= length < self.steps_left else length

    def rungs_in(self, length: int) -> list[int]:
        return rung_steps(0, length, self.rungs)

    def extra(self, branches: int, length: int, prunes: bool = True) -> int:
        """The steps that so many branches take beyond those of one. In turn, none may be pruned."""
        rungs = self.rungs_in(length) if prunes and not self.study.search.skip_after else []
        return steps_of(branches, length, rungs, self.beam) - length

    def longest(self, length: int, fits: Callable[[int], bool]) -> int:
        """The most steps, up to `length`, that fit."""
        return bisect.bisect_left(range(1, length + 1), True, key=lambda steps: not fits(steps))

    def alone(self, length: int) -> Stage:
        candidate = self.space.child(self.parents[0], {})
        return Stage(length=length, candidates=[candidate], reason="went on without a fork")

    def fork(self, length: int, forks: int) -> Stage:
        """The next of so many `forks`, which share what is left of the budget.

        If its share cannot pay for the whole round, the fork is decided earlier, at a last rung. If
        that is not enough either, the forks that can be paid for are spread over the run.
        """
        allowance, history = self.spare / forks, self.history
        candidates = self.widest(length, allowance)
        count = len(candidates)

        def cost(contest: int) -> int:
            return self.extra(count, contest) + (min(count, self.beam) - 1) * (length - contest)

        contest = length
        if self.rungs and not (self.study.search.selector or self.study.search.skip_after):
            contest = self.longest(length, lambda steps: cost(steps) <= allowance)
            contest = max(contest, round(_SHORTEST_CONTEST * length), 1)
        if (needed := cost(contest)) > allowance:
            is_due = not history.forks or (history.since_fork + 1) * (self.spare // needed) >= forks
            if not is_due or needed > self.spare:
                return self.alone(length)
        rungs = self.rungs_in(contest) + ([contest] if contest < length else [])
        allowance = max(allowance, needed)
        return Stage(
            length=length, candidates=candidates, allowance=allowance, rungs=rungs, beam=self.beam
        )

    def widest(self, length: int, allowance: float) -> Sequence[Candidate]:
        """Under a budget, as many candidates as it pays for."""
        candidates = self.propose(_WIDTHS[0])
        for width in _WIDTHS[1:] if self.study.search.budget else ():
            wider = self.propose(width)
            if len(wider) <= len(candidates) or self.extra(len(wider), length) > allowance:
                break
            candidates = wider
        return candidates
