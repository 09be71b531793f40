"""Progress on standard error: live in a terminal or notebook, plain lines when piped."""

import logging
import sys
import textwrap
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from lrsearch.config.secrets import scrub_record
from lrsearch.core.protocols import Observer, Position, RunStart
from lrsearch.core.records import Round
from lrsearch.core.stopwatch import plain_run_seconds
from lrsearch.core.words import duration, listed, score_name, what_was_tried
from lrsearch.tracking import wording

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
    handler.addFilter(scrub_record)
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

    def __init__(self, console: Console, lists_rounds: bool = True) -> None:
        self._console, self._lists_rounds = console, lists_rounds
        self._live: Live | None = None
        self._cell: Any = None
        self._since: tuple[float, int] | None = None
        self._printed, self._last_line = time.monotonic(), ""

    def run_started(self, opening: RunStart) -> None:
        self._info, self._stopwatch = opening.info, opening.stopwatch
        self._spent = sum(round.steps for round in opening.rounds)
        budget = opening.study["search"]["budget"]
        self._budget_steps = budget * self._info.clock.total if isinstance(budget, float) else None
        if self._console.is_interactive and not self._console.is_jupyter:
            # The user's own prints go above the table, unless they are meant for a file or pipe.
            self._live = Live(
                console=self._console,
                auto_refresh=False,
                transient=True,
                redirect_stdout=sys.stdout.isatty(),
            )
            self._live.start()

    def round_moved(self, so_far: Round, positions: Mapping[int, Position]) -> None:
        status = self._status(so_far, positions)
        if self._live:
            self._live.update(self._view(so_far, positions, status), refresh=True)
        elif self._console.is_jupyter:
            self._show_in_notebook(self._view(so_far, positions, status))
        elif time.monotonic() - self._printed > _PLAIN_EVERY or self._has_news(status):
            self._print(status)

    def round_ended(self, round: Round) -> None:
        self._spent += round.steps
        if not self._lists_rounds:
            return
        line = wording.round_line(round, self._info)
        if self._live:
            self._live.update(Group())
            width = max(20, self._console.width)
            self._print(textwrap.fill(line, width, subsequent_indent="  ", break_on_hyphens=False))
        elif self._console.is_jupyter:  # the line takes the table's place
            self._show_in_notebook(Text(line))
            self._cell = None
        else:
            self._print(line)

    def run_ended(self, summary: Mapping[str, Any]) -> None:
        if self._live:
            self._live.update(Group())
            self._live.stop()
        elif self._console.is_jupyter:
            self._show_in_notebook(Text(f"{summary['status']}: {summary['reason']}"))

    def _has_news(self, status: str) -> bool:
        """A script's status changes only with its trials, and each of those takes seconds."""
        return bool(self._info.script) and status != self._last_line

    def _print(self, line: str) -> None:
        self._printed, self._last_line = time.monotonic(), line
        self._console.print(line, soft_wrap=True)

    def _show_in_notebook(self, content: Text | Table) -> None:
        """Rich's own live display would need ipywidgets."""
        from IPython.display import display

        if self._cell:
            self._cell.update(content)
        else:
            self._cell = display(content, display_id=True)

    def _view(self, round: Round, positions: Mapping[int, Position], status: str) -> Table:
        # What is taller than the terminal cannot be erased again.
        room = max(1, min(_MOST_ROWS, self._console.height - 4))
        shown = sorted(round.outcomes, key=lambda outcome: outcome.state != "running")[:room]
        is_by_loss = round.phase == "probe" and not self._info.script
        score = score_name(self._info, "valid_loss" if is_by_loss else self._info.objective.monitor)
        table = Table(box=None, pad_edge=False)
        for heading in ("branch", "values", "train_loss", score, "state", "progress"):
            table.add_column(Text(heading), no_wrap=heading != "values")
        losses = {result.branch: result.train.get("loss") for result in round.readings}
        losses |= {id: at.loss for id, at in positions.items() if at.loss is not None}
        bar_width = min(20, self._console.width // 8)
        for outcome in sorted(shown, key=lambda outcome: outcome.branch.id):
            id = outcome.branch.id
            steps = positions[id].step - round.start if id in positions else outcome.steps
            numbers = ["" if n is None else f"{n:.4g}" for n in (losses.get(id), outcome.score)]
            cells = [str(id), listed(outcome.branch.values), *numbers, outcome.state]
            table.add_row(
                *(Text(cell, no_wrap=True, overflow="ellipsis") for cell in cells),
                ProgressBar(round.end - round.start, steps, width=bar_width),
                style=_STYLES.get(outcome.state),
            )
        view, hidden = Table.grid(), len(round.outcomes) - len(shown)
        view.add_row(table)
        view.add_row(Text(f"{status} ({hidden} more not shown)" if hidden else status))
        return view

    def _status(self, round: Round, positions: Mapping[int, Position]) -> str:
        """Where the run is, what it has cost, and how long it has to go."""
        clock, now = self._info.clock, time.monotonic()
        steps = {outcome.branch.id: outcome.steps for outcome in round.outcomes}
        steps |= {id: at.step - round.start for id, at in positions.items()}
        spent = self._spent + sum(steps.values())
        reached = round.start + max(steps.values()) if round.phase == "train" else 0
        where = wording.place(round, reached, self._info)
        if self._info.script:  # its last run is no part of the rounds
            running = [o.branch.values for o in round.outcomes if o.state == "running"]
            return f"{where}: trying {what_was_tried(running)}" if running else where
        if self._info.is_open_ended:  # the clock holds only a limit to the run's length
            return f"{where}: {spent / clock.steps_per_epoch:.1f} epochs spent so far"
        status = f"{where}: the cost so far is {spent / clock.total:.2f} runs"
        seconds = self._stopwatch.read() if self._stopwatch else {}
        if plain := plain_run_seconds(seconds, spent / clock.total):
            status += f" ({sum(seconds.values()) / plain:.2f} by time)"
        began, spent_then = self._since = self._since or (now, spent)
        whole = self._budget_steps or (spent * clock.total / reached if reached else None)
        if whole is None or spent <= spent_then:
            return status
        left = max(0, whole - spent) * (now - began) / (spent - spent_then)
        return f"{status}; about {duration(left)} left"
