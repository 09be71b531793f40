"""A run as points on curves: one set of curves for each branch, and one for the winners."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from lrsearch.core.protocols import RunStart
from lrsearch.core.records import EvalResult, Objective, Round, Scores
from lrsearch.core.trackers import RunState

WINNER = "winner"


@dataclass(frozen=True)
class Point:
    curve: str
    step: int
    scalars: Scores


def curve_of(branch: int) -> str:
    return f"branch-{branch}"


class Cursor:
    """A place in a story's points, whose order is the same however the story was told.

    A point is passed only once the next is asked for, so one that failed to send comes again.
    """

    def __init__(self) -> None:
        self._rounds = 0
        self._passed: set[tuple[int, str]] = set()

    def advance(self, story: RunState) -> Iterator[Point | Round]:
        """The new points, and after the last of a decided round, that round."""
        for round in filter(None, (*story.rounds[self._rounds :], story.open_round)):
            for place, point in _points(round, story.opening):
                if (place, point.curve) not in self._passed:
                    yield point
                    self._passed.add((place, point.curve))
            if round.survivors:
                yield round
                self._rounds, self._passed = self._rounds + 1, set()


def final_scores(summary: Mapping[str, Any]) -> Scores:
    """The numbers of a summary that runs are compared by."""
    keys = ("best_value", "best_epoch", "epochs_run", "cost_epochs", "seconds")
    best = {f"best_{name}": value for name, value in summary["best_scores"].items()}
    return {k: summary[k] for k in keys if summary[k] is not None} | best | (summary["test"] or {})


def _points(round: Round, opening: RunStart) -> Iterator[tuple[int, Point]]:
    """Each with the place of its reading. A branch with no rival is the winner from the start."""
    objective, more_may_join = opening.info.objective, opening.study["search"]["skip_after"]
    is_alone = len(round.outcomes) == 1 and not more_may_join
    leader = round.outcomes[0] if is_alone else round.winner if round.survivors else None
    values = leader.branch.values if leader else {}
    numbers = {f"values/{k}": v for k, v in values.items() if isinstance(v, int | float)}
    seen: dict[tuple[int, int], Scores] = {}
    held_back = []
    for place, reading in enumerate(round.readings):
        # A branch can be read twice at one step: on part of the validation data, then on all.
        known = seen.setdefault((reading.branch, reading.step), {})
        is_leading = round.phase == "train" and leader and leader.branch.id == reading.branch
        new = {k: v for k, v in _scalars(reading, objective).items() if k not in known}
        if new:
            yield place, Point(curve_of(reading.branch), reading.step, new)
        if new and is_leading and reading.step > round.start:
            held_back.append((place, Point(WINNER, reading.step, new if known else new | numbers)))
        known |= new
        if is_alone:
            yield from held_back
            held_back.clear()
    yield from held_back


def _scalars(reading: EvalResult, objective: Objective) -> Scores:
    """Named as in the history, which shows the best kind of weights."""
    best, _ = objective.best_of(reading) or ("raw", None)
    scalars = {f"train_{name}": value for name, value in reading.train.items()}
    scalars |= {f"lr/group-{group}": rate for group, rate in enumerate(reading.rates)}
    prefix = "rung" if reading.partial else "valid"
    for kind, scores in reading.valid.items():
        if kind == best:
            scalars |= {f"{prefix}_{name}": value for name, value in scores.items()}
        if len(reading.valid) > 1 or kind != best:
            scalars |= {f"{prefix}_{name}/{kind}": value for name, value in scores.items()}
    return scalars
