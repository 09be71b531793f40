"""Which stage comes next. The stages of the default strategy are in `lookahead.py`."""

import math
from dataclasses import replace

from lrsearch.controller import lookahead
from lrsearch.controller.budget import COOL_DOWN
from lrsearch.controller.forks import alone, fork, round_length
from lrsearch.controller.probes import probes_for
from lrsearch.controller.space import Candidate
from lrsearch.controller.stage import Stage
from lrsearch.controller.state import SearchState
from lrsearch.core.envelope import Ramp
from lrsearch.core.records import TrainRequest
from lrsearch.core.schedule import Schedule

_PBT_ROUNDS = 8
"""Enough for a good member to take over, and each long enough to tell the members apart."""
_WARM_UP_AGAIN = 0.05
"""An extension of a run whose rate has decayed warms up over this share of its steps."""


class _Fixed(Stage):
    """One branch on a given course."""

    is_fixed = True

    def requests(self) -> list[TrainRequest]:
        """The run may end with it, so its last weights are validated too."""
        *earlier, last = super().requests()
        search, kinds = self.search, ["raw", *last.kinds]
        if search.study.ema:
            kinds.append("ema")
        recipe = search.recipe
        if recipe and recipe.kind == "mean" and last.until == recipe.segments[-1].end:
            *earlier, last = (replace(each, window=recipe.window) for each in (*earlier, last))
            kinds.append("mean")
        return [*earlier, replace(last, kinds=tuple(dict.fromkeys(kinds)))]


def next_stage(search: SearchState) -> Stage | None:
    """None when the run is over."""
    history = search.history
    if search.recipe:
        return _follow(search, search.recipe)
    if not history.rounds and (probes := probes_for(search)):
        return probes
    if search.steps_left <= 0:
        return None
    if history.starts_an_extension:
        return _warm_up_again(search) or _by_strategy(search)
    if not history.trained:
        return _by_strategy(search)
    ramp, stop = history.survivors[0].ramp, history.tip.stop
    if ramp and not ramp.last and ramp.end <= history.step:  # the rate has decayed to zero
        return None
    if stop == "patience" and search.clock.envelope.shape != "constant":
        return _cool_down(search)
    return None if stop else _by_strategy(search)


def _by_strategy(search: SearchState) -> Stage:
    settings = search.settings
    if search.looks_ahead:
        return lookahead.next_stage(search)
    usual = search.study.validate_every * search.clock.steps_per_epoch
    if settings.strategy == "pbt":
        usual = math.ceil(search.total / _PBT_ROUNDS)
    length = round_length(search, usual)
    if not settings.forks:
        return alone(search, length)
    stage = fork(search, length, math.ceil(search.steps_left / length))
    # Pruning among fewer than five branches saves little, so greedy waits to be asked for it.
    is_asked_for = settings.budget or settings.names_a_pruner or settings.strategy != "greedy"
    return stage if is_asked_for or len(stage.candidates) >= 5 else replace(stage, rungs=())


def _cool_down(search: SearchState) -> Stage:
    start, winner = search.history.step, search.history.survivors[0]
    length = min(search.steps_left, max(1, round(start * COOL_DOWN)))
    ramp = Ramp(start, start + length, search.clock.factor(start, winner.ramp), 0.0)
    reason = "the monitor has stopped improving, so the run ends with a short decay"
    return _Fixed(search, length, [Candidate(winner.id, winner.values, ramp=ramp)], reason=reason)


def _warm_up_again(search: SearchState) -> Stage | None:
    """Raise the rate from where the finished run left it to the longer run's envelope."""
    clock, start, winner = search.clock, search.history.step, search.history.survivors[0]
    end = start + max(1, round(search.steps_left * _WARM_UP_AGAIN))
    if clock.is_undecayed(start, winner.ramp, clock.factor(end)):
        return None
    ramp = Ramp(start - 1, end - 1, clock.factor(start, winner.ramp), clock.factor(end))
    reason = "the run was made longer, so the rate warms up again"
    return _Fixed(search, end - start, [replace(search.parents[0], ramp=ramp)], reason=reason)


def _follow(search: SearchState, recipe: Schedule) -> Stage | None:
    history = search.history
    if history.trained == len(recipe.segments) or (history.rounds and history.tip.stop):
        return None
    segment = recipe.segments[history.trained]
    candidate = Candidate(None, segment.values, ramp=segment.ramp)
    if history.trained:
        parent = history.survivors[0]
        candidate = replace(candidate, parent=parent.id, gamma=segment.values["lr"] / parent.lr)
    return _Fixed(search, segment.end - segment.start, [candidate], reason="followed the schedule")
