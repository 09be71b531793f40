"""A round that moves several dimensions at once, with about one branch for each.

Half of the branches make each move, in a pattern (a Hadamard matrix) in which the other moves
cancel out. So each move's effect is measured on all the branches.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from lrsearch.controller.history import SearchHistory
from lrsearch.controller.noise import paired_noise
from lrsearch.controller.round_state import RoundState, Verdict
from lrsearch.controller.selection import Standing
from lrsearch.controller.space import Parent, Space
from lrsearch.core.protocols import Requests
from lrsearch.core.records import Values
from lrsearch.core.words import listed

_DECAYS = ("weight_decay", "optimizer.weight_decay")


@dataclass(frozen=True)
class Factorial:
    """`moves` holds a new value for each dimension."""

    space: Space
    parent: Parent
    moves: Values

    @property
    def width(self) -> int:
        return 2 ** len(self.moves).bit_length()

    def play(self, round: RoundState) -> Requests[Verdict]:
        rows = [self._row(number) for number in range(self.width)]
        branches = yield from round.run([self.space.child(self.parent, row) for row in rows])
        standings = [round.finishers.get(branch.id) for branch in branches]
        if None in standings:
            return Verdict(is_open=True)  # effects cannot be told apart, so the best branch wins
        finished = [standing for standing in standings if standing]
        kept = {
            name: value
            for name, value in self.moves.items()
            if self._helps(round, finished, [name in row for row in rows])
        }
        values = {name: self.parent.values[name] for name in self.moves} | kept
        what = f"kept {listed(kept)}" if kept else "no move clearly helped"
        return Verdict(f"tried {listed(self.moves)}: {what}", next_values=values)

    def _row(self, number: int) -> Values:
        """The moves that one branch makes. The first branch makes none."""
        moves = enumerate(self.moves.items(), start=1)
        return dict(move for column, move in moves if (number & column).bit_count() % 2)

    def _helps(
        self, round: RoundState, standings: Sequence[Standing], moved: Sequence[bool]
    ) -> bool:
        objective = round.plan.ranking.objective
        sides = [
            [s for s, flag in zip(standings, moved, strict=True) if flag == side]
            for side in (False, True)
        ]
        if objective.monitor != "valid_loss":
            before, after = (
                statistics.fmean(objective.badness(s.score) for s in side) for side in sides
            )
            return after < before
        before, after = (statistics.fmean(s.score for s in side) for side in sides)
        by_batch = (
            [
                statistics.fmean(losses)
                for losses in zip(*(s.batch_losses for s in side), strict=True)
            ]
            for side in sides
        )
        return before - after > 2 * paired_noise(*by_batch)


def untried_moves(space: Space, parent: Parent, history: SearchHistory, decay: float) -> Values:
    """For each dimension beside the rate, a neighbouring value that no branch has had yet.

    Weight decay does nothing until its timescale is about the run's length, which it is at the
    value `decay`. So it goes straight there, and is not moved about far below that.
    """
    moves = {}
    for name in (name for name in space.movable if name != "lr"):
        own = parent.values[name]
        tried = {o.branch.values.get(name) for round in history.rounds for o in round.outcomes}
        options = space.moves(name, own)[:: 1 if space.dimensions[name].gammas else -1]
        if name in _DECAYS and own < decay / 3:
            has_tried = any(value and value > own for value in tried)
            options = (
                []
                if has_tried
                else [space.child(parent, {name: float(f"{decay:.2g}")}).values[name]]
            )
        if options := [value for value in options if value != own and value not in tried]:
            moves[name] = options[0]
    return moves
