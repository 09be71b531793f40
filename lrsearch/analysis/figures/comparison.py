"""Several runs: the best value so far against the training spent, and the rates that they used."""

import itertools
from collections.abc import Mapping

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from lrsearch.analysis import winners
from lrsearch.analysis.figures import schedules, style
from lrsearch.store.reader import StoredRun


def best_so_far(run: StoredRun) -> list[tuple[float, float]]:
    """(cost in epochs, value) for each new best, then a last point at the run's total cost."""
    objective, per_epoch = run.info.objective, run.info.clock.steps_per_epoch
    points: list[tuple[float, float]] = []
    before = 0
    for round in run.rounds:
        reached: dict[int, int] = {}
        # Siblings train side by side, so a score's cost includes their steps up to that point.
        for _, together in itertools.groupby(round.readings, lambda result: result.step):
            results = list(together)
            reached |= {result.branch: result.step - round.start for result in results}
            values = [best[1] for result in results if (best := objective.best_of(result))]
            so_far = [value for _, value in points[-1:]]
            if values and [best_value := min(so_far + values, key=objective.badness)] != so_far:
                points.append(((before + sum(reached.values())) / per_epoch, best_value))
        before += round.steps
    return [*points, (before / per_epoch, points[-1][1])] if points else []


def draw(runs: Mapping[str, StoredRun]) -> go.Figure:
    figure = make_subplots(cols=2, column_widths=[0.58, 0.42], horizontal_spacing=0.1)
    values = []
    lines = style.lines()
    for place, ((name, run), (colour, dash)) in enumerate(zip(runs.items(), lines, strict=False)):
        points = best_so_far(run) if winners.is_validated(run) else []
        rates = schedules.compute(run).optimizer_lr
        values += [value for _, value in points]
        for col, line, shape in ((1, points, "hv"), (2, rates, "linear")):
            figure.add_scatter(
                **style.joined([line]),
                mode="lines",
                line={"color": colour, "dash": dash, "width": 2.5, "shape": shape},
                name=style.label(name),
                legendgroup=str(place),
                showlegend=col == 2,
                hoverinfo="x+y+name",
                hoverlabel_namelength=-1,
                row=1,
                col=col,
            )
    monitor = style.label(max(runs.values(), key=winners.is_validated).info.objective.monitor)
    figure.update_xaxes(title="cost in epochs, over all branches", rangemode="tozero", col=1)
    figure.update_yaxes(title=f"best {monitor} so far", col=1, **style.score_axis(values))
    figure.update_xaxes(title="epoch", col=2)
    figure.update_yaxes(title="the optimizer's rate", col=2, type="log", tickformat="~e", dtick=1)
    return style.themed(figure.update_xaxes(showgrid=False), 420)
