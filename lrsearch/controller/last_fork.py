"""How an extension searches the rate: a few rates, each trained to the very end.

In mid-run a short race always favours the lowest rate, which removes noise at once and learns less
afterwards. Only the end of the decay shows which rate is better.
"""

from lrsearch.controller.forks import ForkScript
from lrsearch.controller.planner import ForkPoint, Lineup, RoundPlanner
from lrsearch.controller.rate_race import rounded
from lrsearch.controller.space import distinct

_GAMMAS = (0.5, 2.0, 0.25)
"""In the order in which the budget pays for them. A longer run tends to want a lower rate."""


def last_fork(planner: RoundPlanner, at: ForkPoint) -> Lineup | None:
    parent, length = at.parents[0], planner.steps_left
    rates = [rounded(parent.values["lr"] * gamma) for gamma in _GAMMAS]
    changes = [{}, *({"lr": rate} for rate in rates)]
    candidates = distinct([at.space.child(parent, each) for each in changes])
    affordable = candidates[: 1 + int(min(planner.spare / length, len(rates)))]
    return Lineup((), length, ForkScript(affordable)) if len(affordable) > 1 else None
