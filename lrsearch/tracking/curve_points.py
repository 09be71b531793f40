"""A run as points on curves: one set of curves for each branch, and one for the winners."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from lrsearch.core.protocols import RunStart
from lrsearch.core.records import EvalResult, Objective, Round, Scores
from lrsearch.core.trackers import RunState
from lrsearch.core.words import is_number

WINNER = "winner"


@dataclass(frozen=True)
class ScalarsAtStep:
    curve: str
    step: int
    scalars: Scores


def curve_of(branch: int) -> str:
    return f"branch-{branch}"


class CurveCursor:
    """Remembers which points have been sent. Points always come in the same order.

    A point counts as sent only once the next is asked for, so one that failed comes again.
    """

    def __init__(self) -> None:
        self._rounds = 0
        self._sent: set[tuple[int, str]] = set()

    def advance(self, state: RunState) -> Iterator[ScalarsAtStep | Round]:
        """Yield the new points, and each decided round after its last point."""
        for round in filter(None, (*state.rounds[self._rounds :], state.open_round)):
            for index, point in _points(round, state.opening):
                if (index, point.curve) not in self._sent:
                    yield point
                    self._sent.add((index, point.curve))
            if round.survivors:
                yield round
                self._rounds, self._sent = self._rounds + 1, set()


def final_scores(summary: Mapping[str, Any]) -> Scores:
    """The numbers of a summary that runs are compared by."""
    keys = ("best_value", "best_epoch", "epochs_run", "cost_epochs", "seconds")
    best = {f"best_{name}": value for name, value in summary["best_scores"].items()}
    return {k: summary[k] for k in keys if summary[k] is not None} | best | (summary["test"] or {})


def _points(round: Round, opening: RunStart) -> Iterator[tuple[int, ScalarsAtStep]]:
    """Each point with its result's index. A round's only branch is the winner from the start."""
    is_alone = len(round.outcomes) == 1 and not opening.study["search"]["skip_after"]
    is_known = round.phase == "train" and (is_alone or round.survivors)
    leader = (round.outcomes[0] if is_alone else round.winner).branch if is_known else None
    seen: dict[tuple[int, int], Scores] = defaultdict(dict)
    winners_points = []
    for index, result in enumerate(round.readings):
        # A branch can be scored twice at one step: on part of the validation data, then on all.
        known = seen[result.branch, result.step]
        new = {k: v for k, v in _scalars(result, opening.info.objective).items() if k not in known}
        if not new or (round.phase == "train" and not result.step):  # that is no branch's score
            continue
        yield index, ScalarsAtStep(curve_of(result.branch), result.step, new)
        if leader and leader.id == result.branch and result.step > round.start:
            values = {f"values/{k}": v for k, v in leader.values.items() if is_number(v)}
            point = ScalarsAtStep(WINNER, result.step, new if known else new | values)
            if is_alone:
                yield index, point
            else:  # they come last, so that the order is the same before the round is decided
                winners_points.append((index, point))
        known |= new
    yield from winners_points


def _scalars(result: EvalResult, objective: Objective) -> Scores:
    """Named as in the history, which shows the best kind of weights."""
    best, _ = objective.best_of(result) or ("raw", None)
    scalars = {f"train_{name}": value for name, value in result.train.items()}
    scalars |= {f"lr/group-{group}": rate for group, rate in enumerate(result.rates)}
    prefix = "rung" if result.partial else "valid"
    for kind, scores in result.valid.items():
        if kind == best:
            scalars |= {f"{prefix}_{name}": value for name, value in scores.items()}
        if len(result.valid) > 1 or kind != best:
            scalars |= {f"{prefix}_{name}/{kind}": value for name, value in scores.items()}
    return scalars
