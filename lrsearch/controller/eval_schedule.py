"""The steps at which a round's branches are validated, and on which weights."""

from collections.abc import Sequence

from lrsearch.controller.state import SearchState
from lrsearch.core.records import Kind, TrainRequest

_WINDOWS_PER_RUN = 16
"""Mean weights that may be the result are over this part of the run, which removes most noise."""


def requests_for(
    search: SearchState, length: int, rungs: Sequence[int] = (), compares: bool = False
) -> list[TrainRequest]:
    """One for the end of each epoch, each rung and the end of the round. They name no branches."""
    study, per_epoch, score = search.study, search.clock.steps_per_epoch, search.settings.score
    start, total = search.history.step, search.total
    end, rungs = start + length, [start + steps for steps in rungs]
    closing = {*range((start // per_epoch + 1) * per_epoch, end, per_epoch), end}
    usual = {s for s in closing if s % (per_epoch * study.validate_every) == 0 or s == total}
    windows = _windows(start, [*rungs, end], usual, total, compares) if score == "mean" else {}
    own_kinds: tuple[Kind, ...] = ("raw", "ema") if study.ema else ("raw",)
    requests = []
    for step in sorted({*closing, *rungs}):
        kinds: tuple[Kind, ...] = ()
        if step in usual:  # a plain loop would validate here too
            kinds = (*own_kinds, "mean") if step in windows else own_kinds
        elif step == end or step in rungs:
            kinds = (score,)
        window = next((w for w in windows.values() if w[0] < step <= w[1]), None)
        is_partial = step in rungs and step not in usual
        requests.append(TrainRequest((), step, kinds, is_partial, step in closing, window))
    return requests


def _windows(
    start: int, needed: Sequence[int], validated: set[int], total: int, compares: bool
) -> dict[int, tuple[int, int]]:
    """Mean weights wherever they are `needed`, and wherever else a whole window fits.

    Branches are compared on the mean of the last half of their steps. That stands in for the decay
    that is still to come, and so does not flatter a low rate.
    """
    usual = max(1, total // _WINDOWS_PER_RUN)
    windows, free = {}, start
    for step in sorted({*needed, *validated}):
        following = min(later for later in needed if later >= step)
        length = max(1, (following - start) // 2) if compares and following < total else usual
        if step == following:
            windows[step], free = (max(free, step - length), step), step
        elif free + usual <= step <= following - length:
            windows[step], free = (step - usual, step), step
    return windows
