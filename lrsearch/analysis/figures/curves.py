"""Learning curves: the winning path over the other branches, and one curve for each variant."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

import plotly.graph_objects as go

from lrsearch.analysis import winners
from lrsearch.analysis.figures import style
from lrsearch.analysis.figures.style import Line
from lrsearch.core.errors import InputError, did_you_mean
from lrsearch.core.lineage import ancestry
from lrsearch.core.records import Outcome, Round
from lrsearch.core.words import listed, printable
from lrsearch.store.reader import StoredRun

_MOST_NAMED = 12
_HOVER = "epoch %{x:.4~g}: %{y:.4~g}<extra></extra>"


def columns(run: StoredRun) -> list[str]:
    """The columns that have a curve, the monitor first."""
    results = [result for round in run.rounds for result in round.readings]
    valid = (f"valid_{name}" for r in results for scores in r.valid.values() for name in scores)
    train = (f"train_{name}" for r in results for name in r.train)
    return list(dict.fromkeys([run.info.objective.monitor, *valid, *train]))


def compute(run: StoredRun, column: str) -> tuple[Line, list[Line]]:
    """The winning path's curve, and each other branch's from the end of its parent's."""
    own, lineage = _by_branch(run, column), dict.fromkeys(winners.lineage_ids(run))
    branches = (o.branch for round in run.rounds if round.phase == "train" for o in round.outcomes)
    others = [own[b.parent][-1:] + own[b.id] for b in branches if b.id not in lineage and own[b.id]]
    return [point for id in lineage for point in own[id]], others


def draw(run: StoredRun, metric: str | None = None) -> go.Figure:
    column, figure = _column_for(run, metric), go.Figure()
    winner, others = compute(run, column)
    if not (winner or others):
        raise InputError(f"{run.folder} has no round of training to draw a curve of.")
    for name, lines, colour, width in (
        ("other branches", others, style.GREY, 1),
        (style.WINNING, [winner], style.BLUE, 3),
    ):
        if points := sum(map(len, lines)):
            mode, line = "lines+markers" if points < 100 else "lines", {"color": colour}
            shown = {"name": name, "line_width": width, "hovertemplate": _HOVER}
            figure.add_scatter(**style.as_one_trace(lines), mode=mode, line=line, **shown)
    figure.update_xaxes(title="epoch", rangemode="tozero")
    figure.update_yaxes(title=style.label(column), **_fitted_axis(winner, others))
    return style.finished(figure, 380)


def compute_variants(run: StoredRun, column: str) -> dict[str, Line]:
    """By variant, the curve of its branch that got furthest. The winning variant comes first."""
    own, on_a_part = _by_branch(run, column), _by_branch(run, column, partial=True)
    lineage = winners.lineage_ids(run)

    def rank(pair: tuple[Round, Outcome]) -> tuple[bool, bool, int, float]:
        round, outcome = pair
        end, badness = round.start + outcome.steps, run.info.objective.badness(outcome.score or 0)
        return outcome.branch.id not in lineage, outcome.score is None, -end, badness

    found: dict[str, Line] = {}
    trained = ((r, outcome) for r in run.rounds if r.phase == "train" for outcome in r.outcomes)
    for _, outcome in sorted(trained, key=rank):
        name, last = listed(run.info.variant_of(outcome.branch.values)), outcome.branch.id
        if name not in found:
            line = [point for _, id in ancestry(run.rounds, last) for point in own[id]]
            # One that was pruned may never have been validated on all the data.
            found[name] = line + [p for p in on_a_part[last][-1:] if not line or p[0] > line[-1][0]]
    return found


def draw_variants(run: StoredRun, metric: str | None = None) -> go.Figure:
    column, figure = _column_for(run, metric), go.Figure()
    if len(variants := compute_variants(run, column)) < 2:
        raise InputError(f"{run.folder} has not trained several variants of its task.")
    looks, is_decided = style.line_styles(), bool(winners.lineage(run))
    for place, (name, line) in enumerate(variants.items()):
        has_won, text = is_decided and not place, style.label(name)
        figure.add_scatter(
            x=[epoch for epoch, _ in line],
            y=[value for _, value in line],
            mode="lines+markers",
            line=next(looks) if place < _MOST_NAMED else {"color": style.GREY},
            line_width=3 if has_won else 1.8,
            name=f"{text} (won)" if has_won else text if place < _MOST_NAMED else "others",
            hovertext=text,
            hoverinfo="x+y+text",
        )
    scores = [value for line in variants.values() for _, value in line]
    figure.update_xaxes(title="epoch", rangemode="tozero")
    figure.update_yaxes(title=style.label(column), **style.axis_for(scores))
    return style.finished(figure, 420)


def _column_for(run: StoredRun, metric: str | None) -> str:
    """The column that a name such as "accuracy" stands for; by default the monitor."""
    known = columns(run)
    wanted = known[:1] if metric is None else (metric, f"valid_{metric}")
    if not (column := next((name for name in wanted if name in known), None)):
        raise InputError(printable(f"The run has no {metric!r}{did_you_mean(metric, known)}"))
    return column


def _by_branch(run: StoredRun, column: str, partial: bool = False) -> dict[int | None, Line]:
    """Each branch's own points: on all the validation data, or else on a `partial` share of it."""
    own: dict[int | None, Line] = defaultdict(list)
    for result in (r for round in run.rounds if round.phase == "train" for r in round.readings):
        best = run.info.objective.best_of(replace(result, partial=result.partial != partial))
        value = result.columns(best[0] if best else "raw").get(column)
        if value is not None and (result.closes if column.startswith("train_") else best):
            own[result.branch].append((result.step / run.clock.steps_per_epoch, value))
    return own


def _fitted_axis(winner: Line, others: list[Line]) -> dict[str, Any]:
    """Fit the axis to the winner, so that a branch that blew up does not flatten its curve."""
    values, rest = [value for _, value in winner], [value for line in others for _, value in line]
    if len(set(values)) < 2:
        return style.axis_for([*values, *rest])
    if (axis := style.axis_for(values))["type"] == "log":
        values, rest = ([math.log10(v) for v in part if v > 0] for part in (values, rest))
    low, high = min(values), max(values)
    reach = (high - low) / 2
    shown = [*values, *(value for value in rest if low - reach <= value <= high + reach)]
    return axis | {"range": [min(shown) - reach / 10, max(shown) + reach / 10]}
