"""A stage: which candidates a round tries, and what it makes of their scores."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from lrsearch.controller.judging import Board, Standing, paired_noise
from lrsearch.controller.space import Candidate
from lrsearch.core.records import Phase, Values

_TIES = 4
"""With much less the rate of a long run drifts down, and with much more it never falls."""


@dataclass(frozen=True)
class Verdict:
    """The `survivors` go on, the winner first, each with its `next_values` if it has any.

    `is_open` says that the rate is still to be settled.
    """

    reason: str
    survivors: Sequence[Standing]
    next_values: Sequence[Values] = ()
    is_open: bool = False


@dataclass(frozen=True, kw_only=True)
class Stage:
    """Trains `candidates` for `length` steps, and lets the best `beam` go on.

    A stage keeps no state: what it proposes and decides follows from the board.

    Attributes:
        allowance: The steps that it may take beyond those of one branch.
        rungs: After so many of its steps, branches are compared.
        prunes: Whether the pruner is asked there, or the scores only show a trend.
        select: Picks the winner among the finishers, in place of their order.
        reason: Why the stage runs, if it has nothing to choose from.
    """

    length: int
    candidates: Sequence[Candidate] = ()
    allowance: float = math.inf
    rungs: Sequence[int] = ()
    prunes: bool = True
    beam: int = 1
    tie: float = 0.0
    select: Callable[[Sequence[Standing]], Standing] | None = None
    reason: str | None = None

    phase: ClassVar[Phase] = "train"

    @property
    def compares(self) -> bool:
        """Whether it may have more than one branch."""
        return len(self.candidates) > 1

    @property
    def measures_trends(self) -> bool:
        """Whether scores at a rung are set against those at the end, and so need the same data."""
        return False

    @property
    def keeps_only_the_best(self) -> bool:
        """Whether a branch that `beam` others have beaten can never survive."""
        return not (self.select or self.tie)

    def steps_left(self, board: Board) -> float:
        return self.allowance + self.length - board.spent

    def propose(self, board: Board) -> Sequence[Candidate]:
        """The next wave of candidates, which train side by side. Nothing ends the stage."""
        return () if board.outcomes else self.candidates

    def protects(self, board: Board, standing: Standing, leader: Standing) -> bool:
        """Whether a branch passes a rung whatever the pruner says, if the allowance pays for it."""
        return False

    def order(self, board: Board, standings: Sequence[Standing]) -> list[Standing]:
        """A lower rate removes noise at once and a higher one pays later. So near-ties go to the
        higher rate, and the more of the run is left, the wider they are."""

        def is_tied(leader: Standing, other: Standing) -> bool:
            width = self._tie_width(board, leader, other) * (1 - leader.step / board.total)
            return bool(self.tie) and 0 < abs(other.score - leader.score) <= width

        return board.order(standings, is_tied)

    def decide(self, board: Board) -> Verdict:
        ordered = self.order(board, list(board.finishers.values()))
        if self.select:
            chosen = self.select(ordered)
            others = (standing for standing in ordered if standing is not chosen)
            return Verdict("chosen by the selector", [chosen, *others][: self.beam])
        return Verdict(self.reason or self._why(board, ordered), ordered[: self.beam])

    def _tie_width(self, board: Board, leader: Standing, other: Standing) -> float:
        """A share of the score, or for a rising one such as accuracy, of the error that is left."""
        is_share = board.objective.direction == "max" and 0 <= leader.score <= 1
        return self.tie * (1 - leader.score if is_share else abs(leader.score))

    def _why(self, board: Board, ordered: Sequence[Standing]) -> str:
        (winner, *others), name = ordered, board.objective.monitor
        if not others and any(each.state == "pruned" for each in board.outcomes.values()):
            return f"the only branch to pass the rungs, at {name} {winner.score:.4g}"
        if not others:
            return f"the only branch to finish, at {name} {winner.score:.4g}"
        rival = min(others, key=board.by_score)
        scores = f"{winner.score:.4g} against {rival.score:.4g}"
        is_best = board.badness(winner) <= board.badness(rival)
        return f"the best {name}: {scores}" if is_best else f"a near-tie: {scores}"


@dataclass(frozen=True, kw_only=True)
class LateFork(Stage):
    """A short fork in a long run. `earlier` is where the lineage stood at half of its steps.

    Its scores mislead in two ways. Until step `warm_up` the highest rate leads, even if it is too
    high, so there the rate does not rise. Later a lower rate leads, by removing noise that the
    decay will remove anyway. So the rate falls only for a lead that is large beside the progress.
    """

    earlier: Standing | None
    warm_up: int

    def order(self, board: Board, standings: Sequence[Standing]) -> list[Standing]:
        def is_tied(leader: Standing, other: Standing) -> bool:
            earlier = self.earlier or next(iter(board.starts), leader)
            progress = max(0.0, board.badness(earlier) - board.badness(leader))
            shortness = leader.step / (leader.step - board.start)
            noise = paired_noise(leader, other) if board.objective.monitor == "valid_loss" else 0.0
            width = noise + _TIES * self.tie * shortness * progress
            is_near = abs(other.score - leader.score) <= width * (1 - leader.step / board.total)
            return is_near and other.branch.gamma <= 1

        if not self.tie:
            return super().order(board, standings)
        ordered = board.order(standings, is_tied)
        return sorted(ordered, key=lambda s: s.step <= self.warm_up and s.branch.gamma > 1)


def steps_of(branches: int, length: int, rungs: Sequence[int], beam: int = 1) -> int:
    """What a wave costs if each rung lets half of it through, but no fewer than `beam`."""
    steps = 0
    for start, end in zip((0, *rungs), (*rungs, length), strict=True):
        steps += branches * (end - start)
        branches = max(min(branches, beam), math.ceil(branches / 2))
    return steps
