"""A part of a round that has a contest of its own, such as one variant's race between rates."""

from collections.abc import Sequence

from lrsearch.controller.round_state import RoundState
from lrsearch.controller.selection import Standing
from lrsearch.controller.space import Candidate
from lrsearch.core.protocols import Requests
from lrsearch.core.records import Branch, Outcome


class Heat:
    """Shows a script only the branches that it has run itself, and allows it `width` of them."""

    def __init__(self, round: RoundState, width: int) -> None:
        self._round, self._width, self.plan = round, width, round.plan
        self._ids: set[int] = set()

    @property
    def end(self) -> int:
        return self._round.end

    @property
    def outcomes(self) -> dict[int, Outcome]:
        return {id: each for id, each in self._round.outcomes.items() if id in self._ids}

    @property
    def finishers(self) -> dict[int, Standing]:
        return {id: each for id, each in self._round.finishers.items() if id in self._ids}

    def run(self, candidates: Sequence[Candidate]) -> Requests[list[Branch]]:
        branches = yield from self._round.run(candidates)
        self._ids |= {branch.id for branch in branches}
        return branches

    def can_afford_another(self, later: int = 0) -> bool:
        """A branch that diverged early has cost next to nothing, so it does not count."""
        spent = sum(outcome.steps for outcome in self.outcomes.values())
        is_within = spent < (self._width - 0.5) * (self.end - self.plan.start)
        return is_within and self._round.can_afford_another(later)

    def starting_point(self) -> Standing | None:
        return self._round.starting_point()
