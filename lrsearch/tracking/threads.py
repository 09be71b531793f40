"""Trackers run in threads, so that a run never waits for them, except briefly at its end."""

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from lrsearch.child_process import IsolatedFunction
from lrsearch.config.secrets import describe
from lrsearch.core.protocols import Observer, Position, RunStart
from lrsearch.core.records import Round
from lrsearch.core.trackers import RunState, Tracker

log = logging.getLogger(__name__)

INTERVAL = 1.0
"""Seconds between two calls of a tracker. It doubles with each failure in a row."""
MAX_INTERVAL = 60.0
END_TIMEOUT = 30.0
"""How long the end of a run waits for a tracker that shows no progress."""
END_TIMEOUT_AFTER_SIGNAL = 5.0

Signal = Callable[[], str | None]
"""Names the signal that is stopping the run, if there is one."""


class TrackerThread(threading.Thread):
    """Calls a tracker with the run's newest state. Secrets in `urls` are kept out of warnings."""

    def __init__(self, name: str, tracker: Tracker, urls: Sequence[str] = ()) -> None:
        super().__init__(name=name, daemon=True)
        self._tracker, self._urls, self.last_progress = tracker, urls, 0.0
        self._is_due, self._is_ending = threading.Event(), threading.Event()
        self._is_closed = False
        self._failures = 0

    def update(self, state: RunState) -> None:
        self._state = state
        self._is_due.set()
        if state.summary is not None:
            self._is_ending.set()

    def close(self) -> None:
        self._is_closed = True
        if isinstance(self._tracker, IsolatedFunction):
            self._tracker.close()

    def run(self) -> None:
        while self._is_due.wait() and not self._is_closed:
            self._is_due.clear()
            state = self._state
            self._deliver(state)
            if state.summary is not None:
                return
            self._is_ending.wait(min(INTERVAL * 2 ** min(self._failures, 10), MAX_INTERVAL))

    def _deliver(self, state: RunState) -> None:
        try:
            self._tracker(state, self._note_progress)
        except Exception as error:
            if self._is_closed:
                return
            problem = describe(error, self._urls)
            if state.summary is not None:
                log.warning("%s is incomplete: %s", self.name, problem)
            elif not self._failures:
                log.warning("%s failed, and will catch up when it can: %s", self.name, problem)
            self._failures += 1
            self._is_due.set()
        else:
            if self._failures:
                log.info("%s has caught up.", self.name)
            self._failures = 0

    def _note_progress(self) -> None:
        self.last_progress = time.monotonic()


class TrackerThreads(Observer):
    """Gathers a run's events into a `RunState`, and passes each new one to the threads."""

    def __init__(self, threads: Sequence[TrackerThread], signal: Signal) -> None:
        self._threads, self._signal = threads, signal
        self._lock = threading.Lock()

    def run_started(self, opening: RunStart) -> None:
        self._state = RunState(opening, tuple(opening.rounds))
        self._update()
        for thread in self._threads:
            thread.start()

    def round_moved(self, so_far: Round, positions: Mapping[int, Position]) -> None:
        known = self._state.open_round
        if known is None or len(known.readings) != len(so_far.readings):
            self._update(open_round=so_far)

    def round_ended(self, round: Round) -> None:
        self._update(rounds=(*self._state.rounds, round), open_round=None)

    def folder_changed(self) -> None:
        self._update()

    def run_ended(self, summary: Mapping[str, Any]) -> None:
        self._update(summary=summary)
        began = time.monotonic()
        try:
            for thread in self._threads:
                while thread.is_alive() and self._is_worth_waiting(thread, began):
                    thread.join(0.05)
                if thread.is_alive():
                    log.warning("%s is incomplete: the run could not wait for it.", thread.name)
        finally:
            for thread in self._threads:
                thread.close()

    def _update(self, **changes: Any) -> None:
        with self._lock:  # the folder's writer calls from its own thread
            self._state = replace(self._state, **changes)
            for thread in self._threads:
                thread.update(self._state)

    def _is_worth_waiting(self, thread: TrackerThread, began: float) -> bool:
        # A pre-empted machine may be gone for good, so only Ctrl-C cuts an advancing upload.
        signal = self._signal()
        since = began if signal == "SIGINT" else max(began, thread.last_progress)
        return time.monotonic() - since < (END_TIMEOUT_AFTER_SIGNAL if signal else END_TIMEOUT)
