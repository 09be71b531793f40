"""Finding the rate to start from, with short probes from the initial weights."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from lrsearch.config.search import Bracket
from lrsearch.controller.round_state import RoundState
from lrsearch.controller.space import Parent, Space
from lrsearch.core.envelope import Clock, Ramp
from lrsearch.core.protocols import Drop, Requests
from lrsearch.core.records import Objective, Round, Values, root_arguments

_PROBES_PER_RUN = 40
_SHORTEST = 10
_SETTLED = 25
"""Shorter probes end before momentum has built up, and favour high rates even more."""
_CLEARLY = 0.02
"""A relative difference in loss that is more than luck."""
_INERT = 1e-3
"""A probe that ends this close to the initial loss has hardly moved the weights."""


@dataclass(frozen=True)
class ProbeSearch:
    """Probes at the start rate times whole powers of `factor`, at most `probes` for each root."""

    space: Space
    roots: Sequence[Parent]
    factor: float
    probes: int
    length: int

    @classmethod
    def within(
        cls, spare: float, settings: Bracket, clock: Clock, space: Space, roots: Sequence[Values]
    ) -> Self | None:
        """The search that `spare` steps pay for, with shorter probes if need be."""
        total = clock.total
        length = max(total // _PROBES_PER_RUN, min(_SHORTEST, total // 10), 1)
        if settings.length:
            length = min(total, max(1, round(settings.length * clock.steps_per_epoch)))
        # Variants of the task leave half of the budget for the round that compares them.
        share = 1 if len(roots) == 1 else 0.5 / len(roots)
        allowance = min(spare * share, length * settings.max_probes)
        fewest = 3 if settings.length else min(5, settings.max_probes)
        if not (length := min(length, int(allowance / fewest))):
            return None
        parents = [Parent(None, values) for values in roots]
        return cls(space, parents, settings.factor, int(allowance // length), length)

    @property
    def ramp(self) -> Ramp:
        """A warm-up over the probe's first half."""
        warm = max(1, self.length // 2)
        return Ramp(0, warm - 1, 1 / warm, 1.0)

    def play(self, round: RoundState) -> Requests[str]:
        closed = []
        for root in self.roots:
            closed.append((yield from self._bracket(round, root)))
        if not round.finishers:
            return ""
        rate = round.ranked()[0].branch.lr
        if all(closed):
            return f"the rate {rate:.3g} did best, with a worse probe on each side"
        return f"the rate {rate:.3g} did best, but the probes ran out before they closed in on it"

    def _bracket(self, round: RoundState, root: Parent) -> Requests[bool]:
        """Probe until the best rate has a worse one on each side; say whether it came to that."""
        objective = round.plan.ranking.objective
        losses: dict[int, float] = {}
        rates: set[float] = set()
        powers: Sequence[int] = (-1, 0, 1)
        while powers and len(losses) < self.probes:
            probes = yield from self._run(round, root, powers, rates)
            for power, branch in probes.items():
                standing = round.finishers.get(branch)
                losses[power] = objective.badness(standing.score) if standing else math.inf
            if not losses.keys() & powers:  # the bounds on the rate are in the way
                return False
            first = next(r for r in reversed(round.results) if r.step == 0)
            initial = objective.value(first, round.plan.score)
            powers = next_powers(
                losses, math.inf if initial is None else objective.badness(initial)
            )
        return not powers

    def _run(
        self, round: RoundState, root: Parent, powers: Sequence[int], rates: set[float]
    ) -> Requests[dict[int, int]]:
        fresh = {}
        for power in sorted(powers, key=abs):
            probe = self.space.child(root, {"lr": root.values["lr"] * self.factor**power})
            if probe.values["lr"] not in rates:
                rates.add(probe.values["lr"])
                fresh[power] = replace(probe, ramp=self.ramp)
        ordered = sorted(fresh)
        branches = (yield from round.run([fresh[power] for power in ordered])) if fresh else []
        yield Drop(tuple(branch.id for branch in branches))  # nothing is forked from a probe
        return {power: branch.id for power, branch in zip(ordered, branches, strict=True)}


def next_powers(losses: Mapping[int, float], initial: float) -> tuple[int, ...]:
    """Where to probe next; nowhere once the best probe has a worse one close by on each side.

    Far too high, every rate wrecks the weights, and which does least harm is chance. So a best
    probe counts only if it clearly beats the `initial` loss and some lower rate.
    """
    low, high = min(losses), max(losses)
    best = min(losses, key=lambda power: (losses[power], power))
    stride = max(1, len(losses) - 2)
    if math.isinf(losses[best]):
        return (low - 2 * stride,)
    scale = abs(initial if math.isfinite(initial) else losses[best])
    learned = losses[best] < initial - _CLEARLY * scale
    if best == high and (learned or losses[low] <= initial + _INERT * scale):
        return (high + (stride if learned else 2 * stride),)
    beats_lower = any(
        loss > losses[best] + _CLEARLY * abs(losses[best]) for p, loss in losses.items() if p < best
    )
    is_inert = abs(losses[low] - initial) <= _INERT * scale
    if not (learned and beats_lower) and not (is_inert and (best > low or len(losses) > 3)):
        return (low - stride,)
    return tuple(power for power in (best + 1, best - 1) if power not in losses)[:1]


def starts(
    probed: Round, roots: Sequence[Values], settings: Bracket, objective: Objective
) -> list[Values]:
    """Each root's values with the rate that its probes suggest, the best root first."""
    share = settings.start * min(1, max(0.5, math.sqrt(probed.end / _SETTLED)))
    found = []
    for root in roots:
        own = [
            o for o in probed.outcomes if root_arguments(o.branch.values) == root_arguments(root)
        ]
        scored = [(o.branch.lr, objective.badness(o.score)) for o in own if o.score is not None]
        if not scored:
            found.append((math.inf, root))
            continue
        rate = _lowest_point(sorted(scored))
        if rate == max(o.branch.lr for o in own):  # nothing was too high: the best lies beyond
            rate *= settings.factor
        lowest = min(loss for _, loss in scored)
        found.append((lowest, root | {"lr": float(f"{rate * share:.3g}")}))
    return [values for _, values in sorted(found, key=lambda pair: pair[0])]


def _lowest_point(probes: Sequence[tuple[float, float]]) -> float:
    """The rate at the bottom of a parabola through the best probe and its neighbours."""
    best = min(range(len(probes)), key=lambda index: probes[index][1])
    if not 0 < best < len(probes) - 1:
        return probes[best][0]
    (left, a), (middle, b), (right, c) = (
        (math.log(r), loss) for r, loss in probes[best - 1 : best + 2]
    )
    falling, rising = (a - b) / (middle - left), (c - b) / (right - middle)
    # The slope is known halfway to each neighbour, and is zero somewhere between.
    return math.exp((left + middle) / 2 + (right - left) / 2 * falling / (falling + rising))
