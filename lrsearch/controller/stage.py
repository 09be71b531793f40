"""A stage: which candidates a round tries, and what it makes of their scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from lrsearch.controller.eval_schedule import requests_for
from lrsearch.controller.judging import Board, Standing, paired_noise
from lrsearch.controller.space import Candidate
from lrsearch.controller.state import SearchState
from lrsearch.core.errors import StudyError
from lrsearch.core.records import Objective, Phase, TrainRequest, Values
from lrsearch.core.words import score_name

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


@dataclass(frozen=True)
class Stage:
    """Trains `candidates` for `length` steps, and lets the best `beam` go on.

    A stage keeps no state: what it proposes and decides follows from the board.

    Attributes:
        allowance: The steps that it may take beyond those of one branch.
        rungs: After so many of its steps, the pruner is asked.
        reason: Why the stage runs, if it has nothing to choose from.
    """

    search: SearchState
    length: int
    candidates: Sequence[Candidate] = ()
    allowance: float = math.inf
    rungs: Sequence[int] = ()
    beam: int = 1
    reason: str | None = None

    phase: ClassVar[Phase] = "train"
    has_one_wave: ClassVar[bool] = True
    """Whether `candidates` are all that it tries."""
    is_fixed: ClassVar[bool] = False
    """Whether its course is laid down, so that it is neither repeated nor ended by patience."""

    @property
    def compares(self) -> bool:
        return len(self.candidates) > 1 or not self.has_one_wave

    @property
    def objective(self) -> Objective:
        return self.search.info.objective

    def requests(self) -> list[TrainRequest]:
        """Where its branches stop, and what is validated there."""
        return requests_for(self.search, self.length, self.rungs, self.compares)

    def steps_left(self, board: Board) -> float:
        return self.allowance + self.length - board.spent

    def propose(self, board: Board) -> Sequence[Candidate]:
        """The next wave of candidates, which train side by side. Nothing ends the stage."""
        return () if board.outcomes else self.candidates

    def spares(self, board: Board, standing: Standing, leader: Standing) -> bool:
        """Whether a branch passes a rung whatever the pruner says, if the allowance pays for it."""
        return False

    def order(self, board: Board, standings: Sequence[Standing]) -> list[Standing]:
        """The best first. A near-tie goes to the higher rate, which pays later.

        Its width is a share of the score, or for a rising one such as accuracy, of the error.
        """

        def is_tied(leader: Standing, other: Standing) -> bool:
            is_share = board.objective.direction == "max" and 0 <= leader.score <= 1
            scale = 1 - leader.score if is_share else abs(leader.score)
            width = self.search.settings.tie * scale * (1 - leader.step / board.total)
            return 0 < abs(other.score - leader.score) <= width

        return board.order(standings, is_tied)

    def decide(self, board: Board) -> Verdict:
        ordered = self.ranking(board)
        if self.reason or not (selector := self.search.parts.selector):
            return Verdict(self.reason or self.why(board, ordered), ordered[: self.beam])
        chosen = selector(list(ordered), self.search.context())
        others = [standing for standing in ordered if standing is not chosen]
        if len(others) == len(ordered):
            message = f"must return one of the standings it is given, not {chosen!r:.60}"
            raise StudyError.at(("search", "selector"), message)
        return Verdict("chosen by the selector", [chosen, *others][: self.beam])

    def ranking(self, board: Board) -> list[Standing]:
        """The finishers that may go on, the best first."""
        return self.order(board, list(board.finishers.values()))

    def why(self, board: Board, ordered: Sequence[Standing]) -> str:
        (winner, *others), name = ordered, score_name(self.search.info, board.objective.monitor)
        if not others:
            was_pruned = any(each.state == "pruned" for each in board.outcomes.values())
            how = "that was not pruned" if was_pruned else "to finish"
            return f"the winner was the only branch {how}"
        rival = min(others, key=board.by_score)
        is_best = board.badness(winner) <= board.badness(rival)
        how = "the best" if is_best else "nearly the best"
        return f"the winner had {how} {name}, {winner.score:.4g} against {rival.score:.4g}"


class LateFork(Stage):
    """A short fork in a long run, whose scores mislead in two ways.

    In the warm-up the highest rate leads, even if it is too high, so there the rate does not rise.
    Later a lower rate leads, by removing noise that the decay will remove anyway. So the rate falls
    only for a lead that is large beside the progress over the last half of the steps.
    """

    def order(self, board: Board, standings: Sequence[Standing]) -> list[Standing]:
        if not (tie := self.search.settings.tie):
            return super().order(board, standings)
        trail = [*board.starts[:1], *self.search.history.trail]
        halfway = min(trail, key=lambda each: abs(each.step - board.end / 2), default=None)

        def is_tied(leader: Standing, other: Standing) -> bool:
            progress = max(0.0, board.badness(halfway or leader) - board.badness(leader))
            shortness = leader.step / (leader.step - board.start)
            noise = paired_noise(leader, other) if board.objective.monitor == "valid_loss" else 0.0
            width = (noise + _TIES * tie * shortness * progress) * (1 - leader.step / board.total)
            return abs(other.score - leader.score) <= width and other.branch.gamma <= 1

        warm_up = round(self.search.clock.envelope.warmup * board.total)
        ordered = board.order(standings, is_tied)
        return sorted(ordered, key=lambda each: each.step <= warm_up and each.branch.gamma > 1)
