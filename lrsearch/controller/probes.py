"""The stage that places the rate roughly, with short probes from the initial weights."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from lrsearch.config.search import Bracket
from lrsearch.controller.judging import Board, standard_error
from lrsearch.controller.space import Candidate, distinct, rounded
from lrsearch.controller.stage import Stage, Verdict
from lrsearch.controller.state import SearchState
from lrsearch.core.envelope import Ramp
from lrsearch.core.records import Objective, TrainRequest, Values

_LONGEST_STRIDE = 8
"""In powers of the factor. A longer one could jump over all the rates that learn."""
_UNDERTRAINED = 0.6
"""A probe that gains less than this share of what the best one gains had too low a rate."""
_INERT = 0.05
"""A probe that changes the loss by less than this share of the noise has hardly trained."""


def probes_for(search: SearchState) -> "Probes | None":
    """The probes that the budget pays for, shortened if need be."""
    settings, space, total = search.settings.bracket, search.space, search.total
    if not settings or space.dimensions["lr"].choices:
        return None
    keys = [space.probed_as(root) for root in search.roots]
    roots = [search.roots[keys.index(key)] for key in dict.fromkeys(keys)]
    update = roots[0].get("accumulate", search.study.accumulate)
    # Eight updates of the largest batch show a slope, unless the run is too short for that.
    per_epoch = search.clock.steps_per_epoch
    coarsest = per_epoch / min((v.steps_per_epoch for v in search.info.variants), default=per_epoch)
    shortest = max(2 * update, min(8 * update * round(coarsest), total // 20))
    parts = 40 if space.has_variants else 40 * len(roots)  # optimizers divide the usual steps
    length = max(min(total // parts, math.isqrt(total)), shortest)
    if settings.length:
        length = max(1, round(settings.length * per_epoch))
    # Most of the budget is left for the race, and more of it if that has variants to compare.
    allowance = search.spare * (0.35 if space.has_variants else 0.6) / len(roots)
    fewest = 3 if settings.length else min(5, settings.max_probes)
    length = int(min(length, total, allowance / fewest))
    # One update favours any huge rate, so it takes two unless the study or the run allows no more.
    if length < (update if settings.length else min(2 * update, total)):
        return None
    count = int(min(allowance / length, settings.max_probes))
    return Probes(search, length, roots=roots, settings=settings, count=count)


@dataclass(frozen=True, kw_only=True)
class Probes(Stage):
    """Tries each root's rate times whole powers of a factor, until the best one is hemmed in.

    Each root gets at most `count` probes. The verdict's `next_values` are the values that each
    root starts from, the best root first.
    """

    roots: Sequence[Values]
    settings: Bracket
    count: int

    phase = "probe"
    has_one_wave = False
    is_fixed = True

    @property
    def objective(self) -> Objective:
        """The loss moves before any metric does."""
        return Objective() if self.search.has_valid_loss else super().objective

    def requests(self) -> list[TrainRequest]:
        """Probes are validated only at their end, on the mean of their last half."""
        score = self.search.settings.score
        window = (self.length // 2, self.length) if score == "mean" else None
        *earlier, last = (replace(each, kinds=(), window=window) for each in super().requests())
        return [*earlier, replace(last, kinds=(score,))]

    def propose(self, board: Board) -> Sequence[Candidate]:
        warm_up = max(1, self.length // 2)
        for root in self.roots:
            losses = self._losses(board, root)
            powers = self._next_powers(board, root) if len(losses) < self.count else ()
            rates = (root["lr"] * self.settings.factor**power for power in powers)
            probes = distinct([self._at(root, rate) for rate in rates])
            if probes := [probe for probe in probes if probe.values["lr"] not in losses]:
                return [replace(p, ramp=Ramp(0, warm_up - 1, 1 / warm_up, 1.0)) for p in probes]
        return ()

    def decide(self, board: Board) -> Verdict:
        best = min(board.finishers.values(), key=board.by_score)
        roots = sorted(self.roots, key=lambda root: min(self._losses(board, root).values()))
        starts = [self._at(root, rounded(self._start(board, root))).values for root in roots]
        gains, noise = self._gains(board, roots[0])
        found = f"{best.branch.lr:.3g} was the best rate"
        reason = f"{found}, with a worse probe on each side"
        if self._next_powers(board, roots[0]):
            reason = f"{found}, but the probes ran out before they closed in on it"
        elif max(gains.values()) <= noise:
            reason = "no probe clearly lowered the loss, so training starts below harmful rates"
        return Verdict(reason, [best], starts)

    def _at(self, root: Values, rate: float) -> Candidate:
        return self.search.space.moved(Candidate(None, root), {"lr": rate})

    def _start(self, board: Board, root: Values) -> float:
        """A share of the best probe's rate, since short runs favour high rates."""
        (gains, noise), factor = self._gains(board, root), self.settings.factor
        best = max(sorted(gains), key=gains.__getitem__)
        if gains[best] == -math.inf:
            return min(gains) / factor**2
        if gains[best] > noise:
            best *= factor if best == max(gains) else 1
        elif len(set(gains.values())) == 1:  # no rate made a difference, so the probes say nothing
            return float(root["lr"])
        else:
            harmful = [rate for rate, gain in gains.items() if gain < -noise]
            best = min(harmful) / factor if harmful else max(gains)
        return best * self.settings.start

    def _next_powers(self, board: Board, root: Values) -> Sequence[int]:
        gains, noise = self._gains(board, root)
        if not gains:
            return -1, 0, 1
        powers = (round(math.log(rate / root["lr"], self.settings.factor)) for rate in gains)
        power = _next_power(dict(zip(powers, gains.values(), strict=True)), noise)
        return () if power is None else (power,)

    def _losses(self, board: Board, root: Values) -> dict[float, float]:
        """By rate. Lower is better, and a probe that diverged has an infinite loss."""
        key = self.search.space.variant_key
        return {
            o.branch.lr: math.inf if o.score is None else board.objective.badness(o.score)
            for o in board.outcomes.values()
            if key(o.branch.values) == key(root)
        }

    def _gains(self, board: Board, root: Values) -> tuple[dict[float, float], float]:
        """How far each rate lowered the loss, and the noise: a change too small to matter."""
        losses, key = self._losses(board, root), self.search.space.variant_key
        initial, noise = max(filter(math.isfinite, losses.values()), default=0.0), 0.0
        for start in board.starts:
            if key(start.branch.values) == key(root):
                initial, noise = board.badness(start), standard_error(start.batch_losses) or 0.0
        return {rate: initial - loss for rate, loss in losses.items()}, noise


def _next_power(gains: Mapping[int, float], noise: float) -> int | None:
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
