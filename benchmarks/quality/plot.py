"""Each method's test loss against its cost."""

import itertools
from pathlib import Path

import pandas as pd

from benchmarks.quality.methods import METHOD_GROUPS, METHODS
from benchmarks.quality.report import mean_cost, over_tasks


def plot(results: pd.DataFrame, path: Path) -> None:
    """Bars span the seeds. A method that runs on only some tasks has a hollow marker."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.4), layout="constrained")
    axes = figure.subplots()
    markers = itertools.cycle("osv^<>DPX*phd8")
    for method, rows in results.groupby("method", sort=False):
        name, cost = rows.name.iloc[0], mean_cost(rows)
        colour = "#0072B2" if name in METHOD_GROUPS["lrsearch"] else "#555555"
        style = {"color": colour, "fillstyle": "none" if METHODS[name].needs_space else "full"}
        seeds = [over_tasks(own, "ratio") for _, own in rows.groupby("seed")]
        axes.vlines(cost, min(seeds), max(seeds), color=colour, linewidth=1)
        axes.plot(cost, over_tasks(rows, "ratio"), next(markers), ms=8, label=method, **style)
    axes.axhline(1, color="#999999", linestyle="--", linewidth=1)
    axes.set(xscale="log", yscale="log", xlabel="cost, in full runs")
    axes.set_ylabel("test loss / oracle's (lower is better)")
    costs = [1, 2, 4, 8, 16, 32]
    axes.set_xticks(costs, labels=map(str, costs))
    low, high = axes.get_ylim()
    ticks = [tick for tick in (0.8, 0.9, 0.95, 1, 1.1, 1.25, 1.5, 2, 3) if low <= tick <= high]
    axes.set_yticks(ticks, labels=[f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside right upper")
    figure.savefig(path, dpi=130)
