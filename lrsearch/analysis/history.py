"""A run as rows: one per branch per epoch, or part of one."""

from collections.abc import Iterator, Sequence
from typing import Any

from lrsearch.core.lineage import ancestry, last_winner
from lrsearch.core.records import EvalResult, Outcome, Round, RunInfo

LEADING_COLUMNS = (
    *("round", "epoch", "step", "phase", "branch", "parent", "gamma", "lr", "state", "lineage"),
    *("optimizer_lr", "weights", "score", "train_loss", "valid_loss"),
)


def history_rows(info: RunInfo, rounds: Sequence[Round]) -> Iterator[dict[str, Any]]:
    """Where several kinds of weights were validated, a row shows the best and names it.

    Scores on a part of the validation data, by which branches are pruned, are in `score` alone.
    """
    lineage = {branch for _, branch in ancestry(rounds, last_winner(rounds))}
    for round in rounds:
        readings: dict[int, list[EvalResult]] = {
            outcome.branch.id: [] for outcome in round.outcomes
        }
        for reading in round.readings:
            readings[reading.branch].append(reading)
        rows = []
        for outcome in round.outcomes:
            *earlier, last = readings[outcome.branch.id] or [
                EvalResult(outcome.branch.id, round.start)
            ]
            own = [_row(info, round, outcome, r) for r in (*earlier, last) if r.closes or r is last]
            own[-1]["score"] = outcome.score
            rows += [row | {"lineage": outcome.branch.id in lineage} for row in own]
        yield from sorted(rows, key=lambda row: row["epoch"])


def _row(info: RunInfo, round: Round, outcome: Outcome, reading: EvalResult) -> dict[str, Any]:
    branch = outcome.branch
    kind, _ = info.objective.best_of(reading) or ("raw", None)
    is_validated = kind in reading.valid and not reading.partial and reading.step > 0
    columns = reading.columns(kind)
    values = {
        f"value_{k}" if k in LEADING_COLUMNS and k != "lr" else k: v
        for k, v in branch.values.items()
    }
    return {
        "round": round.index,
        "epoch": info.clock.epoch_of(max(reading.step, round.start + 1)),
        "step": reading.step,
        "phase": round.phase,
        "branch": branch.id,
        "parent": branch.parent,
        "gamma": branch.gamma,
        "state": outcome.state,
        "optimizer_lr": reading.rates[0] if reading.rates else None,
        "weights": kind if is_validated else None,
        **{name: v for name, v in columns.items() if is_validated or name.startswith("train_")},
        **values,
    }
