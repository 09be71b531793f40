"""The race between rates for a pretrained model: two branches, for half of the run.

A new head learns first, and does so fastest at a high rate. What that rate does to the pretrained
features shows only later: the leader after a seventh of the run has 2 to 10 times the best rate,
and the leader after half of it about the right one. So no rate above the probes' is tried unless
the budget is large.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from lrsearch.controller.planner import ForkPoint, Lineup, RoundPlanner
from lrsearch.controller.rate_race import measure_for, rounded
from lrsearch.controller.round_state import RoundState, Verdict
from lrsearch.controller.space import Candidate, distinct
from lrsearch.core.protocols import Requests

_GAMMAS = (1 / 3, 1.0, 3.0, 0.1)
"""Factors on the rate that the probes suggest, in the order in which the budget pays for them."""
_SHORTEST, _USUAL = 0.2, 0.5
"""The race's length, as a share of the run."""


@dataclass(frozen=True)
class FineTuningRace:
    candidates: Sequence[Candidate]

    def play(self, round: RoundState) -> Requests[Verdict]:
        yield from round.run(self.candidates)
        if not round.finishers:
            return Verdict()
        best = min(round.finishers.values(), key=measure_for(round)).branch
        reason = f"{best.lr:.3g} was the best of {len(self.candidates)} rates"
        return Verdict(f"{reason}, in a long race for a pretrained model", best.id)


def fine_tuning_race(planner: RoundPlanner, at: ForkPoint) -> Lineup | None:
    """None if the budget or the bounds of the rate leave no room for it."""
    if planner.is_open_ended:  # each step of the race would make the run shorter
        return None
    parent = at.parents[0]
    spare = planner.spare / (2 if len(at.space.movable) > 1 else 1)  # the rest is for the others
    length = int(min(spare, _USUAL * planner.total))
    if length < max(1, _SHORTEST * planner.total):
        return None
    gammas = _GAMMAS[: 1 + int(min(spare / length, len(_GAMMAS)))]
    rates = sorted(rounded(parent.values["lr"] * gamma) for gamma in gammas)
    candidates = distinct([at.space.child(parent, {"lr": rate}) for rate in rates])
    if len(candidates) < 2:
        return None
    return Lineup((), planner.aligned(length), FineTuningRace(candidates))
