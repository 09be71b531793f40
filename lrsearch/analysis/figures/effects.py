"""What mattered: the dimensions ranked by their effect, then a panel of the moves of each."""

import math
from collections.abc import Sequence

import plotly.graph_objects as go
from plotly.colors import sample_colorscale
from plotly.subplots import make_subplots

from lrsearch.analysis.effects import Effect, Importance, importances, measured_by
from lrsearch.analysis.figures import style
from lrsearch.analysis.figures.scales import Scale
from lrsearch.core.errors import InputError
from lrsearch.core.words import brief, counted
from lrsearch.store.reader import StoredRun

_MAX_COLUMNS = 3
_MAX_ROUNDS = 6
_PANEL_HEIGHT, _GAP = 190, 85


def draw(run: StoredRun, found: Sequence[Effect]) -> go.Figure:
    if not found:
        raise InputError(f"{run.folder} has no fork in which the effect of one value can be told.")
    ranked, column = importances(found), style.label(measured_by(run).monitor)
    across = min(_MAX_COLUMNS, len(ranked))
    down = math.ceil(len(ranked) / across)
    cells: list[dict[str, int] | None] = [
        {} if place < len(ranked) else None for place in range(across * down)
    ]
    heights = [12 + 32 * len(ranked), *[_PANEL_HEIGHT] * down]
    inner = sum(heights) + _GAP * down
    figure = make_subplots(
        rows=1 + down,
        cols=across,
        specs=[
            [{"colspan": across}, *[None] * (across - 1)],
            *(cells[start : start + across] for start in range(0, len(cells), across)),
        ],
        row_heights=heights,
        horizontal_spacing=0.08,
        vertical_spacing=_GAP / inner,
    )
    _draw_ranking(figure, ranked, column)
    shown = {each.dimension: _rounds_of(each.dimension, found) for each in ranked}
    numbers = sorted({number for rounds in shown.values() for number in rounds})
    shades = sample_colorscale("Viridis", [0.85 * n / len(numbers) for n in range(len(numbers))])
    colours = dict(zip(numbers, shades, strict=True))
    for place, (name, rounds) in enumerate(shown.items()):
        cell = {"row": place // across + 2, "col": place % across + 1}
        moves = [effect for own in rounds.values() for effect in own]
        scale = Scale.of(name, [value for e in moves for value in (e.reference, e.value)])
        for number, own in rounds.items():
            figure.add_trace(_moves(own, scale, colours[number]), **cell)
        figure.update_xaxes(title=style.label(name), showgrid=False, **scale.axis(), **cell)
        figure.update_yaxes(zeroline=True, zerolinecolor=style.GREY, **cell)
        figure.update_yaxes(title=None if place % across else f"change in {column}", **cell)
    return style.themed(style.named_once(figure), inner + 110)


def _rounds_of(name: str, found: Sequence[Effect]) -> dict[int, list[Effect]]:
    own = [effect for effect in found if effect.dimension == name]
    numbers = style.thinned(sorted({effect.round for effect in own}), _MAX_ROUNDS)
    return {number: [effect for effect in own if effect.round == number] for number in numbers}


def _draw_ranking(figure: go.Figure, ranked: Sequence[Importance], column: str) -> None:
    places, cell = list(range(len(ranked))), {"row": 1, "col": 1}
    figure.add_bar(
        x=[each.size for each in ranked],
        y=places,
        orientation="h",
        width=0.62,
        marker_color=[style.BLUE if each.clear else style.GREY for each in ranked],
        hoverinfo="x",
        **cell,
    )
    figure.add_scatter(
        x=[each.noise and 2 * each.noise for each in ranked],
        y=places,
        mode="markers",
        marker={"symbol": "line-ns", "size": 16, "line": {"width": 2.5, "color": style.ORANGE}},
        name="twice the noise",
        legendrank=0,
        hoverinfo="x+name",
        **cell,
    )
    ends = [max(each.size, 2 * (each.noise or 0)) for each in ranked]
    for place, (each, end) in enumerate(zip(ranked, ends, strict=True)):
        text = f"{each.clear} of {counted(each.moves, 'move')} clear"
        text = "noise unknown" if each.noise is None else text
        figure.add_annotation(x=end, y=place, text=text, xanchor="left", xshift=8, showarrow=False)
    title = f"size of the median move's effect on {column}"
    figure.update_xaxes(title=title, range=[0, 1.25 * max(ends) or 1], **cell)
    names = [style.label(each.dimension) for each in ranked]
    figure.update_yaxes(tickvals=places, ticktext=names, tickfont_size=13, showgrid=False, **cell)
    figure.update_yaxes(range=[len(ranked) - 0.5, -0.5], **cell)


def _moves(own: Sequence[Effect], scale: Scale, colour: str) -> go.Scatter:
    """One round's moves, through the value that they are measured from, which is at zero."""
    first = own[0]
    points = [(scale.place(first.reference), 0.0, 0.0, "circle-open", "the reference")]
    points += [
        (scale.place(e.value), e.effect, 2 * (e.noise or 0), "circle", _details(e)) for e in own
    ]
    x, y, errors, symbols, texts = zip(*sorted(points), strict=True)
    return go.Scatter(
        x=x,
        y=y,
        error_y={"array": errors, "thickness": 1.2, "width": 3},
        mode="lines+markers",
        line={"color": colour, "width": 1.6, "dash": "solid" if scale.is_numeric else "dot"},
        marker={"symbol": symbols, "size": 8},
        name=f"round {first.round}",
        legendgroup=str(first.round),
        legendrank=first.round,
        hovertext=texts,
        hoverinfo="text",
    )


def _details(effect: Effect) -> str:
    move = style.label(f"{brief(effect.value, 3)} in place of {brief(effect.reference, 3)}")
    size = f"{effect.effect:+.3g}, noise {brief(effect.noise, 2)}"
    return f"<b>{move}</b><br>{size}<br>round {effect.round}, at epoch {effect.epoch:.3g}"
