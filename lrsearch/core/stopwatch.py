"""Where a run's wall time goes."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")

BOOKKEEPING = "bookkeeping"
ACTIVITIES = ("training", "validation", "data", BOOKKEEPING)


def plain_run_seconds(seconds: Mapping[str, float], runs: float) -> float | None:
    """What one run's training would take, at the pace at which so many `runs` were trained."""
    training = seconds.get("training", 0.0) + seconds.get("data", 0.0)
    return training / runs if training and runs else None


class Stopwatch:
    """Charges each moment to one activity: the innermost, or else to bookkeeping."""

    def __init__(self) -> None:
        self._seconds = dict.fromkeys(ACTIVITIES, 0.0)
        self._activity, self._since = BOOKKEEPING, time.perf_counter()

    @contextmanager
    def on(self, activity: str) -> Iterator[None]:
        outer = self._switch(activity)
        try:
            yield
        finally:
            self._switch(outer)

    def loading(self, batches: Iterable[T]) -> Iterator[T]:
        """The same batches. The wait for each is charged to data."""
        outer = self._switch("data")
        for batch in batches:
            self._switch(outer)
            yield batch
            self._switch("data")
        self._switch(outer)

    def read(self) -> dict[str, float]:
        self._switch(self._activity)
        return dict(self._seconds)

    def reset(self, seconds: dict[str, float]) -> None:
        """Count on from these seconds."""
        self._seconds = dict.fromkeys(ACTIVITIES, 0.0) | seconds
        self._since = time.perf_counter()

    def _switch(self, activity: str) -> str:
        now, before = time.perf_counter(), self._activity
        self._seconds[before] += now - self._since
        self._activity, self._since = activity, now
        return before
