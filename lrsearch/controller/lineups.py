"""The order in which a round's candidates run."""

from collections.abc import Sequence

from lrsearch.controller.round_state import RoundState
from lrsearch.controller.space import Candidate, Parent, Space

_RESCUES = (1e1, 1e2, 1e3, 1e5, 1e8, 1e12)


def in_order(
    race: RoundState, candidates: Sequence[Candidate], allowed: int, group: int | None
) -> None:
    """Run candidates in turn, and skip the rest once `allowed` in a row were not the best so far.

    Without a fixed `group`, as many run together as are sure to be needed.
    """
    waiting, seen, worse = list(candidates), set(), 0
    while waiting and worse < allowed:
        size = group or allowed - worse + (not race.finishers)
        branches, waiting = race.run(waiting[:size]), waiting[size:]
        for place, branch in enumerate(branches):
            seen.add(branch.id)
            leader = next((s.branch.id for s in race.ranked() if s.branch.id in seen), None)
            # Until one branch finishes there is no best to be worse than.
            worse = 0 if leader in (None, branch.id) else worse + 1
            if worse == allowed:
                race.skip(branches[place + 1 :])
                break
        race.release_losers()
    race.skip(race.enter(waiting))


def rescue(race: RoundState, space: Space, parent: Parent) -> str | None:
    """If every branch diverged, fork again from the same parent, lower each time."""
    if race.finishers or not any(o.state == "diverged" for o in race.outcomes.values()):
        return None
    lowest = min((outcome.branch for outcome in race.outcomes.values()), key=lambda b: b.lr)
    tried = lowest.lr
    for divisor in _RESCUES:
        candidate = space.child(parent, lowest.values | {"lr": lowest.lr / divisor})
        if candidate.values["lr"] >= tried:  # it has reached the lower bound
            break
        tried = race.run([Candidate(parent.id, candidate.values, candidate.gamma, lowest.ramp)])[
            0
        ].lr
        if race.finishers:
            return f"every branch diverged, so the round was forked again at the rate {tried:.3g}"
    return None
