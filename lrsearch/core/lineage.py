"""The path from the initial weights to some branch."""

from collections.abc import Sequence

from lrsearch.core.envelope import Clock
from lrsearch.core.records import CheckpointRef, Round
from lrsearch.core.schedule import Schedule, Segment


def last_winner(rounds: Sequence[Round]) -> int | None:
    decided = (r for r in reversed(rounds) if r.phase == "train" and r.survivors)
    return next((round.survivors[0] for round in decided), None)


def ancestry(rounds: Sequence[Round], branch: int | None) -> list[tuple[Round, int]]:
    """A branch's ancestors and itself, oldest first, each with its round."""
    path = []
    for round in reversed(rounds):
        if any(outcome.branch.id == branch for outcome in round.outcomes):
            assert branch is not None
            path.append((round, branch))
            branch = round.outcome(branch).branch.parent
    return path[::-1]


def schedule_of(
    clock: Clock, rounds: Sequence[Round], mark: CheckpointRef | None = None
) -> Schedule:
    """The schedule of the weights at `mark`, or else for the last winner's."""
    segments, are_set = [], False
    for round, id in ancestry(rounds, mark.branch if mark else last_winner(rounds)):
        branch = round.outcome(id).branch
        end = min(round.end, mark.step) if mark else round.end
        segments.append(Segment(round.start, end, branch.values, branch.ramp))
        are_set |= any(each.rates_are_set and each.branch == id for each in round.readings)
    if mark and mark.kind != "raw":
        return Schedule(clock, tuple(segments), mark.kind, mark.window, are_set)
    return Schedule(clock, tuple(segments), rates_are_set=are_set)
