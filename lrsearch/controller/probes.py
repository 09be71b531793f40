"""Finding the rate to start from, with short probes from the initial weights."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from lrsearch.config.search import Bracket
from lrsearch.controller.noise import standard_error
from lrsearch.controller.parabola import lowest_point
from lrsearch.controller.round_state import RoundState, Verdict
from lrsearch.controller.space import Parent, Space
from lrsearch.core.envelope import Ramp
from lrsearch.core.protocols import Drop, Requests
from lrsearch.core.records import (
    OPTIMIZER,
    Objective,
    Outcome,
    Round,
    Values,
)

_LONGEST_STRIDE = 8
_UNDERTRAINED = 0.6
"""A probe that gains less than this share of what the best one gains had too low a rate."""
_INERT = 0.05
"""A probe that changes the loss by less than this share of the noise has hardly trained."""


@dataclass(frozen=True)
class Probes:
    """Tries each root's rate times whole powers of `factor`, until the best one is hemmed in.

    Probes are `length` steps long, enough for an update at `accumulate` steps each, and each
    root gets at most `count` of them. With `halving`, rounds of successive halving follow them, and
    the largest batch of any variant takes `coarsest` steps.
    """

    space: Space
    roots: Sequence[Values]
    settings: Bracket
    objective: Objective
    accumulate: int = 1
    halving: bool = False
    coarsest: int = 1
    length: int = 0
    count: int = 0

    @property
    def _probed(self) -> list[Values]:
        return [root for root in self.roots if self._stand_in(root) == self.space.variant_of(root)]

    def usual_length(self, total: int) -> int:
        shortest = max(self.accumulate, min(8 * self.accumulate * self.coarsest, total // 20))
        parts = 40 if self.halving else 40 * min(2, len(self._probed))
        return min(total, max(total // parts, shortest))

    def within(self, spare: float, total: int, steps_per_epoch: int) -> "Probes | None":
        """The probes that `spare` steps pay for in a run of `total`, shortened if need be."""
        settings, length = self.settings, self.usual_length(total)
        if settings.length:
            length = min(total, max(1, round(settings.length * steps_per_epoch)))
        # Variants of the task leave half of the budget, or more, for the rounds that compare them.
        share = 1 if len(self.roots) == 1 else (0.35 if self.halving else 0.5) / len(self._probed)
        allowance = min(spare * share, length * settings.max_probes)
        fewest = 3 if settings.length else min(5, settings.max_probes)
        if (length := min(length, int(allowance / fewest))) < self.accumulate:
            return None
        return replace(self, length=length, count=int(allowance // length))

    def play(self, round: RoundState) -> Requests[Verdict]:
        closed = []
        for root in self._probed:
            closed.append((yield from self._bracket(round, root)))
        if not round.finishers:
            return Verdict()
        reason = f"{round.ranked()[0].branch.lr:.3g} was the best rate"
        if not all(closed):
            return Verdict(f"{reason}, but the probes ran out before they closed in on it")
        if not self.found_a_gain(round):
            return Verdict(
                "no probe clearly lowered the loss, so training starts below harmful rates"
            )
        return Verdict(f"{reason}, with a worse probe on each side")

    def found_a_gain(self, round: RoundState) -> bool:
        gains = (self._gains(round.so_far(), root) for root in self._probed)
        return any(max(by_rate.values()) > noise for by_rate, noise in gains)

    def next_powers(
        self, round: RoundState, root: Values, rates: Mapping[int, float]
    ) -> Sequence[int]:
        """Where to probe next, given the `rates` that were tried, by power."""
        gains, noise = self._gains(round.so_far(), root)
        power = next_power({power: gains[rate] for power, rate in rates.items()}, noise)
        return () if power is None else (power,)

    def starts(self, probed: Round) -> list[Values]:
        """Each root's values with the rate that its probes suggest, the best root first."""
        found = []
        for root in self.roots:
            losses = self.losses(probed, root)
            if not (finite := {rate: x for rate, x in losses.items() if math.isfinite(x)}):
                found.append((math.inf, root | {"lr": self.if_all_diverged(root, losses)}))
                continue
            rate = self.suggested_rate(probed, root, finite)
            found.append((min(finite.values()), root | {"lr": float(f"{rate:.3g}")}))
        return [values for _, values in sorted(found, key=lambda pair: pair[0])]

    def if_all_diverged(self, root: Values, losses: Mapping[float, float]) -> float:
        return min(losses) / self.settings.factor**2

    def suggested_rate(self, probed: Round, root: Values, finite: Mapping[float, float]) -> float:
        """A share of the best probe's rate, since short runs favour high rates."""
        gains, noise = self._gains(probed, root)
        if max(gains.values()) > noise:
            return self.best_rate(finite, max(gains)) * self.settings.start
        if len(set(gains.values())) == 1:  # no rate made any difference, so the probes say nothing
            return root["lr"]
        harmful = min((rate for rate, gain in gains.items() if gain < -noise), default=None)
        return (harmful / self.settings.factor if harmful else max(gains)) * self.settings.start

    def best_rate(self, finite: Mapping[float, float], highest: float) -> float:
        best = min(sorted(finite), key=finite.__getitem__)
        if best == highest:  # nothing was too high, so the best rate lies beyond
            return best * self.settings.factor
        return lowest_point(finite) if min(finite) < best < max(finite) else best

    def losses(self, probed: Round, root: Values) -> dict[float, float]:
        """By rate. Lower is better, and a probe that diverged has an infinite loss."""
        return {
            o.branch.lr: math.inf if o.score is None else self.objective.badness(o.score)
            for o in self._outcomes_of(probed, root)
        }

    def _gains(self, probed: Round, root: Values) -> tuple[dict[float, float], float]:
        """How far each rate lowered the loss, and the noise: a change too small to matter."""
        losses, own = self.losses(probed, root), self._outcomes_of(probed, root)
        results = [r for r in probed.readings if r.branch in {o.branch.id for o in own}]
        start = next((r for r in results if r.step == 0 and r.valid), None)
        kind = list(start.valid)[-1] if start else "raw"
        if start is None or (value := self.objective.value(start, kind)) is None:
            worst = max(filter(math.isfinite, losses.values()), default=0.0)
            return {rate: worst - loss for rate, loss in losses.items()}, 0.0
        noise = standard_error(start.batch_losses.get(kind, ())) or 0.0
        initial = self.objective.badness(value)
        return {rate: initial - loss for rate, loss in losses.items()}, noise

    def _bracket(self, round: RoundState, root: Values) -> Requests[bool]:
        """Probe one root. Returns whether the probes closed in on a rate before they ran out."""
        warm_up = max(1, self.length // 2)
        ramp, parent = Ramp(0, warm_up - 1, 1 / warm_up, 1.0), Parent(None, root)
        rates: dict[int, float] = {}
        powers: Sequence[int] = (-1, 0, 1)
        while powers and len(rates) < self.count:
            new = {}
            for power in sorted(powers, key=abs):
                probe = self.space.child(parent, {"lr": root["lr"] * self.settings.factor**power})
                if probe.values["lr"] not in rates.values():
                    rates[power], new[power] = probe.values["lr"], replace(probe, ramp=ramp)
            if not new:  # a bound on the rate is in the way
                return False
            branches = yield from round.run([new[power] for power in sorted(new)])
            yield Drop(tuple(branch.id for branch in branches))  # nothing is forked from a probe
            powers = self.next_powers(round, root, rates)
        return not powers

    def _stand_in(self, root: Values) -> Values:
        """The variant whose probes serve for a root. Muon's updates are scaled to AdamW's."""
        variant = self.space.variant_of(root)
        if not (self.space.chooses_optimizer and variant[OPTIMIZER] == "muon"):
            return variant
        has_adamw = "adamw" in (self.space.dimensions[OPTIMIZER].choices or ())
        return variant | {OPTIMIZER: "adamw"} if has_adamw else variant

    def _outcomes_of(self, probed: Round, root: Values) -> list[Outcome]:
        variant = self._stand_in(root)
        return [o for o in probed.outcomes if self.space.variant_of(o.branch.values) == variant]


def next_power(gains: Mapping[int, float], noise: float) -> int | None:
    """Where to probe next, given how far each power has lowered the loss. None when all is known.

    Far too high, every rate wrecks the weights, and which does least harm is chance. So the best
    probe counts only once a lower one has shown the slope that leads up to it.
    """
    low, high = min(gains), max(gains)
    best = max(gains, key=lambda power: (gains[power], power))
    up, down = (min(max(1, reach), _LONGEST_STRIDE) for reach in (high, -low))
    if gains[best] > noise:
        if best == high:
            return high + up
        lower = [gains[power] for power in sorted(gains) if power < best]
        # Some gains, such as those of a running statistic, come at any rate.
        is_level = len(lower) > 1 and abs(lower[0] - lower[1]) < _INERT * (gains[best] - lower[0])
        if not (is_level or any(-noise <= gain <= _UNDERTRAINED * gains[best] for gain in lower)):
            return low - down
        above, below = min(p for p in gains if p > best), max(p for p in gains if p < best)
        other = above if above - best >= best - below else below
        return (best + other) // 2 if abs(other - best) > 1 else None
    # Nothing has learned yet. Span the rates from inert to harmful, and then look between them.
    if gains[high] >= -noise:
        return high + max(2, up)
    if abs(gains[low]) > _INERT * noise:
        return low - max(2, down)
    harmful = min(power for power, gain in gains.items() if gain < -noise)
    inert = max(p for p, gain in gains.items() if p < harmful and abs(gain) <= _INERT * noise)
    tried = sorted(power for power in gains if inert <= power <= harmful)
    gaps = [(a, b) for a, b in itertools.pairwise(tried) if b - a > (1 if b == harmful else 2)]
    return sum(gaps[-1]) // 2 if gaps else None
