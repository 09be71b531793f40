"""The search tree: every branch drawn from its parent, with one dimension against the epoch."""

from collections import defaultdict
from dataclasses import dataclass

import plotly.graph_objects as go

from lrsearch.analysis import winners
from lrsearch.analysis.best import best_mark
from lrsearch.analysis.figures import style
from lrsearch.analysis.figures.style import WINNING, Line, Scale
from lrsearch.core.errors import InputError, did_you_mean
from lrsearch.core.words import printable
from lrsearch.store.reader import StoredRun

_CROWDED = 150
"""With more branches than this, lines are thin and markers small."""
_MAX_RATIO = 1e3
"""A rate further than this from the winners' is drawn at this ratio, to keep the axis readable."""
_STRIP = 0.06
"""Probes have no children, so they stand in a strip left of epoch 0, this share of the run wide."""


@dataclass(frozen=True)
class Edge:
    """A branch. Its `line` leaves its parent's end, slopes to its own value, and runs level."""

    branch: int
    state: str
    line: Line
    details: str


def compute(run: StoredRun, dimension: str = "lr") -> tuple[list[Edge], Scale]:
    if dimension not in (known := winners.dimensions(run)):
        hint = did_you_mean(dimension, known)
        raise InputError(printable(f"The run did not search {dimension!r}{hint}"))
    values = {id: own.get(dimension) for id, own in winners.values_by_branch(run).items()}
    if dimension == "lr":
        won = [round.winner.branch.lr for round in run.rounds if round.survivors]
        low, high = min(won) / _MAX_RATIO, max(won) * _MAX_RATIO
        values = {id: min(max(lr or low, low), high) for id, lr in values.items()}
    scale, lineage = Scale(dimension, values.values()), set(winners.lineage_ids(run))
    per_epoch, has_strip, edges = style.time_unit(run)[1], _has_strip(run), []
    for round in run.rounds:
        start, slope = round.start / per_epoch, 0.2 * (round.end - round.start) / per_epoch
        for outcome in round.outcomes:
            branch, end = outcome.branch, (round.start + outcome.steps) / per_epoch
            height = scale.place(values[branch.id])
            before = height if branch.parent is None else scale.place(values[branch.parent])
            line = [(start, before), (min(start + slope, end), height), (end, height)]
            if round.phase == "probe" and has_strip:
                line = [(-_STRIP / 2 * run.clock.epochs, height)]
            state = WINNING if branch.id in lineage else outcome.state
            edges.append(Edge(branch.id, state, line, style.details(round, outcome)))
    return edges, scale


def _has_strip(run: StoredRun) -> bool:
    return {round.phase for round in run.rounds} == {"probe", "train"}


def draw(run: StoredRun, dimension: str = "lr") -> go.Figure:
    (edges, scale), figure = compute(run, dimension), go.Figure()
    size = 0.5 if len(edges) > _CROWDED else 1.0
    # Branches with the same value end at the same spot, so its hover text lists several.
    ending_at = defaultdict(list)
    for edge in edges:
        ending_at[edge.line[-1]].append(edge.details)
    for state, (colour, symbol, dash) in style.STATES.items():
        if own := [edge for edge in edges if edge.state == state]:
            line = {"color": colour, "dash": dash, "width": size * (4 if state == WINNING else 1.6)}
            lines = style.as_one_trace(edge.line for edge in own)
            figure.add_scatter(
                **lines, mode="lines", line=line, legendgroup=state, hoverinfo="skip"
            )
            figure.add_scatter(
                x=[edge.line[-1][0] for edge in own],
                y=[edge.line[-1][1] for edge in own],
                mode="markers",
                marker={"color": colour, "symbol": symbol, "size": 10 * size},
                name=state,
                legendrank=1 if state == WINNING else 2,
                hovertext=["<br><br>".join(ending_at[edge.line[-1]][:4]) for edge in own],
                hoverinfo="text",
            )
    if (best := best_mark(run)) and best.step:
        [(end, height)] = (edge.line[-1] for edge in edges if edge.branch == best.branch)
        figure.add_trace(style.star(min(best.step / run.clock.steps_per_epoch, end), height))
    figure.update_layout(xaxis_title=style.time_unit(run)[0], yaxis=scale.axis())
    if _has_strip(run):
        left = -_STRIP * run.clock.epochs
        figure.update_xaxes(range=[left, 1.02 * run.clock.epochs])
        figure.add_vrect(left, 0, fillcolor=style.FAINT, opacity=0.5, line_width=0, layer="below")
        figure.add_annotation(text="probes", x=left / 2, y=1, yref="paper", showarrow=False)
        figure.update_annotations(yanchor="top")
    return style.finished(figure, 460)
