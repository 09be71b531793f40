"""The search for a script: short probes, then one race, and each trial starts from step 0.

Both walk over the script's own rate times powers of 2, one trial at a time, since each has to start
a process. Nothing goes on from a trial: the script runs with the race's `next_values`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from lrsearch.controller.judging import Board, Standing, paired_noise
from lrsearch.controller.race import Race
from lrsearch.controller.space import Candidate, rounded
from lrsearch.controller.stage import Stage, Verdict
from lrsearch.controller.state import SearchState
from lrsearch.core.records import Branch, Objective, TrainRequest

_SHORTEST, _LONGEST_SHARE = 20, 0.3
_MOST_PROBES = 7
_ENTRANTS, _ENTRANTS_WITHOUT_PROBES = 3.5, 7
"""The race is as long as pays for so many trials. One that is pruned costs half."""
_MEMORIZED = 0.2
"""A model overfits once its training loss is this share under its validation loss."""
_AGE_OF_THE_MEAN = 0.6
"""A trial's mean weights have trained for about this share of its steps."""
_CONSTANT_POWER = 0.4
"""The best constant rate falls with this power of a run's length. For SGD, theory gives 0.5."""


def next_trials(search: SearchState) -> Stage | None:
    rounds, total = search.history.rounds, search.total
    if rounds and not rounds[-1].is_open:
        return None
    rate = search.space.dimensions["lr"]
    has_probes = search.settings.bracket and search.has_valid_loss and not rate.choices
    length = max(_SHORTEST, min(total // 40, math.isqrt(total)))
    if has_probes and not rounds and 2 * _MOST_PROBES * length <= search.spare:
        return TrialProbes(search, length, allowance=(_MOST_PROBES - 1) * length, stride=2)
    others = len(search.space.movable) - 1
    entrants = (_ENTRANTS if rounds else _ENTRANTS_WITHOUT_PROBES) * (1 + others)
    length = min(total, max(_SHORTEST, int(min(search.spare / entrants, _LONGEST_SHARE * total))))
    # A script's metric is there only when the script validates, which is what an epoch is here.
    grain = search.clock.steps_per_epoch if search.info.objective.monitor != "valid_loss" else 1
    length = max(1, int(length / grain + 0.15)) * grain
    rungs = {rung // grain * grain for rung in search.rungs_in(length)}
    return Trials(
        search,
        length,
        allowance=max(search.spare, 3 * length) - length,
        rungs=sorted(rung for rung in rungs if rung >= _SHORTEST),
        draws=bool(others),
        stride=1 if rounds else 2,
    )


@dataclass(frozen=True, kw_only=True)
class Trials(Race):
    """Walks the rate until the best has a worse one on each side, and then draws the other values.

    `stride` is in doublings. The script's own values stay unless they clearly lose.
    """

    stride: int

    phase = "probe"
    is_fixed = True
    finest = 1

    def requests(self) -> list[TrainRequest]:
        return [TrainRequest((), end, ("mean",)) for end in (*self.rungs, self.length)]

    def propose(self, board: Board) -> Sequence[Candidate]:
        if board.outcomes and self.steps_left(board) < self.length:
            return ()
        may_walk = not self.draws or board.spent < (self.allowance + self.length) / 2
        rates = self._next_rates(board) if may_walk or not board.finishers else []
        walk = (self.search.space.moved(self._own, {"lr": rate}) for rate in rates)
        return [each for each in walk if not board.has_tried(each)][:1] or self._draws(board)[:1]

    def decide(self, board: Board) -> Verdict:
        ordered = sorted(board.finishers.values(), key=board.by_score)
        winner, reason = ordered[0], Stage.why(self, board, ordered)
        share, script = board.end / board.total, self.search.info.script
        if _overfits(board, winner):
            return self._lowered(winner, _AGE_OF_THE_MEAN * share, "the model overfits already")
        if script and not script.decays and winner.step == board.end < board.total:
            return self._lowered(winner, share**_CONSTANT_POWER, "the script's rate never decays")
        tied = [each for each in ordered[1:] if _is_tied(board, each, winner)]
        own = [each for each in tied if each.branch.values == self._own.values]
        lower = [each for each in tied if 0.4 < each.branch.lr / winner.branch.lr < 0.6]
        if own:
            winner, reason = own[0], "no trial clearly beat the script's own rate"
        elif lower and winner.branch.values != self._own.values and not self.draws:
            winner, reason = lower[0], "two rates tied, and short trials flatter the higher one"
        return Verdict(reason, [winner], [winner.branch.values])

    def _lowered(self, winner: Standing, factor: float, why: str) -> Verdict:
        """A rate that comes out near the script's own is that one. Listed rates stay as listed."""
        rate = float(f"{winner.branch.lr * factor:.2g}")
        rate = rate if self._power(rate) else self._own.values["lr"]
        if choices := self.search.space.dimensions["lr"].choices:
            rate = min(choices, key=lambda each: abs(math.log(each / rate)))
        values = self.search.space.moved(winner.branch, {"lr": rate}).values
        return Verdict(f"{why}, so a longer run wants a lower rate", [winner], [values])

    @property
    def _own(self) -> Candidate:
        return Candidate(None, self.search.roots[0])

    def _leaders(self, board: Board) -> list[Branch]:
        return [each.branch for each in sorted(board.finishers.values(), key=board.by_score)]

    def _next_rates(self, board: Board) -> list[float]:
        own = self._own.values["lr"]
        if choices := self.search.space.dimensions["lr"].choices:
            return [own, *choices]
        return [rounded(own * 2**power) if power else own for power in self._next_powers(board)]

    def _power(self, rate: float) -> int:
        return round(math.log2(rate / self._own.values["lr"]))

    def _next_powers(self, board: Board) -> list[int]:
        """The likeliest first. Strides grow in a long walk, and what they skip is filled in."""
        tried = {self._power(branch.lr) for branch in board.tried}
        if not tried:
            return [self._power(self.search.parents[0].values["lr"])]
        stride = self.stride * 2 ** (len(tried) // 4)
        by_power = {self._power(each.branch.lr): each for each in board.finishers.values()}
        best = self._power(self._leaders(board)[0].lr) if by_power else None
        if best is None or _has_blown_up(board, by_power[best]):
            return [min(tried) - 2 * stride]
        above = min((power for power in tried if power > best), default=best + 2 * stride)
        below = max((power for power in tried if power < best), default=best - 2 * stride)
        sides = [(best + above) // 2, math.ceil((best + below) / 2)]
        powers = [power for power in sides if abs(power - best) >= self.finest]
        if above in tried and below not in tried:
            powers.reverse()
        # Far too high, all rates end alike. So the lowest one must have been clearly too low.
        lowest = by_power.get(min(tried))
        if self.stride > 1 and not (lowest and _is_clearly_worse(board, lowest, by_power[best])):
            powers.append(min(tried) - stride)
        return powers


class TrialProbes(Trials):
    """They go by the loss, which is there at any step. Their round stays open for the race."""

    finest = 2

    @property
    def objective(self) -> Objective:
        return Objective()

    def decide(self, board: Board) -> Verdict:
        ordered = sorted(board.finishers.values(), key=board.by_score)
        lower = self.search.space.moved(self._own, {"lr": rounded(ordered[0].branch.lr / 2)})
        reason = (
            f"{ordered[0].branch.lr:.3g} was the best, so the longer trials start at half of it"
        )
        return Verdict(reason, ordered[:1], [lower.values], is_open=True)


def _is_tied(board: Board, one: Standing, leader: Standing) -> bool:
    """A script's metric comes with no measure of its noise."""
    noise = paired_noise(leader, one) if board.objective.monitor == "valid_loss" else 0.0
    return board.badness(one) - board.badness(leader) <= noise


def _is_clearly_worse(board: Board, one: Standing, other: Standing) -> bool:
    return board.badness(one) - board.badness(other) > 2 * paired_noise(one, other)


def _has_blown_up(board: Board, standing: Standing) -> bool:
    """The start's losses are of other batches, so only a wide gap counts."""
    losses = [loss for start in board.starts for loss in start.batch_losses]
    return bool(losses) and standing.loss > 2 * max(losses) - min(losses)


def _overfits(board: Board, winner: Standing) -> bool:
    """Whether most of what the trials still gain on the training data is lost on the metric.

    That can be seen only if the metric is the same loss, as it is if both agree at the start.
    """
    finishers = board.finishers.values()
    is_a_loss = any(math.isclose(s.score, s.loss, rel_tol=0.1) for s in board.starts)
    if not is_a_loss or board.objective.direction == "max" or board.end > board.total / 2:
        return False
    slowest = min(finishers, key=lambda each: each.branch.lr)
    furthest = min(finishers, key=lambda each: each.loss)
    is_lost = slowest.score - furthest.score < (slowest.loss - furthest.loss) / 2
    return is_lost and 0 < winner.loss < (1 - _MEMORIZED) * winner.score
