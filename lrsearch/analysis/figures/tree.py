"""The search tree: every branch drawn from its parent, with one dimension against the epoch."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import plotly.graph_objects as go

from lrsearch.analysis import winners
from lrsearch.analysis.figures import style
from lrsearch.analysis.figures.scales import Scale
from lrsearch.analysis.figures.style import STYLES, WINNING
from lrsearch.core.errors import InputError, did_you_mean
from lrsearch.core.records import Branch, Outcome
from lrsearch.core.words import printable
from lrsearch.store.reader import StoredRun

_CROWDED = 150
"""With more branches than this, lines are thin and straight and markers small."""
_MAX_RATIO = 1e3
"""A rate further than this from the winners' is drawn at this ratio, to keep the axis readable."""


@dataclass(frozen=True)
class Edge:
    """A branch from epoch `start` to `end`. Its line has curved to its `height` by epoch `bend`."""

    branch: int
    state: str
    start: float
    bend: float
    end: float
    parent_height: float
    height: float
    is_log: bool
    details: str

    def height_at(self, epoch: float) -> float:
        """Where the line is drawn: on an S-curve from the parent's height to its own."""
        share = (epoch - self.start) / (self.bend - self.start) if epoch < self.bend else 1.0
        eased = share * share * (3 - 2 * share)
        if self.is_log:
            return self.parent_height ** (1 - eased) * self.height**eased
        return self.parent_height * (1 - eased) + self.height * eased


@dataclass(frozen=True)
class Tree:
    """`best` is the branch and the epoch of the best weights, unless no training round has them."""

    probes: list[Edge]
    edges: list[Edge]
    best: tuple[int, float] | None
    scale: Scale


def compute(run: StoredRun, dimension: str = "lr") -> Tree:
    if dimension not in (known := winners.dimensions(run)):
        hint = did_you_mean(dimension, known)
        raise InputError(printable(f"The run did not search {dimension!r}{hint}"))
    per_epoch, bracket = run.info.clock.steps_per_epoch, winners.bracket(run)
    lineage, scale = (
        set(winners.lineage_ids(run)),
        Scale.of(dimension, winners.tried(run, dimension)),
    )
    heights: dict[int | None, float] = {}
    tree: dict[str, list[Edge]] = {"probe": [], "train": []}
    for round in run.rounds:
        start, bend = round.start, round.start + 0.3 * (round.end - round.start)
        for outcome in round.outcomes:
            branch = outcome.branch
            heights[branch.id] = height = scale.place(branch.values.get(dimension))
            end = start + outcome.steps if outcome.steps else bend
            leads = branch.id in lineage or (round is bracket and _leads(run, outcome))
            edge = Edge(
                branch=branch.id,
                state=WINNING if leads else outcome.state,
                start=start / per_epoch,
                bend=min(bend, end) / per_epoch,
                end=end / per_epoch,
                parent_height=heights.get(branch.parent, _root(branch, dimension, height)),
                height=height,
                is_log=scale.is_log,
                details=style.details(round, outcome),
            )
            tree[round.phase].append(edge)
    ref = run.marks.get("best")
    is_drawn = ref and run.rounds[ref.round - 1].phase == "train"
    best = (ref.branch, ref.step / per_epoch) if ref and is_drawn else None
    return Tree(tree["probe"], tree["train"], best, scale)


def _leads(run: StoredRun, probe: Outcome) -> bool:
    """Whether this is the best probe, and training has not gone on with another variant."""
    variants = [run.info.variant_of(outcome.branch.values) for _, outcome in winners.lineage(run)]
    return probe.state == "won" and variants[-1:] in (
        [],
        [run.info.variant_of(probe.branch.values)],
    )


def _root(branch: Branch, dimension: str, height: float) -> float:
    """Where a branch with no parent starts. Only for the rate is that recorded, by its gamma."""
    return height / branch.gamma if dimension == "lr" else height


def draw(run: StoredRun, dimension: str = "lr") -> go.Figure:
    tree, figure = compute(run, dimension), go.Figure()
    if dimension == "lr":
        tree = _clamp_rates(tree)
    is_crowded = len(tree.edges) > _CROWDED
    for state in STYLES:
        if edges := [edge for edge in tree.edges if edge.state == state]:
            figure.add_trace(_lines(edges, state, is_crowded))
            figure.add_trace(_end_markers(edges, state, tree.edges, is_crowded))
        if probes := [probe for probe in tree.probes if probe.state == state]:
            ends = _end_markers(probes, state, tree.probes, is_crowded=False)
            figure.add_trace(ends.update(x=[0] * len(probes), xaxis="x2", showlegend=not edges))
    if tree.best:
        branch, epoch = tree.best
        [edge] = (edge for edge in tree.edges if edge.branch == branch)
        figure.add_trace(style.star(epoch, edge.height_at(epoch)))
    title = "searched rate" if dimension == "lr" else style.label(dimension)
    figure.update_layout(_axes(tree, run.clock.epochs), yaxis_title=title, showlegend=True)
    return style.themed(figure, 460)


def _clamp_rates(tree: Tree) -> Tree:
    edges = [*tree.probes, *tree.edges]
    leading = [edge.height for edge in edges if edge.state == WINNING] or [
        edge.height for edge in edges
    ]
    low, high = min(leading) / _MAX_RATIO, max(leading) * _MAX_RATIO

    def clamped(edge: Edge) -> Edge:
        if low <= edge.height <= high:
            return edge
        details = f"{edge.details}<br>(its true rate is off the scale)"
        return replace(edge, height=min(max(edge.height, low), high), details=details)

    probes, edges = [*map(clamped, tree.probes)], [*map(clamped, tree.edges)]
    rates = [rate for edge in (*probes, *edges) for rate in (edge.height, edge.parent_height)]
    return Tree(probes, edges, tree.best, Scale.of("lr", rates))


def _lines(edges: Sequence[Edge], state: str, is_crowded: bool) -> go.Scatter:
    width = 4.0 if state == WINNING else 1.6
    return go.Scatter(
        **style.joined(_path(edge, 1 if is_crowded else 12) for edge in edges),
        mode="lines",
        line={"color": STYLES[state].colour, "dash": STYLES[state].dash},
        line_width=width * (0.55 if is_crowded else 1),
        opacity=0.4 if is_crowded and state != WINNING else 1,
        legendgroup=state,
        showlegend=False,
        hoverinfo="skip",
    )


def _path(edge: Edge, pieces: int) -> list[tuple[float, float]]:
    epochs = (edge.start + (edge.bend - edge.start) * piece / pieces for piece in range(pieces + 1))
    return [(round(epoch, 4), edge.height_at(epoch)) for epoch in (*epochs, edge.end)]


def _end_markers(edges: list[Edge], state: str, among: list[Edge], is_crowded: bool) -> go.Scatter:
    # Siblings with the same value end at the same spot, so its hover text lists them all.
    at: dict[tuple[float, float], list[str]] = defaultdict(list)
    for edge in among:
        at[edge.end, edge.height].append(edge.details)
    is_faded = is_crowded and state in ("lost", "pruned", "skipped")
    return go.Scatter(
        x=np.array([edge.end for edge in edges]),
        y=np.array([edge.height for edge in edges]),
        mode="markers",
        marker={"color": STYLES[state].colour, "symbol": STYLES[state].symbol},
        marker_size=(3 if len(among) > 10 * _CROWDED else 4.5) if is_crowded else 10,
        opacity=0.7 if is_faded else 1,
        name=state,
        legendgroup=state,
        legendrank=1 if state == WINNING else 2,
        hovertext=[_hover_text(edge.details, at[edge.end, edge.height]) for edge in edges],
        hoverinfo="text",
    )


def _hover_text(own: str, sharing: Sequence[str]) -> str:
    more = [f"and {len(sharing) - 4} more"] if len(sharing) > 4 else []
    return "<br><br>".join([own, *[other for other in sharing[:4] if other != own][:3], *more])


def _axes(tree: Tree, epochs: int) -> dict[str, Any]:
    axes: dict[str, Any] = {
        "legend": {"itemsizing": "constant", "traceorder": "normal"},
        "xaxis": {"title": "epoch", "range": [0, epochs * 1.015], "showgrid": False},
        "yaxis": tree.scale.axis(),
    }
    if tree.probes:  # probes have no children, so they get their own strip left of the epochs
        axes["xaxis"]["domain"] = [0.075, 1]
        axes["yaxis"]["anchor"] = "x2"
        axes["xaxis2"] = {"domain": [0, 0.06], "range": [-1, 1], "fixedrange": True}
        axes["xaxis2"] |= {"tickvals": [0], "ticktext": ["probes"], "showgrid": False}
        strip = {"xref": "paper", "yref": "paper", "x0": 0, "x1": 0.06, "y0": 0, "y1": 1}
        axes["shapes"] = [strip | {"fillcolor": style.WASH, "line_width": 0, "layer": "below"}]
    return axes
