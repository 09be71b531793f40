"""The tables. A ratio is a test loss over that of a peer with the same task and seed."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.quality.cells import Cache, Cell
from benchmarks.quality.methods import METHODS
from benchmarks.quality.outcomes import Outcome
from benchmarks.quality.tasks import PROBLEMS, TASK_GROUPS

_WORST = 10.0
"""A run that gave no model, or one worse than this ratio, counts as this."""
_FAILED = 1.3
"""A run above this ratio to the oracle has failed. On every task, the untrained model is above."""

_TARGETS: dict[tuple[str, str], dict[str, float]] = {
    ("default", "long"): {"mean": 1.0, "worst run": 1.08, "cost": 1.4, "CPU time": 1.7},
    ("default", "short"): {"mean": 1.0, "worst run": _FAILED, "cost": 2},
    ("per-epoch", "all"): {"mean": 1.01, "cost": 2.2},
    ("optimizer-auto", "all"): {"mean": 0.91, "cost": 2},
    ("space-4d-8", "all"): {"mean": 1.0, "cost": 8},
}
"""Upper limits, by method and group of tasks. The ratios are to each method's rival."""


def _ratio(outcome: Outcome, peer: Outcome) -> float:
    ratio = outcome.test_loss / peer.test_loss
    return min(ratio, _WORST) if math.isfinite(ratio) else _WORST


def _brief(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_brief, value if any(v != value[0] for v in value) else value[:1]))
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def line(cell: Cell, outcome: Outcome, cache: Cache) -> str:
    """A cell that has just ended."""
    ratios = [
        f"{_ratio(outcome, cache.outcome(cell.of(peer))):.3f} of {peer}"
        for peer in dict.fromkeys(["oracle", METHODS[cell.method].rival])
    ]
    time = outcome.cpu_seconds / cache.plain_run(cell).cpu_seconds
    rate = cache.outcome(cell.of("oracle")).chosen["lr"]
    chosen = "; ".join(f"{name} {_brief(value)}" for name, value in outcome.chosen.items())
    return (
        f"{cell.label}  {cell.task:<13} seed {cell.seed}  {cell.start:>4g}x  {', '.join(ratios)}  "
        f"cost {outcome.cost:.2f}  CPU {time:.1f}  (oracle lr {rate:.3g})  {chosen}"
    )


def results(
    cache: Cache, tasks: Sequence[str], seeds: Sequence[int], starts: Sequence[float] | None
) -> pd.DataFrame:
    """A row for each finished cell, in the order of the methods and the tasks."""
    finished, rows = cache.finished(), []
    for cell in sorted(finished, key=lambda each: list(METHODS).index(each.method)):
        outcome, method = finished[cell], METHODS[cell.method]
        other_start = starts and method.starts and cell.start not in starts
        if cell.task not in tasks or cell.seed not in seeds or other_start:
            continue
        unit, problem = cache.plain_run(cell), PROBLEMS[cell.task]
        rows.append(
            {
                "method": cell.label,
                "name": cell.method,
                "task": cell.task,
                "seed": cell.seed,
                "start": cell.start,
                "held_out": problem.held_out,
                "test_loss": outcome.test_loss,
                "ratio": _ratio(outcome, finished[cell.of("oracle")]),
                "to_rival": _ratio(outcome, finished[cell.of(method.rival)]),
                "cost": outcome.cost,
                "cpu": outcome.cpu_seconds / unit.cpu_seconds,
                "oracle_lr": finished[cell.of("oracle")].chosen["lr"],
                "unit_seconds": unit.cpu_seconds,
            }
        )
    return pd.DataFrame(rows)


def geometric(values: pd.Series) -> float:
    return float(np.exp(np.log(values).mean()))


def over_tasks(rows: pd.DataFrame, column: str) -> float:
    """The geometric mean in which each task counts alike, however many runs it has."""
    return geometric(rows.groupby("task")[column].agg(geometric).astype(float))


def mean_cost(rows: pd.DataFrame) -> float:
    return rows.groupby("task").cost.mean().mean()


def _by_method(rows: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    return iter(rows.groupby("method", sort=False))


def _overview(results: pd.DataFrame) -> Iterator[dict[str, Any]]:
    for group in ("long", "short"):
        for method, rows in _by_method(results[results.task.isin(TASK_GROUPS[group])]):
            yield {
                "runs": group,
                "method": method,
                "cost": f"{mean_cost(rows):.2f}",
                "CPU time": f"{over_tasks(rows, 'cpu'):.1f}",
                "development": over_tasks(rows[~rows.held_out], "ratio"),
                "held out": over_tasks(rows[rows.held_out], "ratio"),
                "worst run": rows.ratio.max(),
                "failed": f"{(rows.ratio > _FAILED).sum()} of {len(rows)}",
            }


def _figures(rows: pd.DataFrame) -> dict[str, float]:
    return {
        "mean": over_tasks(rows, "to_rival"),
        "worst run": rows.to_rival.max(),
        "cost": mean_cost(rows),
        "CPU time": over_tasks(rows, "cpu"),
    }


def _targets(results: pd.DataFrame) -> Iterator[dict[str, Any]]:
    for (method, group), limits in _TARGETS.items():
        rows = results[(results.method == method) & results.task.isin(TASK_GROUPS[group])]
        if rows.empty:
            continue
        parts = {"development": rows[~rows.held_out], "held out": rows[rows.held_out]}
        figures = {part: _figures(own) for part, own in parts.items()}
        for figure, limit in limits.items():
            values = {part: own[figure] for part, own in figures.items()}
            yield {
                "method": method,
                "runs": group,
                "against": METHODS[method].rival,
                "figure": figure,
                "target": f"{limit:.2f}",
                **values,
                "met": "no" if any(round(value, 3) > limit for value in values.values()) else "yes",
            }


def _by_task(results: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Held-out tasks are starred."""
    for task, problem in PROBLEMS.items():
        if not (rows := results[results.task == task]).empty:
            yield task + "*" * problem.held_out, rows


def _ratios(results: pd.DataFrame) -> Iterator[dict[str, Any]]:
    others = results[results.name != "oracle"]
    blank = dict.fromkeys(others.method, math.nan)
    for task, rows in _by_task(others):
        yield {"task": task} | blank | {m: geometric(own.ratio) for m, own in _by_method(rows)}


def _starts(results: pd.DataFrame) -> Iterator[dict[str, Any]]:
    for method, rows in _by_method(results):
        if rows.start.nunique() > 1:
            by_start = {
                f"from {s:g}x": over_tasks(own, "ratio") for s, own in rows.groupby("start")
            }
            yield {"method": method} | by_start


def _oracles(results: pd.DataFrame) -> Iterator[dict[str, Any]]:
    for task, rows in _by_task(results[results.name == "oracle"]):
        spread = np.log(rows.test_loss).std()
        yield {
            "task": task,
            "the oracle's rates": ", ".join(map(_brief, rows.oracle_lr)),
            "test loss": f"{geometric(rows.test_loss):.4g}",
            "spread": "" if math.isnan(spread) else f"{spread:.1%}",
            "CPU seconds a run": f"{rows.unit_seconds.median():.1f}",
        }


def tables(results: pd.DataFrame) -> str:
    parts = (_oracles, _ratios, _starts, _overview, _targets)
    frames = (pd.DataFrame(part(results)) for part in parts)
    return "\n\n".join(_markdown(frame) for frame in frames if not frame.empty)


def _markdown(table: pd.DataFrame) -> str:
    def text(value: Any) -> str:
        return "" if pd.isna(value) else f"{value:.3f}" if isinstance(value, float) else str(value)

    rows = [table.columns, ["---"] * table.shape[1], *table.itertuples(index=False)]
    return "\n".join(f"| {' | '.join(map(text, row))} |" for row in rows)
