"""Learning curves: the winning lineage over its faded siblings."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import plotly.graph_objects as go

from lrsearch.analysis import winners
from lrsearch.analysis.figures import style
from lrsearch.core.errors import InputError, did_you_mean
from lrsearch.core.words import printable
from lrsearch.store.reader import StoredRun

Line = list[tuple[float, float]]


@dataclass(frozen=True)
class Curves:
    """Points are an epoch and a value. A sibling's line starts where its parent's ended."""

    column: str
    winner: Line
    siblings: dict[int, Line]


def columns(run: StoredRun) -> list[str]:
    """The columns that have a curve, the monitor first."""
    results = [result for round in run.rounds for result in round.readings]
    valid = (f"valid_{name}" for r in results for scores in r.valid.values() for name in scores)
    train = (f"train_{name}" for r in results for name in r.train)
    return list(dict.fromkeys([run.info.objective.monitor, *valid, *train]))


def column_for(run: StoredRun, metric: str | None) -> str:
    """The column that a name such as "accuracy" stands for; by default the monitor."""
    known = columns(run)
    wanted = known[:1] if metric is None else (metric, f"valid_{metric}")
    if not (column := next((name for name in wanted if name in known), None)):
        raise InputError(printable(f"The run has no {metric!r}{did_you_mean(metric, known)}"))
    return column


def by_branch(run: StoredRun, column: str, partial: bool = False) -> dict[int | None, Line]:
    """Each branch's own points: on all the validation data, or else on a `partial` share of it."""
    own: dict[int | None, Line] = defaultdict(list)
    for result in (r for round in run.rounds if round.phase == "train" for r in round.readings):
        if result.partial == partial or column.startswith("train_"):
            best = run.info.objective.best_of(replace(result, partial=False) if partial else result)
            is_complete = result.closes if column.startswith("train_") else best is not None
            value = result.columns(best[0] if best else "raw").get(column)
            if is_complete and value is not None:
                own[result.branch].append((result.step / run.info.clock.steps_per_epoch, value))
    return own


def compute(run: StoredRun, metric: str | None = None) -> Curves:
    column = column_for(run, metric)
    own, trained = by_branch(run, column), [r for r in run.rounds if r.phase == "train"]
    lineage = dict.fromkeys(winners.lineage_ids(run))
    branches = (outcome.branch for round in trained for outcome in round.outcomes)
    siblings = {
        b.id: own[b.parent][-1:] + own[b.id] for b in branches if b.id not in lineage and own[b.id]
    }
    return Curves(column, [point for id in lineage for point in own[id]], siblings)


def draw(run: StoredRun, metric: str | None = None) -> go.Figure:
    curves, figure = compute(run, metric), go.Figure()
    is_crowded = len(curves.siblings) > 100
    if curves.siblings:
        names = [id for id, line in curves.siblings.items() for _ in range(len(line) + 1)]
        figure.add_scatter(
            **style.joined(curves.siblings.values()),
            mode="lines" if is_crowded else "lines+markers",
            line={"color": style.GREY, "width": 0.8 if is_crowded else 1.3},
            marker_size=5,
            opacity=0.6,
            name="siblings",
            customdata=np.array(names),
            hovertemplate="branch %{customdata}<br>epoch %{x:.4~g}: %{y:.4~g}<extra></extra>",
        )
    figure.add_scatter(
        **style.joined([curves.winner]),
        mode="lines" if len(curves.winner) > 60 else "lines+markers",
        line={"color": style.BLUE, "width": 3},
        marker_size=7,
        name=style.WINNING,
        legendrank=1,
        hovertemplate="epoch %{x:.4~g}: %{y:.4~g}<extra></extra>",
    )
    figure.update_xaxes(title="epoch", rangemode="tozero", showgrid=False)
    figure.update_yaxes(title=style.label(curves.column), **_y_axis(curves))
    return style.themed(figure.update_layout(showlegend=True), 380)


def _y_axis(curves: Curves) -> dict[str, Any]:
    """Fit the axis to the winner, so that a sibling that blew up does not flatten its curve."""
    values = [value for _, value in curves.winner]
    others = [value for line in curves.siblings.values() for _, value in line]
    if len(set(values)) < 2:
        return style.score_axis([*values, *others])
    axis = style.score_axis(values)
    if axis["type"] == "log":
        values, others = ([math.log10(v) for v in part if v > 0] for part in (values, others))
    low, high = min(values), max(values)
    reach = (high - low) / 2
    shown = [*values, *(value for value in others if low - reach <= value <= high + reach)]
    return axis | {"range": [min(shown) - reach / 10, max(shown) + reach / 10]}
