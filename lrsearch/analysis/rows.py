"""A run's branches, rounds, lineage and folds as plain rows, which need no pandas."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from lrsearch.analysis import winners
from lrsearch.core.records import Outcome, Round, RunInfo, Values
from lrsearch.store.reader import StoredRun

Row = dict[str, Any]

BRANCH_COLUMNS = (
    *("branch", "round", "phase", "parent", "gamma", "lr", "state", "lineage"),
    *("start_epoch", "end_epoch", "cost_epochs", "score"),
)
ROUND_COLUMNS = (
    *("round", "phase", "start_epoch", "end_epoch", "branches", "pruned", "skipped", "diverged"),
    *("failed", "winner", "gamma", "lr", "score", "margin", "noise", "reason"),
    *("cost_epochs", "seconds"),
)


def branch_rows(run: StoredRun) -> Iterator[Row]:
    lineage = {outcome.branch.id for _, outcome in winners.lineage(run)}
    for round in run.rounds:
        for outcome in round.outcomes:
            yield _branch_row(run.info, round, outcome, outcome.branch.id in lineage)


def lineage_rows(run: StoredRun) -> Iterator[Row]:
    return (_branch_row(run.info, round, outcome, True) for round, outcome in winners.lineage(run))


def round_rows(run: StoredRun) -> Iterator[Row]:
    """A round that is still open has no winner, and so no values."""
    per_epoch = run.info.clock.steps_per_epoch
    for round in run.rounds:
        states: Counter[str] = Counter(outcome.state for outcome in round.outcomes)
        row: Row = dict.fromkeys(ROUND_COLUMNS) | {
            "round": round.index,
            "phase": round.phase,
            "start_epoch": round.start / per_epoch,
            "end_epoch": round.end / per_epoch,
            "branches": len(round.outcomes),
            **{state: states[state] for state in ("pruned", "skipped", "diverged", "failed")},
            "margin": round.margin,
            "noise": round.noise,
            "reason": round.reason if round.survivors else "not decided yet",
            "cost_epochs": round.steps / per_epoch,
            "seconds": round.seconds,
        }
        if round.survivors:
            branch, score = round.winner.branch, round.winner.score
            row |= {"winner": branch.id, "gamma": branch.gamma, "score": score}
            row |= _beside(ROUND_COLUMNS, branch.values)
        yield row


def score_row(summary: Row) -> Row:
    """What sets one run or fold apart from others."""
    keys = ("strategy", "status", "best_value", "best_epoch", "epochs_run", "cost_runs", "seconds")
    test = {f"test_{name}": value for name, value in (summary["test"] or {}).items()}
    valid = {k: v for k, v in summary["best_scores"].items() if k.startswith("valid_")}
    rate = (summary["last_values"] or {}).get("lr")
    return {key: summary[key] for key in keys} | {"last_lr": rate} | valid | test


def _branch_row(info: RunInfo, round: Round, outcome: Outcome, is_in_lineage: bool) -> Row:
    branch, per_epoch = outcome.branch, info.clock.steps_per_epoch
    return {
        "branch": branch.id,
        "round": round.index,
        "phase": round.phase,
        "parent": branch.parent,
        "gamma": branch.gamma,
        "state": outcome.state,
        "lineage": is_in_lineage,
        "start_epoch": round.start / per_epoch,
        "end_epoch": (round.start + outcome.steps) / per_epoch,
        "cost_epochs": outcome.steps / per_epoch,
        "score": outcome.score,
    } | _beside(BRANCH_COLUMNS, branch.values)


def _beside(columns: Sequence[str], values: Values) -> Values:
    """Values under names that leave the table's own columns alone."""
    return {f"value_{k}" if k in columns and k != "lr" else k: v for k, v in values.items()}
