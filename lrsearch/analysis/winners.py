"""Questions about a run's rounds that the diagnoses, tables and figures share."""

from dataclasses import dataclass
from typing import Any

from lrsearch.core.errors import InputError
from lrsearch.core.lineage import ancestry, last_winner
from lrsearch.core.records import Outcome, Round, Scores, Values
from lrsearch.core.words import distinct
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


def learning_curve(run: StoredRun) -> list[CurvePoint]:
    return [
        CurvePoint(result.step, best[1], result.columns(best[0]))
        for round, outcome in lineage(run)
        for result in round.readings
        if result.branch == outcome.branch.id and (best := run.info.objective.best_of(result))
    ]


def contests(run: StoredRun) -> list[Round]:
    """The finished rounds that had more than one branch."""
    return [round for round in run.rounds if round.survivors and len(round.outcomes) > 1]


def forks(run: StoredRun) -> list[Round]:
    """The contests that were part of training, and not probes."""
    return [round for round in contests(run) if round.phase == "train"]


def values_by_branch(run: StoredRun) -> dict[int | None, Values]:
    return {o.branch.id: o.branch.values for round in run.rounds for o in round.outcomes}


def tried(run: StoredRun, name: str) -> list[Any]:
    """The values that branches had for one dimension. None stands for those that had none."""
    return distinct(values.get(name) for values in values_by_branch(run).values())


def dimensions(run: StoredRun) -> list[str]:
    """The rate, and all else that any branch was given a value for."""
    names = (name for values in values_by_branch(run).values() for name in values)
    return list(dict.fromkeys(["lr", *names]))


def is_validated(run: StoredRun) -> bool:
    """False for a replay on all the data, which has only training scores."""
    return not run.study["search"].get("all_data")


def untrained(run: StoredRun, column: str) -> float | None:
    """A column's value at the initial weights, if the first round measured it."""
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
