"""Score against rate: a panel for the start bracket, and one for each fork."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from lrsearch.analysis import winners
from lrsearch.analysis.figures import style
from lrsearch.analysis.figures.style import LOOKS
from lrsearch.core.errors import InputError
from lrsearch.core.records import Round
from lrsearch.store.reader import StoredRun

_PANELS = 12
_ACROSS = 4


@dataclass(frozen=True)
class Dot:
    """A branch. One that diverged or failed has no score."""

    lr: float
    score: float | None
    state: str
    details: str


@dataclass(frozen=True)
class Panel:
    """`untrained` is the loss at the initial weights, which probes have to beat."""

    round: int
    title: str
    dots: list[Dot]
    untrained: float | None = None

    @property
    def finishers(self) -> list[Dot]:
        """The dots that can be joined. A pruned branch was scored earlier, on less data."""
        return [dot for dot in self.dots if dot.state in ("won", "lost")]


def compute(run: StoredRun, rounds: Iterable[int] | None = None) -> list[Panel]:
    """Without `rounds`, the bracket and the forks, spread evenly if they are too many."""
    if rounds is None:
        chosen = _spread([*filter(None, [winners.bracket(run)]), *winners.forks(run)])
    else:
        chosen = [_numbered(run, number) for number in rounds]
    return [_panel(run, round) for round in chosen]


def draw(run: StoredRun, rounds: Iterable[int] | None = None) -> go.Figure:
    if not (panels := compute(run, rounds)):
        raise InputError(f"{run.folder} has no probes and no fork, so no rates were compared.")
    across = min(_ACROSS, len(panels))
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
    named = set()
    for trace in figure.data:
        trace.showlegend = bool(trace.name) and trace.name not in named
        named.add(trace.name)
    figure.update_yaxes(title=style.label(run.info.objective.monitor), col=1)
    if panels[0].untrained is not None:
        figure.update_yaxes(title="score", col=1, row=1)
    figure.update_xaxes(title="searched rate", row=down)
    height = 130 + 210 * down
    figure.update_layout(margin_t=72, legend_y=1 + 34 / (height - 120))
    return style.themed(figure, height)


def _draw_panel(figure: go.Figure, panel: Panel, cell: dict[str, int]) -> None:
    rates = [dot.lr for dot in panel.dots if dot.score is not None] or [1.0]
    scores = [dot.score for dot in panel.dots if dot.score is not None] or [1.0]
    # A rate that diverged far beyond the others is drawn at the panel's edge.
    near = [dot.lr for dot in panel.dots if min(rates) / 1e3 <= dot.lr <= max(rates) * 1e3] or rates
    low, high = math.log10(min(near)), math.log10(max(near))
    room = max(0.1, (high - low) / 10)
    left, right = 10 ** (low - 0.9 * room), 10 ** (high + 0.9 * room)
    finishers = panel.finishers
    if len({dot.lr for dot in finishers}) == len(finishers):  # else other dimensions differ too
        x, y = [dot.lr for dot in finishers], [dot.score for dot in finishers]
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
    for state, look in LOOKS.items():
        if dots := [dot for dot in panel.dots if dot.state == state]:
            symbol, size = ("diamond", 12) if state == "won" else (look.symbol, 8)
            figure.add_scatter(
                x=[min(max(dot.lr, left), right) for dot in dots],
                y=[max(scores) if dot.score is None else dot.score for dot in dots],
                mode="markers",
                marker={"color": look.colour, "symbol": symbol, "size": size},
                name=state,
                legendgroup=state,
                legendrank=1 if state == "won" else 2,
                hovertext=[dot.details for dot in dots],
                hoverinfo="text",
                cliponaxis=False,
                **cell,
            )
    ticks = [float(f"{10 ** (low + share * (high - low)):.2g}") for share in (0, 0.5, 1)]
    figure.update_xaxes(type="log", range=[low - room, high + room], **cell)
    figure.update_xaxes(tickvals=ticks, tickformat=style.tick_format(ticks), tickangle=0, **cell)
    figure.update_yaxes(**style.score_axis(scores), **cell)


def _panel(run: StoredRun, round: Round) -> Panel:
    outcomes = sorted(round.outcomes, key=lambda outcome: outcome.branch.lr)
    dots = [
        Dot(o.branch.lr, o.score, o.state, style.details(round, o))
        for o in outcomes
        if o.score is not None or o.state in ("diverged", "failed")
    ]
    if round.phase == "probe":
        title = "start bracket (on the loss)"
        return Panel(round.index, title, dots, winners.untrained(run, "valid_loss"))
    epoch = round.end / run.info.clock.steps_per_epoch
    return Panel(round.index, f"round {round.index}, to epoch {epoch:.3g}", dots)


def _spread(rounds: Sequence[Round]) -> Sequence[Round]:
    if len(rounds) <= _PANELS:
        return rounds
    return [rounds[place * (len(rounds) - 1) // (_PANELS - 1)] for place in range(_PANELS)]


def _numbered(run: StoredRun, number: int) -> Round:
    if number not in range(1, len(run.rounds) + 1):
        raise InputError(f"The run has rounds 1 to {len(run.rounds)}, and no round {number!r}.")
    return run.rounds[number - 1]
