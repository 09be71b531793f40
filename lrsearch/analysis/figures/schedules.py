"""The values that the winning lineage trained with, one panel for each hyperparameter."""

from collections.abc import Sequence
from dataclasses import dataclass

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from lrsearch.analysis import winners
from lrsearch.analysis.best import Stretch, best_recipe, paths_of
from lrsearch.analysis.figures import style
from lrsearch.analysis.figures.scales import Scale
from lrsearch.core.lineage import recipe_of
from lrsearch.store.reader import StoredRun

_SAMPLES = 400


@dataclass(frozen=True)
class Schedules:
    """The path of each hyperparameter along the winning lineage, and to the `best` weights."""

    searched: dict[str, list[Stretch]]
    best: dict[str, list[Stretch]]
    optimizer_lr: list[tuple[float, float]]


def compute(run: StoredRun) -> Schedules:
    clock, recipe = run.info.clock, recipe_of(run.info.clock, run.rounds)
    per_epoch, stride = clock.steps_per_epoch, max(1, run.clock.total // _SAMPLES)
    rates = []
    for segment in recipe.segments:
        end, lr = min(segment.end, clock.total), segment.values["lr"]
        for step in dict.fromkeys([*range(max(0, segment.start), end, stride), end - 1]):
            rates.append((step / per_epoch, lr * clock.factor(step, segment.ramp)))
    best = best_recipe(run)
    return Schedules(paths_of(recipe), paths_of(best) if best else {}, rates)


def draw(run: StoredRun) -> go.Figure:
    schedules = compute(run)
    count = max(1, len(schedules.searched))
    figure = make_subplots(rows=count, shared_xaxes=True, vertical_spacing=0.18 / count)
    ref = run.marks.get("best")
    is_aside = ref is not None and ref.branch not in winners.lineage_ids(run)
    for row, (name, path) in enumerate(schedules.searched.items(), start=1):
        best, cell = schedules.best.get(name, []), {"row": row, "col": 1}
        values = [stretch["value"] for stretch in (*path, *best)]
        # The rates that were tried span too much to show the path among them.
        scale = Scale.of(name, values if name == "lr" else [*winners.tried(run, name), *values])
        figure.add_trace(_steps(path, scale, style.WINNING, style.BLUE, 3), **cell)
        if best and is_aside:
            aside = _steps(best, scale, "to the best weights", style.GREEN, 2)
            figure.add_trace(aside.update(line_dash="dash"), **cell)
        for last in best[-1:]:
            figure.add_trace(style.star(last["end_epoch"], scale.place(last["value"])), **cell)
        axis = scale.axis()
        if name == "lr" and not run.info.clock.envelope.is_flat:
            figure.add_scatter(
                **style.joined([schedules.optimizer_lr]),
                mode="lines",
                line={"color": style.ORANGE, "width": 2, "dash": "dot"},
                name="used by the optimizer (searched x envelope)",
                hoverinfo="x+y",
                **cell,
            )
            # The envelope ends at zero, which a log axis cannot show.
            is_narrow = max(values) < 100 * min(values)
            axis = (
                {"type": "linear", "rangemode": "tozero"} if is_narrow else style.log_axis(values)
            )
        figure.update_yaxes(title=style.label(name), **axis, **cell)
    figure.update_xaxes(showgrid=False).update_xaxes(title="epoch", row=count)
    return style.themed(style.named_once(figure), 160 + 150 * count)


def _steps(path: Sequence[Stretch], scale: Scale, name: str, colour: str, width: int) -> go.Scatter:
    return go.Scatter(
        x=[*(stretch["start_epoch"] for stretch in path), path[-1]["end_epoch"]],
        y=[scale.place(stretch["value"]) for stretch in (*path, path[-1])],
        mode="lines",
        line={"color": colour, "width": width, "shape": "hv"},
        name=name,
        legendgroup=name,
        hoverinfo="x+y",
    )
