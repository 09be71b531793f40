"""The path from the initial weights to some branch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lrsearch.core.envelope import Clock, Ramp
from lrsearch.core.records import CheckpointRef, Kind, Round, Values


@dataclass(frozen=True)
class Segment:
    """The values that were in force from step `start` to step `end`."""

    start: int
    end: int
    values: Values
    ramp: Ramp | None = None


@dataclass(frozen=True)
class Recipe:
    """All it takes to train a lineage again, and which of its weights to take at the end."""

    clock: Clock
    segments: tuple[Segment, ...]
    kind: Kind = "raw"
    window: tuple[int, int] | None = None
    rates_are_set: bool = False
    """Whether the user's code set other rates than the segments', as it will in a replay."""

    def stretched(self, clock: Clock) -> "Recipe":
        """The same shape over a run of another length."""

        def scale(step: int) -> int:
            return round(step * clock.total / self.clock.total)

        segments = [
            Segment(
                scale(s.start),
                scale(s.end),
                s.values,
                s.ramp and replace(s.ramp, start=scale(s.ramp.start), end=scale(s.ramp.end)),
            )
            for s in self.segments
        ]
        window = self.window and (scale(self.window[0]), scale(self.window[1]))
        kept = tuple(segment for segment in segments if segment.end > segment.start)
        return replace(self, clock=clock, segments=kept, window=window)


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


def recipe_of(clock: Clock, rounds: Sequence[Round], mark: CheckpointRef | None = None) -> Recipe:
    """The recipe for the weights at `mark`, or else for the last winner's."""
    segments, are_set = [], False
    for round, id in ancestry(rounds, mark.branch if mark else last_winner(rounds)):
        branch = round.outcome(id).branch
        end = min(round.end, mark.step) if mark else round.end
        segments.append(Segment(round.start, end, branch.values, branch.ramp))
        are_set |= any(each.rates_are_set and each.branch == id for each in round.readings)
    if mark and mark.kind != "raw":
        return Recipe(clock, tuple(segments), mark.kind, mark.window, are_set)
    return Recipe(clock, tuple(segments), rates_are_set=are_set)
