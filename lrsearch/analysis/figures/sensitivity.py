"""Score against rate: a panel for the probes, and one for each fork."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from lrsearch.analysis import winners
from lrsearch.analysis.figures import style
from lrsearch.analysis.figures.style import STYLES
from lrsearch.core.errors import InputError
from lrsearch.core.records import Outcome, Round
from lrsearch.store.reader import StoredRun

_MAX_PANELS = 12
_MAX_COLUMNS = 4


@dataclass(frozen=True)
class Panel:
    """One round. `untrained` is the loss at the initial weights, which probes have to beat."""

    round: Round
    title: str
    points: list[Outcome]
    untrained: float | None = None

    @property
    def finished(self) -> list[Outcome]:
        """Branches that ran the whole round. Pruned ones were scored earlier, on less data."""
        return [p for p in self.points if p.state in ("won", "lost")]


def compute(run: StoredRun, rounds: Iterable[int] | None = None) -> list[Panel]:
    """A panel for each of `rounds`. By default: those that compared rates, thinned if many."""
    if rounds is not None:
        return [_panel(run, number) for number in rounds]
    every = [*filter(None, [winners.bracket(run)]), *winners.forks(run)]
    chosen = [r for r in every if len({o.branch.lr for o in r.outcomes}) > 1] or every
    return [_panel(run, round.index) for round in style.thinned(chosen, _MAX_PANELS)]


def draw(run: StoredRun, rounds: Iterable[int] | None = None) -> go.Figure:
    if not (panels := compute(run, rounds)):
        raise InputError(f"{run.folder} has no probes and no fork, so no rates were compared.")
    across = min(_MAX_COLUMNS, len(panels))
    down = math.ceil(len(panels) / across)
    figure = make_subplots(
        rows=down,
        cols=across,
        subplot_titles=[panel.title for panel in panels],
        horizontal_spacing=0.065,
        vertical_spacing=0.33 / down,
    )
    figure.update_annotations(font_size=13)
    for place, panel in enumerate(panels):
        _draw_panel(figure, panel, {"row": place // across + 1, "col": place % across + 1})
    figure.update_yaxes(title=style.label(run.info.objective.monitor), col=1)
    if panels[0].untrained is not None:
        figure.update_yaxes(title="score", col=1, row=1)
    figure.update_xaxes(title="searched rate", row=down)
    height = 130 + 210 * down
    figure.update_layout(margin_t=72, legend_y=1 + 34 / (height - 120))
    return style.themed(style.named_once(figure), height)


def _draw_panel(figure: go.Figure, panel: Panel, cell: dict[str, int]) -> None:
    rates = [p.branch.lr for p in panel.points if p.score is not None] or [1.0]
    scores = [p.score for p in panel.points if p.score is not None] or [1.0]
    # A rate that diverged far beyond the others is drawn at the panel's edge.
    tried = [p.branch.lr for p in panel.points]
    near = [lr for lr in tried if min(rates) / 1e3 <= lr <= max(rates) * 1e3] or rates
    low, high = math.log10(min(near)), math.log10(max(near))
    room = max(0.1, (high - low) / 10)
    left, right = 10 ** (low - 0.9 * room), 10 ** (high + 0.9 * room)
    x, y = [p.branch.lr for p in panel.finished], [p.score for p in panel.finished]
    others = winners.distinct(p.branch.values | {"lr": None} for p in panel.finished)
    if len(set(x)) == len(x) and len(others) == 1:  # join them only if just their rates differ
        figure.add_scatter(x=x, y=y, mode="lines", line_color=style.GREY, hoverinfo="skip", **cell)
    if panel.untrained is not None:
        figure.add_scatter(
            x=[min(rates), max(rates)],
            y=[panel.untrained] * 2,
            mode="lines",
            line={"color": style.MUTED, "dash": "dot", "width": 1},
            name="initial weights",
            hoverinfo="name+y",
            **cell,
        )
    for state, drawn in STYLES.items():
        if points := [p for p in panel.points if p.state == state]:
            symbol, size = ("diamond", 12) if state == "won" else (drawn.symbol, 8)
            figure.add_scatter(
                x=[min(max(p.branch.lr, left), right) for p in points],
                y=[max(scores) if p.score is None else p.score for p in points],
                mode="markers",
                marker={"color": drawn.colour, "symbol": symbol, "size": size},
                name=state,
                legendgroup=state,
                legendrank=1 if state == "won" else 2,
                hovertext=[style.details(panel.round, p) for p in points],
                hoverinfo="text",
                cliponaxis=False,
                **cell,
            )
    ticks = [float(f"{10 ** (low + share * (high - low)):.2g}") for share in (0, 0.5, 1)]
    figure.update_xaxes(type="log", range=[low - room, high + room], **cell)
    figure.update_xaxes(tickvals=ticks, tickformat=style.tick_format(ticks), tickangle=0, **cell)
    figure.update_yaxes(**style.score_axis(scores), **cell)


def _panel(run: StoredRun, number: int) -> Panel:
    if number not in range(1, len(run.rounds) + 1):
        raise InputError(f"The run has rounds 1 to {len(run.rounds)}, and no round {number!r}.")
    round = run.rounds[number - 1]
    shown = (o for o in round.outcomes if o.score is not None or o.state in ("diverged", "failed"))
    points = sorted(shown, key=lambda outcome: outcome.branch.lr)
    if round.phase == "probe":
        title = "probes (scored by the loss)"
        return Panel(round, title, points, winners.untrained(run, "valid_loss"))
    epoch = round.end / run.info.clock.steps_per_epoch
    return Panel(round, f"round {round.index}, to epoch {epoch:.3g}", points)
