"""The probes of rules 1. They serve only to resume the runs that began under those rules."""

import math
from collections.abc import Mapping, Sequence

from lrsearch.controller.probes import Probes
from lrsearch.controller.round_state import RoundState
from lrsearch.core.records import Round, Values

_CLEARLY = 0.02
_INERT = 1e-3


class ProbesV1(Probes):
    def usual_length(self, total: int) -> int:
        return max(total // 40, min(10, total // 10), 1)

    def found_a_gain(self, round: RoundState) -> bool:
        return True

    def if_all_diverged(self, root: Values, losses: Mapping[float, float]) -> float:
        return root["lr"]

    def suggested_rate(self, probed: Round, root: Values, finite: Mapping[float, float]) -> float:
        share = self.settings.start * min(1, max(0.5, math.sqrt(probed.end / 25)))
        return self.best_rate(finite, max(self.losses(probed, root))) * share

    def next_powers(
        self, round: RoundState, root: Values, rates: Mapping[int, float]
    ) -> Sequence[int]:
        by_rate = self.losses(round.so_far(), root)
        losses = {power: by_rate[rate] for power, rate in rates.items()}
        start = next(result for result in reversed(round.results) if result.step == 0)
        value = self.objective.value(start, round.plan.score)
        initial = math.inf if value is None else self.objective.badness(value)
        low, high = min(losses), max(losses)
        best = min(losses, key=lambda power: (losses[power], power))
        stride = max(1, len(losses) - 2)
        if math.isinf(losses[best]):
            return (low - 2 * stride,)
        scale = abs(initial if math.isfinite(initial) else losses[best])
        learned = losses[best] < initial - _CLEARLY * scale
        if best == high and (learned or losses[low] <= initial + _INERT * scale):
            return (high + (stride if learned else 2 * stride),)
        clearly_worse = losses[best] + _CLEARLY * abs(losses[best])
        beats_lower = any(loss > clearly_worse for power, loss in losses.items() if power < best)
        is_inert = abs(losses[low] - initial) <= _INERT * scale
        if not (learned and beats_lower) and not (is_inert and (best > low or len(losses) > 3)):
            return (low - stride,)
        return [power for power in (best + 1, best - 1) if power not in losses][:1]
