"""Where the compute went, and what stopping branches early saved."""

from collections import Counter
from dataclasses import dataclass

import plotly.graph_objects as go

from lrsearch.analysis import rows, winners
from lrsearch.analysis.figures import style
from lrsearch.analysis.figures.style import STYLES, WINNING
from lrsearch.store.reader import StoredRun

_PROBES = "probes"
_USES = (WINNING, _PROBES, "won", "lost", *rows.EARLY_ENDS, "running")


@dataclass(frozen=True)
class Cost:
    """Epochs by purpose. `saved` counts those that pruned and skipped branches never trained."""

    spent: dict[str, float]
    saved: dict[str, float]


def compute(run: StoredRun) -> Cost:
    lineage = set(winners.lineage_ids(run))
    spent: Counter[str] = Counter()
    saved: Counter[str] = Counter()
    for round in run.rounds:
        for outcome in round.outcomes:
            use = WINNING if outcome.branch.id in lineage else outcome.state
            spent[_PROBES if round.phase == "probe" else use] += outcome.steps
            if outcome.state in ("pruned", "skipped"):
                saved[outcome.state] += round.end - round.start - outcome.steps
    per_epoch = run.info.clock.steps_per_epoch
    return Cost(
        spent={use: spent[use] / per_epoch for use in _USES if spent[use] or saved[use]},
        saved={use: steps / per_epoch for use, steps in saved.items() if steps},
    )


def draw(run: StoredRun) -> go.Figure:
    cost, figure = compute(run), go.Figure()
    total = sum(cost.spent.values()) or 1.0
    figure.add_bar(
        y=list(cost.spent),
        x=list(cost.spent.values()),
        marker_color=[STYLES[use].colour if use in STYLES else style.GREEN for use in cost.spent],
        name="spent",
        showlegend=False,
    )
    if cost.saved:
        figure.add_bar(
            y=list(cost.saved),
            x=list(cost.saved.values()),
            marker={"color": "white", "line": {"color": style.GREY, "width": 1}},
            marker_pattern={"shape": "/", "fgcolor": style.GREY, "solidity": 0.15},
            name="saved: never trained",
            showlegend=True,
        )
    figure.update_traces(orientation="h", width=0.62, hovertemplate="%{x:,.4~r} epochs")
    for use, epochs in cost.spent.items():
        saved = cost.saved.get(use, 0.0)
        text = f"{epochs:,.1f} ({epochs / total:.0%})" + (f", {saved:,.1f} saved" if saved else "")
        figure.add_annotation(x=epochs + saved, y=use, text=text, xanchor="left", xshift=6)
    longest = max((e + cost.saved.get(use, 0.0) for use, e in cost.spent.items()), default=1.0)
    figure.update_annotations(showarrow=False)
    figure.update_xaxes(title="epochs of training", range=[0, 1.3 * longest])
    figure.update_yaxes(autorange="reversed", ticklabelstandoff=8, tickfont_size=13)
    return style.themed(figure.update_layout(barmode="stack"), 110 + 38 * len(cost.spent))
