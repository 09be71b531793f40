"""The search for a script: probes, then one race, and each trial starts from step 0.

Nothing goes on from a trial. The last round's `next_values` are those that the script runs with.
"""

import math
from collections.abc import Sequence
from dataclasses import fields, replace

from lrsearch.controller.judging import Board, paired_noise
from lrsearch.controller.probes import Probes, probes_for
from lrsearch.controller.race import Race
from lrsearch.controller.space import Candidate, rounded
from lrsearch.controller.stage import Stage, Verdict
from lrsearch.controller.state import SearchState
from lrsearch.core.records import Branch, Round, TrainRequest

_LONGEST_SHARE = 0.3
_SHORTEST = 20
_ENTRANTS = 3.5
"""The race is as long as pays for three rates and a half: one of four is usually pruned."""
_NEAR = 1
"""The race starts at the script's own rate, unless the probes put it more doublings away."""


def next_trials(search: SearchState) -> Stage | None:
    rounds = search.history.rounds
    if not rounds and search.has_valid_loss and (probes := probes_for(search)):
        return ScriptProbes(**{field.name: getattr(probes, field.name) for field in fields(probes)})
    if is_decided(rounds):
        return None
    total, others = search.total, len(search.space.movable) - 1
    length = min(search.spare / _ENTRANTS / (1 + others), _LONGEST_SHARE * total)
    length = min(total, max(_SHORTEST, int(length)))
    # A script's metric is there only when the script validates, which is what an epoch is here.
    grain = search.clock.steps_per_epoch if search.info.objective.monitor != "valid_loss" else 1
    length = max(1, int(length / grain + 0.15)) * grain
    rungs = sorted({rung // grain * grain for rung in search.rungs_in(length)} - {0})
    rungs = [rung for rung in rungs if rung >= _SHORTEST]
    allowance = max(search.spare, 3 * length) - length
    return Trials(search, length, (), allowance, rungs, draws=bool(others))


def is_decided(rounds: Sequence[Round]) -> bool:
    return bool(rounds) and not rounds[-1].is_open


def _requests(ends: Sequence[int]) -> list[TrainRequest]:
    return [TrainRequest((), end, ("mean",), window=(end // 2, end)) for end in ends]


class ScriptProbes(Probes):
    """Their round stays open, since the race is still to come."""

    def requests(self) -> list[TrainRequest]:
        return _requests([self.length])

    def decide(self, board: Board) -> Verdict:
        return replace(super().decide(board), is_open=True)


class Trials(Race):
    """Tries the script's own rate times powers of 2, until the best has a worse one on each side.

    A sampler then draws the other values. The script's own stay unless they clearly lose.
    """

    phase = "probe"
    is_fixed = True

    def requests(self) -> list[TrainRequest]:
        return _requests([*self.rungs, self.length])

    def propose(self, board: Board) -> Sequence[Candidate]:
        if board.outcomes and self.steps_left(board) < self.length:
            return ()
        may_walk = not self.draws or board.spent < (self.allowance + self.length) / 2
        rates = self._next_rates(board) if may_walk or not board.finishers else []
        walk = (self.search.space.moved(self._own, {"lr": rate}) for rate in rates)
        return [each for each in walk if not board.has_tried(each)][:1] or self._draws(board)[:1]

    def decide(self, board: Board) -> Verdict:
        winner = min(board.finishers.values(), key=board.by_score)
        reason = self.why(board, sorted(board.finishers.values(), key=board.by_score))
        for own in board.finishers.values():
            if own.branch.values == self._own.values and own is not winner:
                is_loss = board.objective.monitor == "valid_loss"
                noise = paired_noise(winner, own) if is_loss else 0.0
                if board.badness(own) - board.badness(winner) <= noise:
                    winner, reason = own, "no trial clearly beat the script's own rate"
        return Verdict(reason, [winner], [winner.branch.values])

    @property
    def _own(self) -> Candidate:
        return Candidate(None, self.search.roots[0])

    def _leaders(self, board: Board) -> list[Branch]:
        return [each.branch for each in sorted(board.finishers.values(), key=board.by_score)]

    def _next_rates(self, board: Board) -> list[float]:
        own = self._own.values["lr"]
        if choices := self.search.space.dimensions["lr"].choices:
            return [own, *choices]
        first = round(math.log2(self.search.parents[0].values["lr"] / own))
        tried = {round(math.log2(branch.lr / own)) for branch in board.tried}
        # Without probes the walk has further to go, so it starts with longer strides.
        stride = 1 if self.search.history.rounds else 2 + len(tried) // 4
        if not tried:
            powers = [0 if abs(first) <= _NEAR else first]
        elif not board.finishers:
            powers = [min(tried) - 3]
        else:
            best = round(math.log2(self._leaders(board)[0].lr / own))
            above = min((p for p in tried if p > best), default=best + 2 * stride)
            below = max((p for p in tried if p < best), default=best - 2 * stride)
            gaps = [(best + above) // 2, math.ceil((best + below) / 2)]
            goes_down = first < best or (above in tried and below not in tried)
            powers = [p for p in (gaps[::-1] if goes_down else gaps) if p != best]
        return [rounded(own * 2**power) if power else own for power in powers]
