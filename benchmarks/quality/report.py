"""The table and the plot."""

from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.quality.methods import UNIT
from benchmarks.quality.tasks import PROBLEMS

_WORST = 10.0
"""A run that diverged, or ended worse than this many times the oracle's loss, counts as this."""


def with_ratios(cells: pd.DataFrame) -> pd.DataFrame:
    """Each test loss over that of the oracle with the same task and seed."""
    oracle = cells[cells.method == "oracle"].set_index(["task", "seed"]).test_loss.rename("oracle")
    cells = cells.join(oracle, on=["task", "seed"])
    return cells.assign(ratio=(cells.test_loss / cells.oracle).clip(upper=_WORST))


def _geometric(ratios: pd.Series) -> float:
    return float(np.exp(np.log(ratios).mean()))


def overview(cells: pd.DataFrame, timed: pd.DataFrame) -> pd.DataFrame:
    """A row per method. Its time is in units of one of the oracle's runs."""
    by_task = cells.groupby(["method", "task"], sort=False).ratio.agg(_geometric).unstack()
    held_out = [name for name in by_task if PROBLEMS[name].held_out]
    unit = timed[timed.method == UNIT].set_index("task").seconds
    time = (timed.seconds / timed.task.map(unit)).groupby(timed.method).agg(_geometric)
    columns = {
        "cost": cells.groupby(["method", "task"]).cost.mean().groupby("method").mean(),
        "wall time": time,
        "all": by_task.apply(_geometric, axis=1),
        "chosen on": by_task.drop(columns=held_out).apply(_geometric, axis=1),
        "held out": by_task[held_out].apply(_geometric, axis=1),
    }
    return pd.DataFrame(columns).reindex(cells.method.unique())


def tables(cells: pd.DataFrame, timed: pd.DataFrame) -> str:
    def with_spread(ratios: pd.Series) -> str:
        return f"{_geometric(ratios):.3f} ± {np.log(ratios).std():.3f}"

    def pivot(rows: pd.DataFrame, index: str) -> pd.DataFrame:
        table = rows.groupby([index, "task"]).ratio.agg(with_spread).unstack()
        return table.reindex(index=rows[index].unique(), columns=rows.task.unique())

    digits = {"cost": "{:.2f}", "wall time": "{:.1f}"}
    first = overview(cells, timed).apply(lambda c: c.map(digits.get(c.name, "{:.3f}").format))
    by_method = pivot(cells[cells.method != "oracle"], "method")
    losses = cells[cells.method == "oracle"].groupby("task").test_loss.mean()
    by_method.loc["the oracle's test loss"] = losses.map("{:.4g}".format)
    by_start = pivot(cells[cells.method == "lookahead"], "start").rename(index="{:g}x".format)
    return "\n\n".join(map(_markdown, (first, by_method, by_start)))


def _markdown(table: pd.DataFrame) -> str:
    rows = [[table.index.name or "method", *table.columns], ["---"] * (table.shape[1] + 1)]
    rows += [[name, *values] for name, *values in table.itertuples()]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows).replace("| nan |", "| |")


def plot(cells: pd.DataFrame, timed: pd.DataFrame, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4.4), layout="constrained")
    axes = figure.subplots()
    for marker, (name, row) in zip("o*sv^<>DPX", overview(cells, timed).iterrows(), strict=False):
        by_task = cells[cells.method == name].groupby(["seed", "task"]).ratio.agg(_geometric)
        seeds = by_task.unstack().dropna().apply(_geometric, axis=1)
        colour = "#0072B2" if str(name).startswith("lookahead") else "#555555"
        axes.vlines(row["cost"], seeds.min(), seeds.max(), color=colour, linewidth=1)
        axes.plot(row["cost"], row["all"], marker, color=colour, markersize=8, label=name)
    axes.axhline(1, color="#999999", linestyle="--", linewidth=1)
    axes.set(xscale="log", yscale="log", xlabel="cost, in full runs")
    axes.set_ylabel("test loss / oracle's (lower is better)")
    axes.set_xticks([1, 2, 3, 4, 8, 13], labels=["1", "2", "3", "4", "8", "13"])
    ticks = [tick for tick in (0.95, 1, 1.1, 1.25, 1.5, 2, 3) if tick < axes.get_ylim()[1]]
    axes.set_yticks(ticks, labels=[f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(path, dpi=130)
