"""What all figures share. Each state has its own symbol or dash, not just a colour."""

import html
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import plotly.graph_objects as go

from lrsearch.core.records import Outcome, Round
from lrsearch.core.words import brief, listed, printable

T = TypeVar("T")

# Okabe and Ito's colours, which the colour-blind can tell apart.
BLUE, ORANGE, GREEN, VERMILION = "#0072B2", "#E69F00", "#009E73", "#D55E00"
SKY, PURPLE = "#56B4E9", "#CC79A7"
INK, MUTED, GREY, FAINT, WASH = "#1C2430", "#566170", "#8E98A5", "#E6E9EE", "#F4F6F9"

WINNING = "winning lineage"


@dataclass(frozen=True)
class StateStyle:
    colour: str
    symbol: str
    dash: str = "solid"


STYLES = {
    "lost": StateStyle(GREY, "circle"),
    "skipped": StateStyle(GREY, "circle-open", "dot"),
    "pruned": StateStyle(ORANGE, "x"),
    "diverged": StateStyle(VERMILION, "triangle-up", "dash"),
    "failed": StateStyle(PURPLE, "square", "dash"),
    "running": StateStyle(SKY, "triangle-right", "dot"),
    "won": StateStyle(BLUE, "circle-open"),
    WINNING: StateStyle(BLUE, "circle"),
}
"""The style of each branch state, in drawing order."""

_AXIS = {
    "gridcolor": FAINT,
    "linecolor": GREY,
    "zeroline": False,
    "automargin": True,
    "ticklabelstandoff": 5,
    "title": {"font": {"size": 13}, "standoff": 8},
    "tickfont": {"color": MUTED, "size": 12},
}
_LAYOUT = {
    "font": {"family": "system-ui, Segoe UI, Helvetica, Arial, sans-serif", "color": INK},
    "paper_bgcolor": "white",
    "plot_bgcolor": "white",
    "hovermode": "closest",
    "hoverlabel": {"bgcolor": "white", "font": {"color": INK}, "align": "left"},
    "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom", "font": {"size": 13}},
    "margin": {"l": 64, "r": 20, "t": 44, "b": 48},
    "xaxis": _AXIS,
    "yaxis": _AXIS,
}


def themed(figure: go.Figure, height: int) -> go.Figure:
    return figure.update_layout(template={"layout": _LAYOUT}, height=height)


def named_once(figure: go.Figure) -> go.Figure:
    """Give traces that share a name one entry in the legend, and those with none, none."""
    named = set()
    for trace in figure.data:
        trace.showlegend = bool(trace.name) and trace.name not in named
        named.add(trace.name)
    return figure


def lines() -> Iterator[tuple[str, str]]:
    """Colours and dashes for any number of curves."""
    colours = (BLUE, ORANGE, GREEN, VERMILION, PURPLE, SKY)
    dashes = ("solid", "dash", "dot", "dashdot", "longdash")
    return zip(itertools.cycle(colours), itertools.cycle(dashes))


def star(x: float, y: float) -> go.Scatter:
    """The mark of the best weights."""
    return go.Scatter(
        x=[x],
        y=[y],
        mode="markers",
        marker={"symbol": "star", "size": 17, "color": "white"},
        marker_line={"width": 1.6, "color": INK},
        name="best weights",
        legendgroup="best weights",
        hoverinfo="skip",  # keep the hover text of what is under the star
        cliponaxis=False,
    )


def thinned(items: Sequence[T], most: int) -> list[T]:
    """At most so many items, evenly spread, with the first and the last."""
    if len(items) <= most:
        return list(items)
    return [items[place * (len(items) - 1) // (most - 1)] for place in range(most)]


def log_axis(values: Iterable[float]) -> dict[str, Any]:
    """A log axis with full tick labels. Plotly's default labels 0.002 as a bare "2"."""
    known = list(values) or [1.0]
    span = max(known) / min(known)
    ticks = {} if span < 3 or span > 1e8 else {"dtick": "D2" if span < 300 else 1}
    return {"type": "log", "tickformat": tick_format(known), **ticks}


def tick_format(values: Sequence[float]) -> str:
    return ".2~e" if min(values) < 1e-4 else ".3~g"


def score_axis(values: Sequence[float]) -> dict[str, Any]:
    """A log axis if the values span more than a factor of 5, otherwise a linear one."""
    is_steep = bool(values) and min(values) > 0 and max(values) > 5 * min(values)
    return log_axis(values) if is_steep else {"type": "linear"}


def label(text: object) -> str:
    """Escape text for Plotly, which would read tags as markup and dollar signs as LaTeX."""
    return html.escape(printable(text), quote=False).replace("$", "&#36;")


def details(round: Round, outcome: Outcome) -> str:
    """The hover text of a branch."""
    branch = outcome.branch
    parent = "the initial weights" if branch.parent is None else f"branch {branch.parent}"
    lines = [
        f"<b>branch {branch.id}: {outcome.state}</b>",
        f"round {round.index}, from {parent}, gamma {branch.gamma:.3g}",
        label(listed(branch.values)),
    ]
    if outcome.score is not None:
        lines.append(f"score {brief(outcome.score)} after {outcome.steps:,} steps")
    if outcome.state == "won":
        lines.append(f"<i>{label(round.reason)}</i>")
    return "<br>".join(lines)


def joined(lines: Iterable[Iterable[tuple[float, float]]]) -> dict[str, Any]:
    """Many lines as the x and y of one trace. A trace for each would stall the browser."""
    points = [point for line in lines for point in (*line, (math.nan, math.nan))]
    x, y = np.array(points).reshape(-1, 2).T  # Plotly checks a list item by item, an array at once
    return {"x": x, "y": y}
