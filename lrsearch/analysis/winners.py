"""The winning lineage and the forks along it, where diagnoses, tables and figures start."""

from collections.abc import Iterator
from dataclasses import dataclass

from lrsearch.core.errors import InputError
from lrsearch.core.lineage import ancestry, last_winner
from lrsearch.core.records import Outcome, Round, Scores
from lrsearch.store.reader import StoredRun


@dataclass(frozen=True)
class Point:
    """A full validation of the lineage. `value` is the monitor's."""

    step: int
    value: float
    scores: Scores


def lineage(run: StoredRun) -> list[tuple[Round, Outcome]]:
    """The last winner and its ancestors, oldest first. Under a beam, some lost their rounds."""
    path = ancestry(run.rounds, last_winner(run.rounds))
    return [(round, round.outcome(branch)) for round, branch in path]


def learning_curve(run: StoredRun) -> Iterator[Point]:
    for round, outcome in lineage(run):
        for reading in round.readings:
            if reading.branch == outcome.branch.id and (
                best := run.info.objective.best_of(reading)
            ):
                yield Point(reading.step, best[1], reading.columns(best[0]))


def forks(run: StoredRun) -> list[Round]:
    """The decided rounds of training in which there was a choice."""
    return [r for r in run.rounds if r.phase == "train" and r.survivors and len(r.outcomes) > 1]


def bracket(run: StoredRun) -> Round | None:
    """The round of probes, once it is decided."""
    return next((r for r in run.rounds[:1] if r.phase == "probe" and r.survivors), None)


def untrained(run: StoredRun, column: str) -> float | None:
    """A column's value at the initial weights, which only probes measure."""
    readings = (reading for round in run.rounds[:1] for reading in round.readings)
    initial = (r.columns(kind) for r in readings if r.step == 0 for kind in r.valid)
    return next(initial, {}).get(column)


def is_clear(round: Round, errors: float = 1) -> bool | None:
    """Whether the two best branches were more standard `errors` apart; None if it is unknown."""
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
