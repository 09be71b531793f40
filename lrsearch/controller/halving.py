"""Successive halving: variants of the task train side by side, and each round drops half of them.

Each round gets an equal part of the budget, so the fewer variants are left, the longer they train.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from lrsearch.controller.forks import ForkScript
from lrsearch.controller.heat import Heat
from lrsearch.controller.history import SearchHistory
from lrsearch.controller.planner import NARROWEST, ForkPoint, Lineup, RoundPlanner
from lrsearch.controller.rate_race import SHORTEST_RACE, USUAL_RACE, RateRace
from lrsearch.controller.round_state import RoundState, Verdict
from lrsearch.controller.selection import Standing
from lrsearch.controller.space import Parent, Space
from lrsearch.core.protocols import Requests
from lrsearch.core.words import brief

_RACES_SHARE = 0.55
"""Races between rates may take this share of the budget, which leaves enough to compare after."""
_LAST_RACE = 0.25
"""A race that starts after this share of the run would choose far too low a rate."""
_EARLY = 0.05
"""A choice before this share of the run says little."""
_AFTER_DIVERGENCE = 10
_SPENT = 0.9
"""A round leaves the rest of its budget for a variant that diverges."""
_TRUST = 0.5
"""In the last choice, a variant is credited with this share of the gain that its curve promises."""


@dataclass(frozen=True)
class Halving:
    """Trains each of the `parents`, one for each variant, and lets `keep` of them go on.

    If it `races_rates`, each variant first has a race of its own, and is judged by its best
    branch. Either way, a variant's entry is that branch's id, with a verdict on how it would go on.
    """

    space: Space
    parents: Sequence[Parent]
    keep: int
    races_rates: bool
    history: SearchHistory

    def play(self, round: RoundState) -> Requests[Verdict]:
        entries = yield from self._race(round) if self.races_rates else self._train(round)
        if not entries:
            return Verdict()
        badness = round.plan.ranking.objective.badness
        standings = sorted((round.finishers[id] for id in entries), key=_by_score(round))
        leader, *others = standings
        if self.keep > 1 and round.end < round.plan.total:
            others.sort(key=lambda standing: _time_to_catch_up(round, standing, leader))
            kept = [leader, *others[: self.keep - 1]]
        else:
            kept = [min(standings, key=lambda s: badness(s.score) - _TRUST * _promise(round, s))]
        is_early = round.end < _EARLY * round.plan.total and len(kept) < len(standings)
        advice = "; this is early to choose, so try fewer variants or more budget" * is_early
        first, *rivals = (entries[standing.branch.id] for standing in kept)
        return replace(
            first,
            reason=self._reason(round, standings, kept) + advice,
            rivals={each.winner: each.next_values for each in rivals if each.winner is not None},
        )

    def _train(self, round: RoundState) -> Requests[dict[int, Verdict]]:
        """A variant that diverges gets one more try, since the fault may be its rate's."""
        branches = yield from round.run([self.space.child(parent, {}) for parent in self.parents])
        for parent, branch in zip(self.parents, branches, strict=True):
            if round.outcomes[branch.id].state == "diverged" and round.can_afford_another():
                lower = {"lr": branch.lr / _AFTER_DIVERGENCE}
                yield from round.run([self.space.child(parent, lower)])
        was_open = not self.history.trained or self.history.is_rate_open
        is_open = was_open and round.end < _LAST_RACE * round.plan.total
        return {id: Verdict(winner=id, is_open=is_open) for id in round.finishers}

    def _race(self, round: RoundState) -> Requests[dict[int, Verdict]]:
        entries = {}
        for parent in self.parents:
            race = RateRace(self.space, parent, NARROWEST, self.history.probed_loss)
            verdict = yield from race.play(heat := Heat(round, NARROWEST))
            if best := min(heat.finishers.values(), key=_by_score(round), default=None):
                entries[best.branch.id] = replace(verdict, is_open=False)
        return entries

    def _reason(
        self, round: RoundState, standings: Sequence[Standing], kept: Sequence[Standing]
    ) -> str:
        monitor, count = round.plan.ranking.objective.monitor, len(self.parents)
        if len(kept) > 1:
            scores = "; ".join(f"{self._named(s)}: {s.score:.4g}" for s in kept)
            return f"{len(kept)} of {count} variants go on, by {monitor} and its trend ({scores})"
        if not (others := [standing for standing in standings if standing is not kept[0]]):
            return f"the only one of {count} variants to finish, at {monitor} {kept[0].score:.4g}"
        how = "the best of" if kept[0] is standings[0] else "behind, but gaining fastest of"
        scores = f"{kept[0].score:.4g} against {others[0].score:.4g} with {self._named(others[0])}"
        return f"{how} {count} variants: {monitor} {scores}"

    def _named(self, standing: Standing) -> str:
        """By values alone: the line that gives the reason lists their keys already."""
        return ", ".join(map(brief, self.space.variant_of(standing.branch.values).values()))


def _by_score(round: RoundState) -> Callable[[Standing], tuple[float, float]]:
    badness = round.plan.ranking.objective.badness
    return lambda standing: (badness(standing.score), standing.columns.get("valid_loss", 0.0))


def _time_to_catch_up(round: RoundState, standing: Standing, leader: Standing) -> float:
    """A large model starts behind and gains fast. One that is close but has stalled never wins."""
    promise = _promise(round, standing)
    return abs(standing.score - leader.score) / promise if promise else math.inf


def _promise(round: RoundState, standing: Standing) -> float:
    """What a branch should still gain by the run's end, if that falls as 1 / steps."""
    plan, objective = round.plan, round.plan.ranking.objective
    now, middle = objective.badness(standing.score), (plan.start + round.end) / 2
    curve = [
        (result.step, objective.badness(value))
        for result in round.results
        if result.branch == standing.branch.id and plan.start < result.step < round.end
        if result.partial == (plan.in_full_at is not None)
        if (value := objective.value(result, plan.score)) is not None
    ]
    if not curve:
        return 0.0
    step, earlier = min(curve, key=lambda point: abs(point[0] - middle))
    # Over a short stretch, a gain is mostly noise, which must not be blown up.
    reach = min(2, step / (round.end - step)) * plan.share_left(round.end)
    return reach * max(0, earlier - now)


def halving_round(
    planner: RoundPlanner, at: ForkPoint, *, may_race: bool, leaves_room: bool
) -> Lineup:
    """The next round among the parents' variants.

    One that `leaves_room` keeps a part of the budget and of the run for the forks that follow.
    """
    history, count, total = at.history, len(at.parents), planner.total
    spare = planner.spare * (0.6 if leaves_room else 1)
    latest = total * (0.5 if leaves_room else 0.7 if planner.is_open_ended else 1)
    keep = math.ceil(count / 2)

    length = min(USUAL_RACE * total, _RACES_SHARE * spare / (NARROWEST * count - 1))
    is_open = not history.trained or history.is_rate_open
    if races_rates := may_race and is_open and length >= max(1, SHORTEST_RACE * total):
        keep = max(2, keep)
    else:
        rounds = math.ceil(math.log2(count))
        length = min(
            _SPENT * spare / rounds / (count - 1), latest / 2 ** (rounds - 1) - history.step
        )
        probes = history.rounds[0].end if history.rounds and not history.trained else 1
        length = max(length, min(probes, planner.spare // (count - 1)))
    if length < 1:
        reason = f"the budget cannot pay for comparing {count} variants, so the first goes on"
        alone = ForkScript([at.space.child(at.parents[0], {})], reason)
        return Lineup((), planner.steps_left, alone)
    script = Halving(at.space, at.parents, keep, races_rates, history)
    return Lineup((), planner.aligned(int(length)), script, compares_variants=True)
