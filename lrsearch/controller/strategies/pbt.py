"""Population-based training: survivors go on, and changed copies of the best fill the gaps."""

import itertools
import math
import random
from collections.abc import Sequence

from lrsearch.controller.planner import Planner
from lrsearch.controller.proposers import Context, Proposer
from lrsearch.controller.space import Candidate, Parent, Space
from lrsearch.controller.strategies.base import Strategy
from lrsearch.core.records import Values

_ROUNDS = 8
_POPULATION = 4


class PopulationBased(Strategy):
    compares_siblings = False

    @property
    def size(self) -> int:
        """The population, in which each member costs a full run."""
        runs = self.settings.budget_runs
        affordable = math.floor(runs) if runs else None
        size = self.settings.branches or affordable or _POPULATION
        return min(size, affordable or size)

    @property
    def replaced(self) -> int:
        return min(self.size - 1, math.ceil(self.size * self.settings.truncation))

    @property
    def beam(self) -> int:
        return self.size - self.replaced

    def usual_length(self, planner: Planner) -> int:
        return math.ceil(planner.total / _ROUNDS)

    def proposer(self) -> Proposer:
        return self._refill

    def _refill(self, space: Space, parents: Sequence[Parent], context: Context) -> list[Candidate]:
        members = [space.child(parent, {}) for parent in parents]
        is_first_round = parents[0].id is None
        donors = itertools.cycle(parents if is_first_round else parents[: max(1, self.replaced)])
        for number in range(self.size - len(members)):
            changes = _random_moves(space, donor := next(donors), context.random)
            if is_first_round:  # start spread out: 3x, 1/3x, 9x, ...
                changes["lr"] = donor.values["lr"] * 3.0 ** ((number // 2 + 1) * (-1) ** number)
            members.append(space.child(donor, changes))
        return members


def _random_moves(space: Space, parent: Parent, generator: random.Random) -> Values:
    moves = {name: space.moves(name, parent.values[name]) for name in space.movable}
    return {
        name: generator.choice([v for v in options if v != parent.values[name]] or options)
        for name, options in moves.items()
    }


STRATEGY = PopulationBased
