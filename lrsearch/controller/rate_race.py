"""A round that settles the rate: a few long branches, added one by one until they hem it in.

Probes place the rate within a factor of two or three. A fifth of the run, judged on mean weights,
places it about as well as whole runs would, and the winner's steps count towards the run.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from lrsearch.controller.heat import Heat
from lrsearch.controller.noise import standard_error
from lrsearch.controller.parabola import lowest_point
from lrsearch.controller.round_state import RoundState, Verdict
from lrsearch.controller.selection import Standing
from lrsearch.controller.space import Parent, Space
from lrsearch.core.protocols import Requests

SHORTEST_RACE, USUAL_RACE, LONGEST_RACE = 0.14, 0.22, 0.3
"""As shares of the run."""
_RATIO = 2.2
_FEWEST_STEPS_OF_A_PLATEAU = 20
_UNBIASED_FROM = 0.25
"""A race that ends before this share of the run favours too high a rate, in proportion."""

Measure = Callable[[Standing], float]
Contest = RoundState | Heat


@dataclass(frozen=True)
class RateRace:
    """`width` branches are planned for. More run only if the answer is still open after those.

    `probed` is the best probe's validation loss. The budget for `later` branches, which another
    script will add to the round, is left alone.
    """

    space: Space
    parent: Parent
    width: int
    probed: float | None = None
    later: int = 0

    def play(self, round: Contest) -> Requests[Verdict]:
        first = max(2, self.width - 1)
        rates = [self.parent.values["lr"] * _RATIO ** (k - (first - 1) / 2) for k in range(first)]
        while True:
            tried = {outcome.branch.lr for outcome in round.outcomes.values()}
            children = (self.space.child(self.parent, {"lr": rounded(rate)}) for rate in rates)
            new = {c.values["lr"]: c for c in children if c.values["lr"] not in tried}
            if not new or (tried and not round.can_afford_another(self.later)):
                return self._verdict(round, is_settled=not new)
            yield from round.run(list(new.values()))
            rates = self._next_rates(round)

    def _next_rates(self, round: Contest) -> list[float]:
        tried = sorted(outcome.branch.lr for outcome in round.outcomes.values())
        if not round.finishers:
            return [tried[0] / 10 ** (len(tried) - 1)] if len(tried) < 8 else []
        if boldest := self._boldest_on_a_plateau(round):
            is_top = boldest.branch.lr == tried[-1] and len(tried) <= self.width
            return [tried[-1] * _RATIO**1.5] if is_top else []
        if _is_stalled(round):
            return self._after_a_stall(round, tried)
        measure = measure_for(round)
        best, *others = sorted(round.finishers.values(), key=measure)
        rate = best.branch.lr
        if tried[0] < rate < tried[-1]:
            return []
        if len(tried) >= self.width and others:
            is_near_tie = measure(others[0]) - measure(best) <= round.plan.ranking.noise(
                best, others[0]
            )
            bottom = lowest_point(_by_rate(round, measure))
            if is_near_tie or rate / math.sqrt(_RATIO) < bottom < rate * math.sqrt(_RATIO):
                return []
        return [rate * _RATIO if rate == tried[-1] else rate / _RATIO]

    def _boldest_on_a_plateau(self, round: Contest) -> Standing | None:
        """On a plateau low rates lead by a hair, but only high ones will ever leave it."""
        standings = list(round.finishers.values())
        if self.probed is None or not all("valid_loss" in each.columns for each in standings):
            return None
        if round.end < _FEWEST_STEPS_OF_A_PLATEAU:
            return None
        best = min(standings, key=lambda standing: standing.columns["valid_loss"])
        level, noise = best.columns["valid_loss"], standard_error(best.batch_losses) or 0.0
        if abs(level - self.probed) >= noise:
            return None
        diverged = (o.branch.lr for o in round.outcomes.values() if o.state == "diverged")
        limit = min(diverged, default=math.inf)
        harmless = (
            each
            for each in standings
            if each.branch.lr < limit and each.columns["valid_loss"] <= level + noise
        )
        return max(harmless, key=lambda standing: standing.branch.lr, default=None)

    def _after_a_stall(self, round: Contest, tried: list[float]) -> list[float]:
        """Nothing beat the start. Go where the training loss falls, and then try far gentler."""
        rate = min(round.finishers.values(), key=_training_loss).branch.lr
        if len(tried) < self.width and rate == tried[-1]:
            return [rate * _RATIO**1.5]
        return [tried[0] / _RATIO**2] if len(tried) <= self.width + 1 else []

    def _verdict(self, round: Contest, is_settled: bool) -> Verdict:
        if not round.finishers:
            return Verdict()
        if boldest := self._boldest_on_a_plateau(round):
            reason = "no rate got further than the probes, so the highest that does no harm goes on"
            return Verdict(reason, boldest.branch.id)
        if _is_stalled(round):
            best = min(round.finishers.values(), key=_training_loss)
            reason = (
                "no rate has beaten the starting weights yet; this one fits the training data best"
            )
            return Verdict(reason, best.branch.id, is_open=True)
        measure = measure_for(round)
        best = min(round.finishers.values(), key=measure)
        rate = best.branch.lr
        if len(round.finishers) >= 3:
            bottom = lowest_point(_by_rate(round, measure))
            rate = min(max(bottom, rate / _RATIO), rate * _RATIO)
            if any(o.state == "diverged" for o in round.outcomes.values()):
                rate = min(rate, max(each.branch.lr for each in round.finishers.values()))
        if best.branch.lr != self.space.dimensions["lr"].high:  # else the best may lie far above
            rate *= min(1, round.end / round.plan.total / _UNBIASED_FROM)
        rate = self.space.child(self.parent, {"lr": rounded(rate)}).values["lr"]
        # The leader may owe its lead to a rate that has already harmed its weights for good.
        nearest = min(
            round.finishers.values(), key=lambda each: abs(math.log(each.branch.lr / rate))
        )
        chosen = nearest if nearest.branch.lr < best.branch.lr else best
        reason = f"{best.branch.lr:.3g} was the best of {len(round.outcomes)} rates"
        return Verdict(
            f"{reason}; going on at {rate:.3g}",
            chosen.branch.id,
            {"lr": rate},
            is_open=not is_settled,
        )


def measure_for(round: Contest) -> Measure:
    """The monitor, unless it cannot tell the best two branches apart and the loss can."""
    badness = round.plan.ranking.objective.badness
    scores = sorted(badness(standing.score) for standing in round.finishers.values())
    has_loss = all("valid_loss" in standing.columns for standing in round.finishers.values())
    if has_loss and len(scores) > 1 and scores[0] == scores[1]:
        return lambda standing: standing.columns["valid_loss"]
    return lambda standing: badness(standing.score)


def _by_rate(round: Contest, measure: Measure) -> dict[float, float]:
    return {standing.branch.lr: measure(standing) for standing in round.finishers.values()}


def _is_stalled(round: Contest) -> bool:
    """Whether no branch is better than the starting weights by more than chance."""
    if (start := round.starting_point()) is None:
        return False
    measure = measure_for(round)
    return all(
        measure(start) - measure(standing) <= 2 * round.plan.ranking.noise(start, standing)
        for standing in round.finishers.values()
    )


def _training_loss(standing: Standing) -> float:
    return standing.columns.get("train_loss", math.inf)


def rounded(rate: float) -> float:
    return float(f"{rate:.3g}")
