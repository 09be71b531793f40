"""The plain fork that a share of the budget pays for."""

import bisect
from collections.abc import Callable, Sequence

from lrsearch.controller.space import Candidate
from lrsearch.controller.stage import LateFork, Stage
from lrsearch.controller.state import SearchState

_WIDTHS = range(3, 18, 2)
"""The numbers of rates that a fork may have. More would differ by less than the noise."""
_SHORTEST_CONTEST = 0.25
"""A fork is decided no earlier than this share of its round. Beyond that, there are fewer forks."""


def round_length(search: SearchState, usual: int) -> int:
    """The study's horizon, or else the `usual` length; never more than is left of the run."""
    horizon = search.settings.horizon
    wanted = max(1, round(horizon * search.clock.steps_per_epoch)) if horizon else usual
    return min(wanted, search.steps_left)


def longest(length: int, fits: Callable[[int], bool]) -> int:
    """The most steps, up to `length`, that fit."""
    return bisect.bisect_left(range(1, length + 1), True, key=lambda steps: not fits(steps))


def alone(search: SearchState, length: int) -> Stage:
    return Stage(search, length, search.parents[:1], reason="went on without a fork")


def fork(search: SearchState, length: int, forks: int) -> Stage:
    """The next of so many `forks`, which share what is left of the budget.

    If its share cannot pay for the whole round, the fork is decided earlier, at a last rung. If
    that is not enough either, the forks that can be paid for are spread over the run.
    """
    history, settings, allowance = search.history, search.settings, search.spare / forks
    candidates = _widest(search, length, allowance)

    def cost(contest: int) -> int:
        runners_up = min(len(candidates), search.beam) - 1
        return search.extra_steps(len(candidates), contest) + runners_up * (length - contest)

    contest = length
    if search.parts.pruner and not (settings.selector or settings.skip_after):
        contest = longest(length, lambda steps: cost(steps) <= allowance)
        contest = max(contest, round(_SHORTEST_CONTEST * length), 1)
    if (needed := cost(contest)) > allowance:
        is_due = not history.forks or (history.since_fork + 1) * (search.spare // needed) >= forks
        if not is_due or needed > search.spare:
            return alone(search, length)
    rungs = search.rungs_in(contest) + ([contest] if contest < length else [])
    kind = LateFork if search.looks_ahead else Stage
    rungs = rungs if len(candidates) > 1 else []
    return kind(search, length, candidates, max(allowance, needed), rungs, search.beam)


def _widest(search: SearchState, length: int, allowance: float) -> Sequence[Candidate]:
    """Under a budget, as many candidates as it pays for."""
    candidates = search.proposed(search.parents, _WIDTHS[0])
    for width in _WIDTHS[1:] if search.settings.budget else ():
        wider = search.proposed(search.parents, width)
        if len(wider) <= len(candidates) or search.extra_steps(len(wider), length) > allowance:
            break
        candidates = wider
    return candidates
