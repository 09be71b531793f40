"""Who is ahead, and why."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lrsearch.controller.noise import paired_noise
from lrsearch.controller.proposers import Context
from lrsearch.core.errors import StudyError
from lrsearch.core.records import Branch, Objective, Scores, variant_of

_TIES_PER_DOUBLING = 2


@dataclass(frozen=True)
class Standing:
    """A branch at a point where it is compared.

    `score` is the monitored value, and `columns` holds all others, such as "valid_loss".
    """

    branch: Branch
    score: float
    columns: Scores
    batch_losses: tuple[float, ...] = ()


Selector = Callable[[Sequence[Standing], Context], Standing]


@dataclass(frozen=True)
class Ranking:
    """Orders branches by score, with near-ties going to the higher rate.

    A lower rate removes noise at once and a higher one pays later, so the more of the run is left,
    the wider a tie is. Exact ties fall to the loss, then to the values: never to the order given.
    """

    objective: Objective
    tie: float = 0.0
    selector: Selector | None = None
    before: float | None = None
    """The lineage's score when the round began."""

    def order(self, standings: Sequence[Standing], left: float) -> list[Standing]:
        credit = self._credit_for_decay(standings, left)

        def judged(standing: Standing) -> float:
            return self._badness(standing) - credit.get(standing.branch.id, 0)

        waiting, ordered = sorted(standings, key=lambda s: (judged(s), self._key(s))), []
        while waiting:
            leader, *others = waiting
            limits = (judged(leader) + self._tie(leader, other) * left for other in others)
            tied = [
                leader,
                *(
                    s
                    for s, limit in zip(others, limits, strict=True)
                    if self.tie and judged(s) <= limit and self._differ(leader, s)
                ),
            ]
            ordered.append(max(tied, key=lambda standing: standing.branch.lr))
            waiting = [standing for standing in waiting if standing is not ordered[-1]]
        return ordered

    def decide(
        self, standings: Sequence[Standing], left: float, context: Context
    ) -> tuple[list[Standing], str]:
        """The final order, and the reason for its first."""
        ordered = self.order(standings, left)
        best = min(standings, key=self._key)
        if self.selector:
            chosen = self.selector(ordered, context)
            if not any(chosen is standing for standing in ordered):
                message = f"must return one of the standings it is given, not {chosen!r:.60}"
                raise StudyError.at(("search", "selector"), message)
            return [chosen, *(s for s in ordered if s is not chosen)], "chosen by the selector"
        winner, name = ordered[0], self.objective.monitor
        if len(ordered) == 1:
            return ordered, f"the only branch to finish, at {name} {winner.score:.4g}"
        if winner is not best:
            bolder = "rate" if winner.branch.lr > best.branch.lr else "weight decay"
            scores = f"{winner.score:.4g} against {best.score:.4g}"
            return ordered, f"the higher {bolder} in a near-tie: {scores}"
        return ordered, f"the best {name}: {winner.score:.4g} against {ordered[1].score:.4g}"

    def noise(self, one: Standing, other: Standing) -> float:
        """The standard error of the gap between two scores. It is known only for the loss."""
        is_loss = self.objective.monitor == "valid_loss"
        return paired_noise(one.batch_losses, other.batch_losses) if is_loss else 0.0

    def _credit_for_decay(self, standings: Sequence[Standing], left: float) -> dict[int, float]:
        """Weight decay, too, costs at once and pays later: each doubling is worth some ties."""
        decays = {s.branch.id: _decay(s.branch) for s in standings}
        if not self.tie or not all(decays.values()) or len(set(decays.values())) < 2:
            return {}
        best, second = sorted(standings, key=self._key)[:2]
        tie = self._tie(best, second) * left
        return {id: _TIES_PER_DOUBLING * tie * math.log2(decay) for id, decay in decays.items()}

    def _badness(self, standing: Standing) -> float:
        return self.objective.badness(standing.score)

    def _key(self, standing: Standing) -> tuple[float, float, float, str]:
        loss, branch = standing.columns.get("valid_loss", 0.0), standing.branch
        return self._badness(standing), loss, abs(math.log(branch.gamma)), repr(branch.values)

    def _differ(self, leader: Standing, other: Standing) -> bool:
        return True

    def _tie(self, leader: Standing, other: Standing) -> float:
        """How far behind the leader a branch may be, and still count as tied."""
        best = leader.score
        # For a share that rises, such as accuracy, what matters is the error that is left.
        is_share = self.objective.direction == "max" and 0 <= best <= 1
        return self.tie * (1 - best if is_share else abs(best))


@dataclass(frozen=True)
class NoiseAwareRanking(Ranking):
    """A tie is a gap within the measured noise, plus `tie` times what the round has gained.

    So neither the scale of the loss nor a constant added to it changes the order.
    """

    def _differ(self, leader: Standing, other: Standing) -> bool:
        """Equal scores show a monitor that cannot tell, not a higher rate that costs nothing."""
        return other.score != leader.score

    def _tie(self, leader: Standing, other: Standing) -> float:
        noise = self.noise(leader, other)
        before = leader.score if self.before is None else self.before
        return noise + self.tie * max(0.0, self.objective.badness(before) - self._badness(leader))

    def _credit_for_decay(self, standings: Sequence[Standing], left: float) -> dict[int, float]:
        """Different optimizers mean different things by weight decay."""
        variants = {repr(variant_of(standing.branch.values, ())) for standing in standings}
        return super()._credit_for_decay(standings, left) if len(variants) == 1 else {}


def _decay(branch: Branch) -> float:
    return branch.values.get("weight_decay") or branch.values.get("optimizer.weight_decay") or 0
