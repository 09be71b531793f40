"""A run's winning lineage, forks and probes: shared by the diagnoses, tables and figures."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from lrsearch.core.errors import InputError
from lrsearch.core.lineage import ancestry, last_winner
from lrsearch.core.records import Outcome, Round, Scores
from lrsearch.store.reader import StoredRun


@dataclass(frozen=True)
class CurvePoint:
    """One full validation of the winning lineage. `value` is that of the monitored column."""

    step: int
    value: float
    scores: Scores


def lineage(run: StoredRun) -> list[tuple[Round, Outcome]]:
    """The last winner and its ancestors, oldest first. With `beam` or pbt, some may have lost."""
    path = ancestry(run.rounds, last_winner(run.rounds))
    return [(round, round.outcome(branch)) for round, branch in path]


def lineage_ids(run: StoredRun) -> list[int]:
    return [outcome.branch.id for _, outcome in lineage(run)]


def learning_curve(run: StoredRun) -> Iterator[CurvePoint]:
    for round, outcome in lineage(run):
        for result in round.readings:
            if result.branch == outcome.branch.id and (best := run.info.objective.best_of(result)):
                yield CurvePoint(result.step, best[1], result.columns(best[0]))


def forks(run: StoredRun) -> list[Round]:
    """The finished training rounds that had more than one branch."""
    return [r for r in run.rounds if r.phase == "train" and r.survivors and len(r.outcomes) > 1]


def bracket(run: StoredRun) -> Round | None:
    """The round of probes that chose the starting rate, if there is one and it has finished."""
    return next((r for r in run.rounds[:1] if r.phase == "probe" and r.survivors), None)


def tried(run: StoredRun, name: str) -> list[Any]:
    """The values that branches had for one dimension. None stands for those that had none."""
    return distinct(o.branch.values.get(name) for round in run.rounds for o in round.outcomes)


def dimensions(run: StoredRun) -> list[str]:
    """The rate, and all else that any branch was given a value for."""
    names = (name for round in run.rounds for o in round.outcomes for name in o.branch.values)
    return list(dict.fromkeys(["lr", *names]))


def distinct(values: Iterable[Any]) -> list[Any]:
    """Each value once, in order. Lists cannot be hashed, so they go by their text."""
    return list({repr(v) if isinstance(v, list | dict) else v: v for v in values}.values())


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def is_validated(run: StoredRun) -> bool:
    """False for a replay on all the data, which has only training scores."""
    return not run.study["search"].get("all_data")


def untrained(run: StoredRun, column: str) -> float | None:
    """A column's value at the initial weights. It is known only if the run has probes."""
    initial = (r for round in run.rounds[:1] for r in round.readings if not (r.step or r.partial))
    return next((r.columns(kind).get(column) for r in initial for kind in r.valid), None)


def was_screened(run: StoredRun) -> bool:
    """Whether rounds were decided on part of the validation data."""
    return any(r.partial and not r.step for round in run.rounds[:1] for r in round.readings)


def is_clear(round: Round, errors: float = 1) -> bool | None:
    """Whether the two best branches differ by over `errors` standard errors; None if unknown."""
    if round.margin is None or round.noise is None:
        return None
    return abs(round.margin) > errors * round.noise


def require_a_round(run: StoredRun) -> None:
    if not run.commits:
        is_live = run.progress.status == "running"
        advice = "Try again in a while" if is_live else "Run its command again to resume it"
        raise InputError(
            f"{run.folder} has no finished round yet, so there is nothing to draw. {advice}."
        )
