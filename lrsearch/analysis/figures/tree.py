"""The search tree: every branch drawn from its parent, with the rate against the epoch."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import plotly.graph_objects as go

from lrsearch.analysis import winners
from lrsearch.analysis.figures import style
from lrsearch.analysis.figures.style import LOOKS, WINNING
from lrsearch.store.reader import StoredRun

_CROWDED = 150
"""With more branches than this, lines are thin and straight and markers small."""
_IN_VIEW = 1e3
"""Rates this many times off the lineage's are drawn at that distance, or they would flatten it."""


@dataclass(frozen=True)
class Twig:
    """A branch from epoch `start` to `end`. It leaves its parent's rate for its own at `bend`."""

    branch: int
    look: str
    start: float
    bend: float
    end: float
    parent_lr: float
    lr: float
    details: str

    def height_at(self, epoch: float) -> float:
        """Where it is drawn: an S on the log axis from the parent's rate to its own."""
        share = (epoch - self.start) / (self.bend - self.start) if epoch < self.bend else 1.0
        eased = share * share * (3 - 2 * share)
        return self.parent_lr ** (1 - eased) * self.lr**eased


@dataclass(frozen=True)
class Tree:
    """`best` is the branch and the epoch of the best weights, unless a probe has them."""

    probes: list[Twig]
    twigs: list[Twig]
    best: tuple[int, float] | None
    epochs: int


def compute(run: StoredRun) -> Tree:
    per_epoch, bracket = run.info.clock.steps_per_epoch, winners.bracket(run)
    lineage = {outcome.branch.id for _, outcome in winners.lineage(run)}
    rates: dict[int | None, float] = {}
    tree: dict[str, list[Twig]] = {"probe": [], "train": []}
    for round in run.rounds:
        start, bend = round.start, round.start + 0.3 * (round.end - round.start)
        for outcome in round.outcomes:
            branch = outcome.branch
            rates[branch.id] = branch.lr
            end = start + outcome.steps if outcome.steps else bend
            leads = branch.id in lineage or (round is bracket and outcome.state == "won")
            twig = Twig(
                branch=branch.id,
                look=WINNING if leads else outcome.state,
                start=start / per_epoch,
                bend=min(bend, end) / per_epoch,
                end=end / per_epoch,
                parent_lr=rates.get(branch.parent, branch.lr / branch.gamma),
                lr=branch.lr,
                details=style.details(round, outcome),
            )
            tree[round.phase].append(twig)
    mark = run.marks.get("best")
    is_drawn = mark and run.rounds[mark.round - 1].phase == "train"
    best = (mark.branch, mark.step / per_epoch) if mark and is_drawn else None
    return Tree(tree["probe"], tree["train"], best, run.info.clock.epochs)


def draw(run: StoredRun) -> go.Figure:
    tree, figure = _within_view(compute(run)), go.Figure()
    is_crowded = len(tree.twigs) > _CROWDED
    for look in LOOKS:
        if twigs := [twig for twig in tree.twigs if twig.look == look]:
            figure.add_trace(_lines(twigs, look, is_crowded))
            figure.add_trace(_tips(twigs, look, tree.twigs, is_crowded))
        if probes := [probe for probe in tree.probes if probe.look == look]:
            tips = _tips(probes, look, tree.probes, is_crowded=False)
            figure.add_trace(tips.update(x=[0] * len(probes), xaxis="x2", showlegend=not twigs))
    if tree.best:
        branch, epoch = tree.best
        star = {"symbol": "star", "size": 17, "color": "white", "line": {"width": 1.6}}
        figure.add_scatter(
            x=[epoch],
            y=[twig.height_at(epoch) for twig in tree.twigs if twig.branch == branch],
            mode="markers",
            marker=star,
            marker_line_color=style.INK,
            name="best weights",
            hoverinfo="skip",  # or it would hide the details of the branch beneath it
            cliponaxis=False,
        )
    figure.update_layout(_axes(tree), showlegend=True)
    return style.themed(figure, 460)


def _within_view(tree: Tree) -> Tree:
    twigs = [*tree.probes, *tree.twigs]
    leading = [twig.lr for twig in twigs if twig.look == WINNING] or [twig.lr for twig in twigs]
    low, high = min(leading) / _IN_VIEW, max(leading) * _IN_VIEW

    def moved(twig: Twig) -> Twig:
        if low <= twig.lr <= high:
            return twig
        details = f"{twig.details}<br>(its rate is further out than it is drawn)"
        return replace(twig, lr=min(max(twig.lr, low), high), details=details)

    return replace(tree, probes=[*map(moved, tree.probes)], twigs=[*map(moved, tree.twigs)])


def _lines(twigs: Sequence[Twig], look: str, is_crowded: bool) -> go.Scatter:
    width = 4.0 if look == WINNING else 1.6
    return go.Scatter(
        **style.joined(_path(twig, 1 if is_crowded else 12) for twig in twigs),
        mode="lines",
        line={"color": LOOKS[look].colour, "dash": LOOKS[look].dash},
        line_width=width * (0.55 if is_crowded else 1),
        opacity=0.4 if is_crowded and look != WINNING else 1,
        legendgroup=look,
        showlegend=False,
        hoverinfo="skip",
    )


def _path(twig: Twig, pieces: int) -> list[tuple[float, float]]:
    epochs = (twig.start + (twig.bend - twig.start) * piece / pieces for piece in range(pieces + 1))
    return [(round(epoch, 4), twig.height_at(epoch)) for epoch in (*epochs, twig.end)]


def _tips(twigs: Sequence[Twig], look: str, among: Sequence[Twig], is_crowded: bool) -> go.Scatter:
    # Siblings that differ in another dimension end at the same spot, and share its label.
    at: dict[tuple[float, float], list[str]] = defaultdict(list)
    for twig in among:
        at[twig.end, twig.lr].append(twig.details)
    is_faded = is_crowded and look in ("lost", "pruned", "skipped")
    return go.Scatter(
        x=np.array([twig.end for twig in twigs]),
        y=np.array([twig.lr for twig in twigs]),
        mode="markers",
        marker={"color": LOOKS[look].colour, "symbol": LOOKS[look].symbol},
        marker_size=(3 if len(among) > 10 * _CROWDED else 4.5) if is_crowded else 10,
        opacity=0.7 if is_faded else 1,
        name=look,
        legendgroup=look,
        legendrank=1 if look == WINNING else 2,
        hovertext=["<br><br>".join(_first(twig.details, at[twig.end, twig.lr])) for twig in twigs],
        hoverinfo="text",
    )


def _first(own: str, sharing: Sequence[str]) -> list[str]:
    more = [f"and {len(sharing) - 4} more"] if len(sharing) > 4 else []
    return [own, *[other for other in sharing[:4] if other != own][:3], *more]


def _axes(tree: Tree) -> dict[str, Any]:
    twigs = [*tree.probes, *tree.twigs]
    rates = [rate for twig in twigs for rate in (twig.lr, twig.parent_lr)]
    bottom, top = math.log10(min(rates)), math.log10(max(rates))
    room = max(0.15, 0.05 * (top - bottom))
    axes: dict[str, Any] = {
        "legend": {"itemsizing": "constant", "traceorder": "normal"},
        "xaxis": {"title": "epoch", "range": [0, tree.epochs * 1.015], "showgrid": False},
        "yaxis": {"title": "searched rate", "range": [bottom - room, top + room]},
    }
    axes["yaxis"] |= style.log_axis(rates)
    if tree.probes:  # nothing is forked from a probe, so they stand apart from the epochs
        axes["xaxis"]["domain"] = [0.075, 1]
        axes["yaxis"]["anchor"] = "x2"
        axes["xaxis2"] = {"domain": [0, 0.06], "range": [-1, 1], "fixedrange": True}
        axes["xaxis2"] |= {"tickvals": [0], "ticktext": ["probes"], "showgrid": False}
        strip = {"xref": "paper", "yref": "paper", "x0": 0, "x1": 0.06, "y0": 0, "y1": 1}
        axes["shapes"] = [strip | {"fillcolor": style.WASH, "line_width": 0, "layer": "below"}]
    return axes
