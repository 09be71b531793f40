"""The values that the winning path trained with, in one panel for each hyperparameter."""

from collections.abc import Sequence

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from lrsearch.analysis import winners
from lrsearch.analysis.best import Stretch, best_recipe, paths_of
from lrsearch.analysis.figures import style
from lrsearch.analysis.figures.style import Line, Scale
from lrsearch.core.errors import InputError
from lrsearch.core.lineage import schedule_of
from lrsearch.store.reader import StoredRun

_SAMPLES = 400


def optimizer_rates(run: StoredRun) -> Line:
    """The rate along the winning path, with its warm-up and decay."""
    clock, stride = run.info.clock, max(1, run.clock.total // _SAMPLES)
    rates = []
    for segment in schedule_of(clock, run.rounds).segments:
        end, lr = min(segment.end, clock.total), segment.values["lr"]
        for step in dict.fromkeys([*range(max(0, segment.start), end, stride), end - 1]):
            rates.append((step / clock.steps_per_epoch, lr * clock.factor(step, segment.ramp)))
    return rates


def draw(run: StoredRun) -> go.Figure:
    if not (paths := paths_of(schedule_of(run.info.clock, run.rounds))):
        raise InputError(f"{run.folder} has no finished round of training, so it has no schedule.")
    to_best = paths_of(recipe) if (recipe := best_recipe(run)) else {}
    is_aside = bool(to_best) and run.marks["best"].branch not in winners.lineage_ids(run)
    figure = make_subplots(rows=len(paths), shared_xaxes=True, vertical_spacing=0.18 / len(paths))
    for row, (name, path) in enumerate(paths.items(), start=1):
        best = to_best.get(name, [])
        values = [stretch["value"] for stretch in (*path, *best)]
        # The rates that were tried span too much to show the path among them.
        scale = Scale(name, values if name == "lr" else [*winners.tried(run, name), *values])
        traces, axis = [_steps(path, scale, style.WINNING, style.BLUE, "solid")], scale.axis()
        if best and is_aside:
            traces.append(_steps(best, scale, "to the best weights", style.GREEN, "dash"))
        traces += [style.star(last["end_epoch"], scale.place(last["value"])) for last in best[-1:]]
        if name == "lr" and not run.info.clock.envelope.is_flat:
            used, line = style.as_one_trace([optimizer_rates(run)]), {"color": style.ORANGE}
            traces.append(
                go.Scatter(**used, mode="lines", line=line, name="with warm-up and decay")
            )
            if max(values) < 100 * min(values):  # the decay ends at zero, which has no logarithm
                axis = {"title": name, "rangemode": "tozero"}
        figure.add_traces(traces, rows=row, cols=1).update_yaxes(**axis, row=row)
    figure.update_xaxes(title="epoch", row=len(paths))
    return style.finished(figure, 160 + 130 * len(paths))


def _steps(path: Sequence[Stretch], scale: Scale, name: str, colour: str, dash: str) -> go.Scatter:
    return go.Scatter(
        x=[*(stretch["start_epoch"] for stretch in path), path[-1]["end_epoch"]],
        y=[scale.place(stretch["value"]) for stretch in (*path, path[-1])],
        mode="lines",
        line={"color": colour, "dash": dash, "width": 3, "shape": "hv"},
        name=name,
    )
