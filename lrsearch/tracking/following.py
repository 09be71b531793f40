"""Keeping trackers up with a run that never waits for them, except briefly at its end."""

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from lrsearch.child_process import Isolated
from lrsearch.config.secrets import describe
from lrsearch.core.protocols import Observer, Position, RunStart
from lrsearch.core.records import Round
from lrsearch.core.trackers import RunState, Tracker

log = logging.getLogger(__name__)

THREAD = "lrsearch-tracker"
REST = 1.0
"""Seconds between two calls of a tracker. It doubles with each failure in a row."""
LONGEST_REST = 60.0
PATIENCE = 30.0
"""How long the end of a run waits for a tracker that shows no progress."""
PATIENCE_AFTER_SIGNAL = 5.0

Signal = Callable[[], str | None]
"""Names the signal that is stopping the run, if there is one."""


class Follower:
    """A thread that hands its tracker the newest story. `urls` may hold secrets."""

    def __init__(self, name: str, tracker: Tracker, urls: Sequence[str] = ()) -> None:
        self.name, self._tracker, self._urls = name, tracker, urls
        self.last_progress = 0.0
        self.thread = threading.Thread(target=self._follow, name=THREAD, daemon=True)
        self._has_news, self._is_ending = threading.Event(), threading.Event()
        self._is_dismissed = False
        self._failures = 0

    def tell(self, story: RunState) -> None:
        self._story = story
        self._has_news.set()
        if story.summary is not None:
            self._is_ending.set()

    def dismiss(self) -> None:
        self._is_dismissed = True
        if isinstance(self._tracker, Isolated):
            self._tracker.close()

    def _follow(self) -> None:
        while self._has_news.wait() and not self._is_dismissed:
            self._has_news.clear()
            story = self._story
            self._deliver(story)
            if story.summary is not None:
                return
            self._is_ending.wait(min(REST * 2 ** min(self._failures, 10), LONGEST_REST))

    def _deliver(self, story: RunState) -> None:
        try:
            self._tracker(story, self._note_progress)
        except Exception as error:
            if self._is_dismissed:
                return
            if story.summary is not None:
                log.warning("%s is incomplete: %s", self.name, describe(error, self._urls))
            elif not self._failures:
                problem = describe(error, self._urls)
                log.warning("%s failed, and will catch up when it can: %s", self.name, problem)
            self._failures += 1
            self._has_news.set()
        else:
            if self._failures:
                log.info("%s has caught up.", self.name)
            self._failures = 0

    def _note_progress(self) -> None:
        self.last_progress = time.monotonic()


class Followers(Observer):
    """Turns events into stories."""

    def __init__(self, members: Sequence[Follower], signal: Signal) -> None:
        self._members, self._signal = members, signal
        self._lock = threading.Lock()

    def run_started(self, opening: RunStart) -> None:
        self._story = RunState(opening, tuple(opening.rounds))
        self._tell()
        for member in self._members:
            member.thread.start()

    def round_moved(self, so_far: Round, positions: Mapping[int, Position]) -> None:
        known = self._story.open_round
        if known is None or len(known.readings) != len(so_far.readings):
            self._tell(open_round=so_far)

    def round_ended(self, round: Round) -> None:
        self._tell(rounds=(*self._story.rounds, round), open_round=None)

    def folder_changed(self) -> None:
        self._tell()

    def run_ended(self, summary: Mapping[str, Any]) -> None:
        self._tell(summary=summary)
        began = time.monotonic()
        try:
            for member in self._members:
                while member.thread.is_alive() and self._is_worth_waiting(member, began):
                    member.thread.join(0.05)
                if member.thread.is_alive():
                    log.warning("%s is incomplete: the run could not wait for it.", member.name)
        finally:
            for member in self._members:
                member.dismiss()

    def _tell(self, **news: Any) -> None:
        with self._lock:  # the folder's writer calls from its own thread
            self._story = replace(self._story, **news)
            for member in self._members:
                member.tell(self._story)

    def _is_worth_waiting(self, member: Follower, began: float) -> bool:
        # Pre-emption is when an upload matters most, so only Ctrl-C cuts one that is advancing.
        signal = self._signal()
        since = began if signal == "SIGINT" else max(began, member.last_progress)
        return time.monotonic() - since < (PATIENCE_AFTER_SIGNAL if signal else PATIENCE)
