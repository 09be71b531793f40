"""A run's history, branches, rounds and scores as plain rows, so that `show` needs no pandas."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from lrsearch.analysis import winners
from lrsearch.core.records import EvalResult, Outcome, Round, Values
from lrsearch.core.words import listed, probes_name
from lrsearch.store.reader import StoredRun

Row = dict[str, Any]

EARLY_ENDS = ("pruned", "skipped", "diverged", "failed")
HISTORY_COLUMNS = (
    *("round", "epoch", "step", "phase", "branch", "parent", "gamma", "lr", "state", "lineage"),
    *("optimizer_lr", "weights", "score", "train_loss", "valid_loss"),
)
BRANCH_COLUMNS = (
    *("branch", "round", "phase", "parent", "gamma", "lr", "state", "lineage"),
    *("start_epoch", "end_epoch", "cost_epochs", "score"),
)
ROUND_COLUMNS = (
    *("round", "phase", "start_epoch", "end_epoch", "branches", *EARLY_ENDS, "winner", "gamma"),
    *("lr", "score", "margin", "noise", "reason", "cost_epochs", "seconds"),
)


def history_rows(run: StoredRun) -> Iterator[Row]:
    """One row per branch per epoch, or part of one.

    If raw and averaged weights were both validated, a row shows the better and names it in
    `weights`. A score on part of the validation data, as used for pruning, is only in `score`.
    """
    lineage = set(winners.lineage_ids(run))
    for round in run.rounds:
        results: dict[int, list[EvalResult]] = {o.branch.id: [] for o in round.outcomes}
        for result in round.readings:
            results[result.branch].append(result)
        rows = []
        for outcome in round.outcomes:
            branch = outcome.branch
            *earlier, last = results[branch.id] or [EvalResult(branch.id, round.start)]
            for result in (*(r for r in earlier if r.closes), last):
                row = _identity(round, outcome, lineage) | _measurements(run, round, result)
                rows.append(row | _value_columns(HISTORY_COLUMNS, branch.values))
            rows[-1]["score"] = outcome.score
        yield from sorted(rows, key=lambda row: row["epoch"])


def branch_rows(run: StoredRun) -> Iterator[Row]:
    lineage, per_epoch = set(winners.lineage_ids(run)), run.info.clock.steps_per_epoch
    for round in run.rounds:
        for outcome in round.outcomes:
            yield {
                **_identity(round, outcome, lineage),
                "start_epoch": round.start / per_epoch,
                "end_epoch": (round.start + outcome.steps) / per_epoch,
                "cost_epochs": outcome.steps / per_epoch,
                "score": outcome.score,
                **_value_columns(BRANCH_COLUMNS, outcome.branch.values),
            }


def round_rows(run: StoredRun) -> Iterator[Row]:
    """One row per round. The winner's columns are empty while the round is still running."""
    per_epoch = run.info.clock.steps_per_epoch
    for round in run.rounds:
        states: Counter[str] = Counter(outcome.state for outcome in round.outcomes)
        row: Row = dict.fromkeys(ROUND_COLUMNS) | {
            "round": round.index,
            "phase": round.phase,
            "start_epoch": round.start / per_epoch,
            "end_epoch": round.end / per_epoch,
            "branches": len(round.outcomes),
            **{state: states[state] for state in EARLY_ENDS},
            "margin": round.margin,
            "noise": round.noise,
            "reason": round.reason if round.survivors else "not decided yet",
            "cost_epochs": round.steps / per_epoch,
            "seconds": round.seconds,
        }
        if round.survivors:
            branch, score = round.winner.branch, round.winner.score
            row |= {"winner": branch.id, "gamma": branch.gamma, "score": score}
            row |= _value_columns(ROUND_COLUMNS, branch.values)
        yield row


def round_overview(run: StoredRun) -> list[Row]:
    """The main columns of each round, for a reader."""
    shown = []
    for round, row in zip(run.rounds, round_rows(run), strict=True):
        early = ", ".join(f"{row[state]} {state}" for state in EARLY_ENDS if row[state])
        shown.append(
            {
                "round": round.index,
                "epoch": probes_name(run.info) if round.phase == "probe" else row["end_epoch"],
                "branches": row["branches"],
                "winner": listed(round.winner.branch.values) if round.survivors else None,
                "score": row["score"],
                "why": f"{row['reason']} ({early})" if early else row["reason"],
            }
        )
    return shown


def score_row(summary: Row) -> Row:
    """The row of a run or fold in a comparison."""
    keys = ("strategy", "status", "best_value", "best_epoch", "epochs_run", "cost_runs", "seconds")
    valid = {k: v for k, v in summary["best_scores"].items() if k.startswith("valid_")}
    values = {f"best_{k}": v for k, v in summary["best_params"].items() if f"best_{k}" not in keys}
    if "script" in summary:
        valid = {"trial_score": summary["best_value"]}
    values["last_lr"] = (summary["last_values"] or {}).get("lr")
    return {key: summary[key] for key in keys} | values | valid | (summary["test"] or {})


def as_shown(scores: Sequence[Row]) -> list[Row]:
    """Rows of `score_row` for a reader, who would take the last rate for that of the scores."""
    return [{key: cell for key, cell in row.items() if key != "last_lr"} for row in scores]


def fold_rows(summaries: Sequence[Row]) -> list[Row]:
    return [{"fold": number} | score_row(each) for number, each in enumerate(summaries, start=1)]


def _identity(round: Round, outcome: Outcome, lineage: set[int]) -> Row:
    return {
        "round": round.index,
        "phase": round.phase,
        "branch": outcome.branch.id,
        "parent": outcome.branch.parent,
        "gamma": outcome.branch.gamma,
        "state": outcome.state,
        "lineage": outcome.branch.id in lineage,
    }


def _measurements(run: StoredRun, round: Round, result: EvalResult) -> Row:
    kind, _ = run.info.objective.best_of(result) or ("raw", None)
    is_validated = kind in result.valid and not result.partial and result.step > 0
    return {
        "epoch": run.info.clock.epoch_of(max(result.step, round.start + 1)),
        "step": result.step,
        "optimizer_lr": result.rates[0] if result.rates else None,
        "weights": kind if is_validated else None,
        **{k: v for k, v in result.columns(kind).items() if is_validated or k.startswith("train_")},
    }


def _value_columns(columns: Sequence[str], values: Values) -> Values:
    """Hyperparameters as columns. A name that the table already uses gets the prefix `value_`."""
    return {f"value_{k}" if k in columns and k != "lr" else k: v for k, v in values.items()}
