"""Signals and the time limit. They ask for a stop, which comes once the round can be saved."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

_SIGNALS = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGBREAK")


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run. `result` is what it had found; the same call resumes it."""

    result: Any = None


class StopRequested(BaseException):
    """The open round has been saved, and the run is to end here."""


@dataclass
class Stopper:
    deadline: float | None
    signal: str | None = None
    _is_saved: bool = False

    @property
    def reason(self) -> str | None:
        if self.signal:
            return f"stopped by {self.signal}"
        is_late = self.deadline is not None and time.monotonic() >= self.deadline
        return "max_time was reached" if is_late else None

    def sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while not self.reason and (left := end - time.monotonic()) > 0:
            time.sleep(min(left, 0.1))

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """For work that follows a checkpoint: a signal stops it right away."""
        self._is_saved = True
        try:
            if self.signal:
                raise StopRequested
            yield
        finally:
            self._is_saved = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Take over the signals, where Python allows that. A second Ctrl-C stops at once."""

        def handle(number: int, _: FrameType | None) -> None:
            if self.signal and number == signal.SIGINT:
                raise KeyboardInterrupt
            self.signal = signal.Signals(number).name
            if self._is_saved:
                raise StopRequested

        with ExitStack() as undo:
            if threading.current_thread() is threading.main_thread():
                for number in (getattr(signal, name) for name in _SIGNALS if hasattr(signal, name)):
                    before = signal.signal(number, handle)
                    undo.callback(
                        signal.signal, number, signal.SIG_DFL if before is None else before
                    )
            yield
