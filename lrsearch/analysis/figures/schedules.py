"""The values that the winning lineage trained with, one panel for each hyperparameter."""

from dataclasses import dataclass
from typing import Any

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from lrsearch.analysis import winners
from lrsearch.analysis.figures import style
from lrsearch.store.reader import StoredRun

_SAMPLES = 400


@dataclass(frozen=True)
class Schedules:
    """`searched` maps each hyperparameter to its (first epoch, value) pairs."""

    searched: dict[str, list[tuple[float, Any]]]
    optimizer_lr: list[tuple[float, float]]


def compute(run: StoredRun) -> Schedules:
    clock, path = run.info.clock, winners.lineage(run)
    per_epoch, stride = clock.steps_per_epoch, max(1, clock.total // _SAMPLES)
    searched: dict[str, list[tuple[float, Any]]] = {}
    rates = []
    for round, outcome in path:
        branch, end = outcome.branch, min(round.end, clock.total)
        for name, value in branch.values.items():
            searched.setdefault(name, []).append((round.start / per_epoch, value))
        for step in dict.fromkeys([*range(max(0, round.start), end, stride), end - 1]):
            rates.append((step / per_epoch, branch.lr * clock.factor(step, branch.ramp)))
    for steps in searched.values():
        steps.append((path[-1][0].end / per_epoch, steps[-1][1]))
    return Schedules(searched, rates)


def draw(run: StoredRun) -> go.Figure:
    schedules = compute(run)
    count = max(1, len(schedules.searched))
    figure = make_subplots(rows=count, shared_xaxes=True, vertical_spacing=0.18 / count)
    for row, (name, steps) in enumerate(schedules.searched.items(), start=1):
        values, axis = _on_an_axis([value for _, value in steps])
        figure.add_scatter(
            x=[epoch for epoch, _ in steps],
            y=values,
            mode="lines",
            line={"color": style.BLUE, "width": 3, "shape": "hv"},
            name="searched",
            showlegend=row == 1,
            hoverinfo="x+y",
            row=row,
            col=1,
        )
        if name == "lr" and not run.info.clock.envelope.is_flat:
            figure.add_scatter(
                **style.joined([schedules.optimizer_lr]),
                mode="lines",
                line={"color": style.ORANGE, "width": 2, "dash": "dot"},
                name="used by the optimizer (searched x envelope)",
                hoverinfo="x+y",
                row=row,
                col=1,
            )
            # The envelope ends at zero, which a log axis cannot show.
            if max(values) < 100 * min(values):
                axis = {"type": "linear", "rangemode": "tozero"}
        figure.update_yaxes(title=style.label(name), row=row, **axis)
    figure.update_xaxes(showgrid=False).update_xaxes(title="epoch", row=count)
    return style.themed(figure, 160 + 150 * count)


def _on_an_axis(values: list[Any]) -> tuple[list[Any], dict[str, Any]]:
    if all(isinstance(value, int | float) and not isinstance(value, bool) for value in values):
        if len(set(values)) == 1 and values[0] > 0:  # Plotly would show it between -1 and 1
            return values, {"type": "linear", "range": [0, 1.2 * values[0]]}
        return values, style.score_axis(values)
    return [style.label(value) for value in values], {"type": "category"}
