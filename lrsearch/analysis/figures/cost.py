"""Where the training went, and what stopping branches early saved."""

from collections import Counter

import plotly.graph_objects as go

from lrsearch.analysis import winners
from lrsearch.analysis.figures import style
from lrsearch.core.words import probes_name
from lrsearch.store.reader import StoredRun


def compute(run: StoredRun) -> tuple[dict[str, float], dict[str, float]]:
    """Epochs by purpose: those spent, and those that pruned and skipped branches never trained."""
    lineage, spent, saved = set(winners.lineage_ids(run)), Counter[str](), Counter[str]()
    for round in run.rounds:
        for outcome in round.outcomes:
            use = style.WINNING if outcome.branch.id in lineage else outcome.state
            use = probes_name(run.info) if round.phase == "probe" else use
            spent[use] += outcome.steps
            if outcome.state in ("pruned", "skipped"):
                saved[use] += round.end - round.start - outcome.steps
    _, per_epoch = style.time_unit(run)
    return (
        {use: steps / per_epoch for use, steps in spent.most_common()},
        {use: steps / per_epoch for use, steps in saved.items() if steps},
    )


def draw(run: StoredRun) -> go.Figure:
    (spent, saved), figure = compute(run), go.Figure()
    total = sum(spent.values()) or 1.0
    names = {use: f"{use} ({epochs / total:.0%})" for use, epochs in spent.items()}
    colours = [style.STATES.get(use, [style.GREEN])[0] for use in spent]
    figure.add_bar(y=list(names.values()), x=list(spent.values()), marker_color=colours)
    if saved:
        hatched = {"color": "white", "line_color": style.GREY, "pattern_shape": "/"}
        rows = [names[use] for use in saved]
        figure.add_bar(y=rows, x=list(saved.values()), marker=hatched, name="saved by pruning")
    figure.update_traces(orientation="h", width=0.6, hovertemplate="%{x:,.4~r}<extra></extra>")
    figure.update_xaxes(title=f"{style.time_unit(run)[0]}s of training", showgrid=True)
    figure.update_yaxes(autorange="reversed", showgrid=False)
    return style.finished(figure.update_layout(barmode="stack"), 110 + 38 * len(spent))
