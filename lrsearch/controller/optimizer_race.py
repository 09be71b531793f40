"""The round that chooses the optimizer: the favourite's rate is settled, and then it is challenged.

They are compared on mean weights, which stand in for the decay that is still to come. On raw
weights the optimizer with the least noise would lead, and could lose that lead in the decay.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from lrsearch.controller.rate_race import RateRace
from lrsearch.controller.round_state import RoundState, Verdict
from lrsearch.controller.selection import Standing
from lrsearch.controller.space import Candidate
from lrsearch.core.protocols import Requests
from lrsearch.core.records import OPTIMIZER, Values


@dataclass(frozen=True)
class OptimizerRace:
    """`step_cost` gives what a step with some values takes from the budget, in any unit."""

    favourite: RateRace
    challengers: Sequence[Candidate]
    step_cost: Callable[[Values], float]

    def play(self, round: RoundState) -> Requests[Verdict]:
        verdict = yield from self.favourite.play(round)
        badness = round.plan.ranking.objective.badness
        own = min(round.finishers.values(), key=lambda each: badness(each.score), default=None)
        rivals = []
        for candidate in self.challengers:
            if round.can_afford_another():
                [branch] = yield from round.run([candidate])
                rivals += [round.finishers[branch.id]] if branch.id in round.finishers else []
        if not rivals:
            return verdict
        entrants = [own, *rivals] if own else rivals
        cheapest = min(self.step_cost(standing.branch.values) for standing in entrants)
        scores = {s.branch.id: self._at_cost(round, s, cheapest) for s in entrants}
        best = min(rivals, key=lambda standing: scores[standing.branch.id])
        listing = ", ".join(f"{s.branch.values[OPTIMIZER]} {s.score:.4g}" for s in entrants)
        if own:
            noise = round.plan.ranking.noise(own, best)
            if scores[own.branch.id] - scores[best.branch.id] <= 2 * noise:
                return replace(verdict, reason=f"{listing}; {verdict.reason}")
        name = best.branch.values[OPTIMIZER]
        return Verdict(f"{listing}; {name} gains most for its cost", best.branch.id, is_open=True)

    def _at_cost(self, round: RoundState, standing: Standing, cheapest: float) -> float:
        """How bad a branch was when it had cost as much as the cheapest one has now."""
        objective, branch = round.plan.ranking.objective, standing.branch
        now = objective.badness(standing.score)
        curve = [
            (result.step, objective.badness(value))
            for result in round.results
            if result.branch == branch.id and 0 < result.step < round.end
            if (value := objective.value(result, round.plan.score)) is not None
        ]
        if not curve:
            return now
        step, earlier = min(curve, key=lambda point: abs(point[0] - round.end / 2))
        per_log_step = max(0, earlier - now) / math.log(round.end / step)
        return now + per_log_step * math.log(self.step_cost(branch.values) / cheapest)
