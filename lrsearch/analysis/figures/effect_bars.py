"""What mattered: a bar for each value that was tried in place of another, with its noise."""

import statistics

import plotly.graph_objects as go

from lrsearch.analysis.effects import by_dimension, measure_effects, measured_by, when
from lrsearch.analysis.figures import style
from lrsearch.core.errors import InputError
from lrsearch.core.words import brief, score_name
from lrsearch.store.reader import StoredRun

_MOST_ROUNDS, _MOST_MOVES = 3, 6
_COLOURS = {"clearly better": style.BLUE, "clearly worse": style.VERMILION, "unclear": style.GREY}


def draw(run: StoredRun) -> go.Figure:
    objective, figure = measured_by(run), go.Figure()
    shown = [
        effect
        for rounds in by_dimension(measure_effects(run)).values()
        for moves in style.thinned(rounds, _MOST_ROUNDS)
        for effect in style.thinned(moves, _MOST_MOVES)
    ]
    if not shown:
        raise InputError(f"{run.folder} has no round in which the effect of one value can be told.")
    sides = [
        "clearly worse" if objective.badness(e.effect) > 0 else "clearly better" for e in shown
    ]
    kinds = [side if e.is_clear else "unclear" for e, side in zip(shown, sides, strict=True)]
    for kind, colour in _COLOURS.items():
        if rows := [row for row, own in enumerate(kinds) if own == kind]:
            figure.add_bar(
                x=[shown[row].effect for row in rows],
                y=rows,
                error_x={"array": [2 * (shown[row].noise or 0) for row in rows], "thickness": 1.2},
                orientation="h",
                width=0.6,
                marker_color=colour,
                name=kind,
                hovertemplate="%{x:+.3~g}<extra></extra>",
            )
    names = [
        f"{e.dimension} {brief(e.value, 3)} in place of {brief(e.reference, 3)}, {when(run, e)}"
        for e in shown
    ]
    figure.update_yaxes(tickvals=list(range(len(shown))), ticktext=list(map(style.label, names)))
    figure.update_yaxes(autorange="reversed", showgrid=False)
    title = f"change in {style.label(score_name(run.info, objective.monitor))}"
    # One value that blew up must not flatten the other bars, so its own may run off the figure.
    reaches = [abs(effect.effect) + 2 * (effect.noise or 0) for effect in shown]
    limit = 5 * statistics.median(reaches) or None
    figure.update_xaxes(autorangeoptions={"clipmin": limit and -limit, "clipmax": limit})
    figure.update_xaxes(title=title, showgrid=True, zeroline=True, zerolinecolor=style.INK)
    return style.finished(figure, 110 + 30 * len(shown))
