"""The learning curve of each variant of the task, as far as the search let it run."""

from collections import defaultdict
from dataclasses import dataclass

import plotly.graph_objects as go

from lrsearch.analysis import winners
from lrsearch.analysis.figures import curves, style
from lrsearch.core.errors import InputError
from lrsearch.core.lineage import ancestry
from lrsearch.core.records import Outcome, Values
from lrsearch.core.words import listed
from lrsearch.store.reader import StoredRun

_MOST_NAMED = 12


@dataclass(frozen=True)
class VariantCurve:
    """The curve of the variant's branch that got furthest, and of that branch's ancestors."""

    values: Values
    line: curves.Line
    is_winning: bool


def compute(run: StoredRun, metric: str | None = None) -> list[VariantCurve]:
    """The winner comes first, then the others by how long they lasted and how well they did."""
    column, objective = curves.column_for(run, metric), run.info.objective
    own, lineage = curves.by_branch(run, column), set(winners.lineage_ids(run))
    at_rungs, starts = curves.by_branch(run, column, partial=True), _starts(run, column)

    def rank(start: int, outcome: Outcome) -> tuple[bool, bool, int, float]:
        is_unscored, badness = outcome.score is None, objective.badness(outcome.score or 0.0)
        return outcome.branch.id not in lineage, is_unscored, -start - outcome.steps, badness

    trained = ((r.start, o) for r in run.rounds if r.phase == "train" for o in r.outcomes)
    found: dict[str, VariantCurve] = {}
    for _, outcome in sorted(trained, key=lambda pair: rank(*pair)):
        values, last = run.info.variant_of(outcome.branch.values), outcome.branch.id
        if repr(values) not in found:
            line = [(0.0, start) for start in starts[repr(values)][:1]]
            line += [point for _, id in ancestry(run.rounds, last) for point in own[id]]
            # One that was dropped at a rung may never have been validated on all the data.
            line += [point for point in at_rungs[last][-1:] if not line or point[0] > line[-1][0]]
            found[repr(values)] = VariantCurve(values, line, last in lineage)
    return list(found.values())


def _starts(run: StoredRun, column: str) -> dict[str, list[float]]:
    """The scores of each variant's initial weights, by the text of its values."""
    found: dict[str, list[float]] = defaultdict(list)
    for round in run.rounds[:1]:
        for result in (r for r in round.readings if not (r.step or r.partial)):
            variant = run.info.variant_of(round.outcome(result.branch).branch.values)
            scores = (result.columns(kind) for kind in result.valid)
            found[repr(variant)] += [each[column] for each in scores if column in each]
    return found


def draw(run: StoredRun, metric: str | None = None) -> go.Figure:
    if len(variants := compute(run, metric)) < 2:
        raise InputError(f"{run.folder} has not trained several variants of its task.")
    figure = go.Figure()
    for place, (variant, (colour, dash)) in enumerate(zip(variants, style.lines(), strict=False)):
        name, is_named = style.label(listed(variant.values)), place < _MOST_NAMED
        figure.add_scatter(
            x=[epoch for epoch, _ in variant.line],
            y=[value for _, value in variant.line],
            mode="lines+markers",
            line={"color": colour if is_named else style.GREY, "dash": dash},
            line_width=3 if variant.is_winning else 1.8,
            marker_size=[*[5 * (len(variant.line) < 60)] * (len(variant.line) - 1), 10],
            marker_opacity=1,
            marker_line_width=0,
            name=f"{name} (won)" if variant.is_winning else name,
            showlegend=is_named,
            hovertext=name,
            hoverinfo="x+y+text",
        )
    scores = [value for variant in variants for _, value in variant.line]
    figure.update_xaxes(title="epoch", rangemode="tozero", showgrid=False)
    figure.update_yaxes(title=style.label(curves.column_for(run, metric)))
    figure.update_yaxes(**style.score_axis(scores))
    return style.themed(figure, 420)
