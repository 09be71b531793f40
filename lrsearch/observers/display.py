"""Progress on standard error: live in a terminal or notebook, plain lines when piped."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from lrsearch.core.protocols import Observer, Opening, Position
from lrsearch.core.records import Round
from lrsearch.observers import wording

_STYLES = {"running": "cyan", "pruned": "dim", "skipped": "dim", "diverged": "red", "failed": "red"}
_MOST_ROWS = 16
_PLAIN_EVERY = 30.0


def make_console() -> Console:
    return Console(stderr=True, markup=False, highlight=False, emoji=False)


@contextmanager
def messages_on(console: Console, quiet: bool) -> Iterator[None]:
    """Show what lrsearch logs: warnings always, and notes unless `quiet`."""

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            is_warning = record.levelno >= logging.WARNING
            text = f"warning: {record.getMessage()}" if is_warning else record.getMessage()
            console.print(text, style="yellow" if is_warning else None, soft_wrap=True)

    logger, handler = logging.getLogger("lrsearch"), Handler("WARNING" if quiet else "INFO")
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


class Display(Observer):
    """A line for each finished round, and beneath them the branches of the open one."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._live: Live | None = None
        self._notebook: Any = None
        self._since: tuple[float, int] | None = None
        self._printed = time.monotonic()

    def run_started(self, opening: Opening) -> None:
        self._info = opening.info
        self._spent = sum(round.steps for round in opening.rounds)
        budget = opening.study["search"]["budget"]
        self._ceiling = budget * self._info.clock.total if isinstance(budget, float) else None
        if self._console.is_jupyter:  # rich's own live display would need ipywidgets there
            from IPython.display import display

            self._notebook = display(Group(), display_id=True)
        elif self._console.is_terminal:
            self._live = Live(console=self._console, auto_refresh=False, transient=True)
            self._live.start()

    def round_moved(self, so_far: Round, positions: Mapping[int, Position]) -> None:
        status = self._status(so_far, positions)
        if self._live:
            self._live.update(Group(self._table(so_far, positions), Text(status)), refresh=True)
        elif self._notebook:
            self._notebook.update(self._table(so_far, positions, caption=status))
        elif time.monotonic() - self._printed > _PLAIN_EVERY:
            self._print(status)

    def round_ended(self, round: Round) -> None:
        self._spent += round.steps
        self._print(wording.round_line(round, self._info))

    def run_ended(self, summary: Mapping[str, Any]) -> None:
        if self._live:
            self._live.stop()
        if self._notebook:
            self._notebook.update(Text(f"{summary['status']}: {summary['reason']}"))

    def _print(self, line: str) -> None:
        self._printed = time.monotonic()
        self._console.print(line, soft_wrap=True)

    def _table(
        self, round: Round, positions: Mapping[int, Position], caption: str | None = None
    ) -> RenderableType:
        table = Table(box=None, caption=caption and Text(caption), caption_justify="left")
        score = "score" if round.phase == "probe" else self._info.objective.monitor
        for heading in ("branch", "values", "train_loss", score, "state", "progress"):
            table.add_column(Text(heading))
        losses = {reading.branch: reading.train.get("loss") for reading in round.readings}
        losses |= {id: at.loss for id, at in positions.items() if at.loss is not None}
        shown = sorted(round.outcomes, key=lambda outcome: outcome.state != "running")[:_MOST_ROWS]
        for outcome in sorted(shown, key=lambda outcome: outcome.branch.id):
            id = outcome.branch.id
            steps = positions[id].step - round.start if id in positions else outcome.steps
            numbers = ["" if n is None else f"{n:.4g}" for n in (losses.get(id), outcome.score)]
            cells = [str(id), wording.values(outcome.branch.values), *numbers, outcome.state]
            bar = ProgressBar(round.end - round.start, steps, width=20)
            table.add_row(*map(Text, cells), bar, style=_STYLES.get(outcome.state))
        return table

    def _status(self, round: Round, positions: Mapping[int, Position]) -> str:
        clock, now = self._info.clock, time.monotonic()
        steps = {outcome.branch.id: outcome.steps for outcome in round.outcomes}
        steps |= {id: at.step - round.start for id, at in positions.items()}
        spent = self._spent + sum(steps.values())
        reached = round.start + max(steps.values()) if round.phase == "train" else 0
        began, spent_then = self._since = self._since or (now, spent)
        where = (
            f"epoch {reached / clock.steps_per_epoch:.1f}/{clock.epochs}" if reached else "probing"
        )
        status = f"round {round.index}, {where}, cost {spent / clock.total:.2f} runs"
        whole = self._ceiling or (spent * clock.total / reached if reached else None)
        if whole is None or spent <= spent_then:
            return status
        left = max(0, whole - spent) * (now - began) / (spent - spent_then)
        return f"{status}, about {wording.duration(left)} left"
