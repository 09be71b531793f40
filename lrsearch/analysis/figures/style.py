"""What all figures share. Each state has its own symbol or dash, not just a colour."""

import html
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import plotly.graph_objects as go

from lrsearch.core.records import Outcome, Round
from lrsearch.core.words import brief, distinct, is_number, listed, printable
from lrsearch.store.reader import StoredRun

T = TypeVar("T")
Line = list[tuple[float, float]]

# Okabe and Ito's colours, which the colour-blind can tell apart.
BLUE, ORANGE, GREEN, VERMILION = "#0072B2", "#E69F00", "#009E73", "#D55E00"
SKY, PURPLE = "#56B4E9", "#CC79A7"
INK, GREY, FAINT = "#1C2430", "#8E98A5", "#E6E9EE"

WINNING = "winning path"
STATES = {
    "lost": (GREY, "circle", "solid"),
    "skipped": (GREY, "circle-open", "dot"),
    "pruned": (ORANGE, "x", "solid"),
    "diverged": (VERMILION, "triangle-up", "dash"),
    "failed": (PURPLE, "square", "dash"),
    "running": (SKY, "triangle-right", "dot"),
    "won": (BLUE, "diamond", "solid"),
    WINNING: (BLUE, "circle", "solid"),
}
"""The colour, symbol and dash of each branch state, in drawing order."""

_AXIS = {"gridcolor": FAINT, "linecolor": GREY, "zeroline": False, "automargin": True}
_LAYOUT = {
    "font": {"family": "system-ui, Segoe UI, Helvetica, Arial, sans-serif", "color": INK},
    "plot_bgcolor": "white",
    "hoverlabel": {"bgcolor": "white", "font": {"color": INK}, "align": "left"},
    "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom"},
    "margin": {"l": 64, "r": 20, "t": 44, "b": 48},
    "xaxis": _AXIS | {"showgrid": False},
    "yaxis": _AXIS | {"ticklabelstandoff": 5},
}


def finished(figure: go.Figure, height: int) -> go.Figure:
    """Apply the theme. Traces that share a name get one entry in the legend, which hides all."""
    named = set()
    for trace in figure.data:
        trace.showlegend = bool(trace.name) and trace.name not in named
        trace.legendgroup = trace.legendgroup or trace.name
        named.add(trace.name)
    return figure.update_layout(template={"layout": _LAYOUT}, height=height, showlegend=True)


class Scale:
    """An axis for a dimension. Numbers stand for themselves, and other values at 0, 1, 2..."""

    def __init__(self, name: str, values: Iterable[Any]) -> None:
        self._name, self._values = name, distinct(values)
        self._is_numeric = all(map(is_number, self._values))

    def place(self, value: Any) -> float:
        return value if self._is_numeric else self._values.index(value)

    def axis(self) -> dict[str, Any]:
        """Plotly's settings. A few values are each given a tick."""
        places = [self.place(value) for value in self._values]
        axis = axis_for(places, log_from=0 if self._name == "lr" else 5)
        if not self._is_numeric or len(places) <= 4:
            axis |= {"tickvals": places, "ticktext": [label(brief(v, 3)) for v in self._values]}
        ends = min(places), max(places)
        low, high = map(math.log10, ends) if axis["type"] == "log" else ends
        room = (high - low) / 12 or 0.3
        return axis | {"title": label(self._name), "range": [low - room, high + room]}


def axis_for(values: Sequence[float], log_from: float = 5) -> dict[str, Any]:
    """A log axis if the values span more than a factor of `log_from`, otherwise a linear one."""
    if not values or min(values) <= 0 or (span := max(values) / min(values)) <= log_from:
        return {"type": "linear"}
    # Plotly's default ticks would label 0.002 as a bare "2".
    ticks = {} if span < 3 or span > 1e8 else {"dtick": "D2" if span < 100 else 1}
    return {"type": "log", "tickformat": ".2~e" if min(values) < 1e-4 else ".3~g", **ticks}


def time_unit(run: StoredRun) -> tuple[str, int]:
    """What the length of training is counted in, and its steps. A script has no known epochs."""
    return ("step", 1) if run.info.script else ("epoch", run.clock.steps_per_epoch)


def line_styles() -> Iterator[dict[str, str]]:
    """Colours and dashes for any number of curves."""
    colours = itertools.cycle((BLUE, ORANGE, GREEN, VERMILION, PURPLE, SKY))
    dashes = itertools.cycle(("solid", "dash", "dot", "dashdot", "longdash"))
    return ({"color": colour, "dash": dash} for colour, dash in zip(colours, dashes, strict=False))


def star(x: float, y: float) -> go.Scatter:
    """The mark of the best weights."""
    marker = {"symbol": "star", "size": 17, "color": "white", "line": {"width": 1.6, "color": INK}}
    shown = {"mode": "markers", "name": "best weights", "hoverinfo": "skip", "cliponaxis": False}
    return go.Scatter(x=[x], y=[y], marker=marker, **shown)


def thinned(items: Sequence[T], most: int) -> list[T]:
    """At most so many items, evenly spread, with the first and the last."""
    if len(items) <= most:
        return list(items)
    return [items[place * (len(items) - 1) // (most - 1)] for place in range(most)]


def label(text: object) -> str:
    """Escape text for Plotly, which would read tags as markup and dollar signs as LaTeX."""
    return html.escape(printable(text), quote=False).replace("$", "&#36;")


def details(round: Round, outcome: Outcome) -> str:
    """The hover text of a branch."""
    branch = outcome.branch
    parent = "the initial weights" if branch.parent is None else f"branch {branch.parent}"
    lines = [f"<b>branch {branch.id}: {outcome.state}</b>", f"round {round.index}, from {parent}"]
    lines.append(label(listed(branch.values)))
    if outcome.score is not None:
        lines.append(f"score {brief(outcome.score)} after {outcome.steps:,} steps")
    return "<br>".join(lines)


def as_one_trace(lines: Iterable[Line]) -> dict[str, Any]:
    """Many lines as the x and y of one trace. A trace for each would stall the browser."""
    points = [point for line in lines for point in (*line, (math.nan, math.nan))]
    x, y = np.array(points).reshape(-1, 2).T  # Plotly checks a list item by item, an array at once
    return {"x": x, "y": y}
