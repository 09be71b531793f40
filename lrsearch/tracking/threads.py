"""Trackers run in threads, so that a run never waits for them, except briefly at its end."""

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lrsearch.child_process import IsolatedFunction
from lrsearch.config.secrets import describe
from lrsearch.core.protocols import Observer, Position, RunStart
from lrsearch.core.records import Round
from lrsearch.core.trackers import RunState, Tracker

log = logging.getLogger(__name__)

INTERVAL, MAX_INTERVAL = 1.0, 60.0
"""Seconds between two calls of a tracker. They double with each failure in a row."""
END_TIMEOUT, END_TIMEOUT_AFTER_SIGNAL = 30.0, 5.0
"""How long the end of a run waits for a tracker that shows no progress."""

Signal = Callable[[], str | None]
"""Names the signal that is stopping the run, if there is one."""


@dataclass
class Destination:
    """A tracker, with its name for warnings. Secrets in `urls` are kept out of those."""

    name: str
    tracker: Tracker
    urls: Sequence[str] = ()
    is_due: threading.Event = field(default_factory=threading.Event)
    last_progress: float = 0.0

    def note_progress(self) -> None:
        self.last_progress = time.monotonic()


class TrackerThreads(Observer):
    """Gathers a run's events into a `RunState`. A thread for each tracker passes the newest on."""

    def __init__(self, destinations: Sequence[Destination], signal: Signal) -> None:
        self._destinations, self._signal = destinations, signal
        self._is_ending, self._is_over = threading.Event(), False

    def run_started(self, opening: RunStart) -> None:
        self._state = RunState(opening, tuple(opening.rounds))
        self._threads = [
            threading.Thread(target=self._serve, args=[each], name=each.name, daemon=True)
            for each in self._destinations
        ]
        self.folder_changed()
        for thread in self._threads:
            thread.start()

    def round_moved(self, so_far: Round, positions: Mapping[int, Position]) -> None:
        known = self._state.open_round
        if known is None or len(known.readings) != len(so_far.readings):
            self._update(open_round=so_far)

    def round_ended(self, round: Round) -> None:
        self._update(rounds=(*self._state.rounds, round), open_round=None)

    def folder_changed(self) -> None:
        for destination in self._destinations:
            destination.is_due.set()

    def run_ended(self, summary: Mapping[str, Any]) -> None:
        self._update(summary=summary)
        self._is_ending.set()
        began = time.monotonic()
        try:
            for destination, thread in zip(self._destinations, self._threads, strict=True):
                while thread.is_alive() and self._is_worth_waiting(destination, began):
                    thread.join(0.05)
                if thread.is_alive():
                    log.warning("%s is incomplete: the run could not wait for it.", thread.name)
        finally:
            self._is_over = True
            for destination in self._destinations:
                if isinstance(destination.tracker, IsolatedFunction):
                    destination.tracker.close()

    def _update(self, **changes: Any) -> None:
        self._state = replace(self._state, **changes)
        self.folder_changed()

    def _serve(self, destination: Destination) -> None:
        name, failures = destination.name, 0
        while destination.is_due.wait() and not self._is_over:
            destination.is_due.clear()
            state = self._state
            try:
                destination.tracker(state, destination.note_progress)
                if failures:
                    log.info("%s has caught up.", name)
                failures = 0
            except Exception as error:
                problem = describe(error, destination.urls)
                if state.summary is not None and not self._is_over:
                    log.warning("%s is incomplete: %s", name, problem)
                elif not (failures or self._is_over):
                    log.warning("%s failed, and will catch up when it can: %s", name, problem)
                failures += 1
                destination.is_due.set()
            if state.summary is not None:
                return
            self._is_ending.wait(min(INTERVAL * 2 ** min(failures, 10), MAX_INTERVAL))

    def _is_worth_waiting(self, destination: Destination, began: float) -> bool:
        # A pre-empted machine may be gone for good, so only Ctrl-C cuts an advancing upload.
        signal = self._signal()
        since = began if signal == "SIGINT" else max(began, destination.last_progress)
        return time.monotonic() - since < (END_TIMEOUT_AFTER_SIGNAL if signal else END_TIMEOUT)
