"""Score against rate, in one panel for each round."""

import math
from collections.abc import Iterable

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from lrsearch.analysis import winners
from lrsearch.analysis.figures import style
from lrsearch.core.errors import InputError
from lrsearch.core.records import Round
from lrsearch.core.words import counted, distinct, probes_name
from lrsearch.store.reader import StoredRun

_MOST_PANELS, _MOST_COLUMNS = 12, 4


def draw(run: StoredRun, numbers: Iterable[int] | None = None) -> go.Figure:
    if not (rounds := _chosen(run, numbers)):
        raise InputError(f"{run.folder} has no round that compared rates.")
    across = min(_MOST_COLUMNS, len(rounds))
    down = math.ceil(len(rounds) / across)
    titles = [
        f"round {round.index}, {probes_name(run.info)} of {counted(round.end, 'step')}"
        if round.phase == "probe"
        else f"round {round.index}, to epoch {round.end / run.clock.steps_per_epoch:.3g}"
        for round in rounds
    ]
    spacing = {"horizontal_spacing": 0.08, "vertical_spacing": 0.33 / down}
    figure = make_subplots(down, across, subplot_titles=titles, **spacing)
    for place, round in enumerate(rounds):
        _draw_panel(figure, round, {"row": place // across + 1, "col": place % across + 1})
    figure.update_annotations(font_size=13).update_xaxes(title="lr", row=down)
    figure.update_yaxes(title="score", col=1)
    height = 130 + 210 * down
    figure.update_layout(margin_t=72, legend_y=1 + 34 / (height - 120))
    return style.finished(figure, height)


def _chosen(run: StoredRun, numbers: Iterable[int] | None) -> list[Round]:
    if numbers is None:
        rounds = [r for r in winners.contests(run) if len({o.branch.lr for o in r.outcomes}) > 1]
        return style.thinned(rounds, _MOST_PANELS)
    known, numbers = {round.index: round for round in run.rounds}, list(numbers)
    if unknown := [number for number in numbers if number not in known]:
        raise InputError(f"The run has rounds 1 to {len(known)}, and no round {unknown[0]!r}.")
    return [known[number] for number in numbers]


def _draw_panel(figure: go.Figure, round: Round, cell: dict[str, int]) -> None:
    outcomes = sorted(round.outcomes, key=lambda outcome: outcome.branch.lr)
    scored = [(o.branch.lr, o.score) for o in outcomes if o.score is not None] or [(1.0, 1.0)]
    rates, scores = zip(*scored, strict=True)
    # Pruned branches were scored earlier. The others are joined if just their rates differ.
    whole = [outcome for outcome in outcomes if outcome.state in ("won", "lost")]
    if len(distinct(outcome.branch.values | {"lr": None} for outcome in whole)) == 1:
        x, y = [outcome.branch.lr for outcome in whole], [outcome.score for outcome in whole]
        figure.add_scatter(x=x, y=y, mode="lines", line_color=style.GREY, hoverinfo="skip", **cell)
    for state, (colour, symbol, _) in style.STATES.items():
        is_fault = state in ("diverged", "failed")
        if own := [o for o in outcomes if o.state == state and (is_fault or o.score is not None)]:
            figure.add_scatter(  # one with no score sits at the top, and not too far to the right
                x=[min(outcome.branch.lr, 100 * max(rates)) for outcome in own],
                y=[max(scores) if outcome.score is None else outcome.score for outcome in own],
                mode="markers",
                marker={"color": colour, "symbol": symbol, "size": 12 if state == "won" else 8},
                name=state,
                legendrank=1 if state == "won" else 2,
                hovertext=[style.details(round, outcome) for outcome in own],
                hoverinfo="text",
                **cell,
            )
    ticks = style.thinned(sorted(set(rates)), 3)
    figure.update_xaxes(type="log", tickvals=ticks, ticktext=[f"{t:.2g}" for t in ticks], **cell)
    figure.update_yaxes(**style.axis_for(scores), **cell)
