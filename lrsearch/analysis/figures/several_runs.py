"""Several runs: the best value so far against the training spent, and the rates that they used."""

import itertools
from collections.abc import Mapping

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from lrsearch.analysis import winners
from lrsearch.analysis.figures import style
from lrsearch.analysis.figures.value_paths import optimizer_rates
from lrsearch.core.words import score_name
from lrsearch.store.reader import StoredRun


def best_so_far(run: StoredRun) -> style.Line:
    """(cost in epochs, value) for each new best, then a last point at the run's total cost."""
    objective, per_epoch = run.info.objective, run.clock.steps_per_epoch
    points: style.Line = []
    before = 0
    for round in run.rounds:
        reached: dict[int, int] = {}
        # Branches train side by side, so a score's cost includes the others' steps up to there.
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
    figure, values = make_subplots(cols=2, column_widths=[0.58, 0.42], horizontal_spacing=0.1), []
    for (name, run), look in zip(runs.items(), style.line_styles(), strict=False):
        points = best_so_far(run) if winners.is_validated(run) and not run.info.script else []
        values += [value for _, value in points]
        for col, line, shape in ((1, points, "hv"), (2, optimizer_rates(run), "linear")):
            shown = {"line": look | {"shape": shape}, "name": style.label(name), "mode": "lines"}
            figure.add_scatter(**style.as_one_trace([line]), **shown, row=1, col=col)
    info = max(runs.values(), key=winners.is_validated).info
    monitor = style.label(score_name(info, info.objective.monitor))
    figure.update_xaxes(title="cost in epochs, over all branches", rangemode="tozero", col=1)
    figure.update_yaxes(title=f"best {monitor} so far", col=1, **style.axis_for(values))
    figure.update_xaxes(title="epoch", col=2)
    figure.update_yaxes(title="the optimizer's rate", col=2, type="log", tickformat="~e", dtick=1)
    return style.finished(figure, 420)
