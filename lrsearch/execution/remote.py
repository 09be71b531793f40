"""The main process's side of one worker: Python calls, with a limit on its silence."""

import math
import pickle
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lrsearch.core.protocols import Position, Snapshot
from lrsearch.core.records import Branch, EvalResult, TrainRequest
from lrsearch.execution.packing import Failure, pack
from lrsearch.execution.workers import Worker, WorkerLostError

_LONGEST_WAIT = 1.0
"""Waits are cut into pieces, since on Windows Ctrl-C does not end one."""


@dataclass
class Traffic:
    """What has passed between the main process and its workers: bytes, and a count."""

    jobs: int = 0
    sent: int = 0
    received: int = 0
    requests: int = 0


class Remote:
    """`start` and `finish` are apart, so that many workers can be busy at once.

    A `timeout` of 0 sets no limit.
    """

    def __init__(self, worker: Worker, timeout: float, traffic: Traffic) -> None:
        self.worker, self._timeout, self._traffic = worker, timeout or math.inf, traffic
        self._began = self._allowed = 0.0
        self.is_busy = False

    def start(self, method: str, *arguments: Any, at_least: float = 0) -> None:
        request = pickle.dumps((method, arguments))
        if method == "open":
            self._traffic.jobs += len(request)
        else:
            self._traffic.sent += len(request)
        self._traffic.requests += 1
        self.is_busy = True
        self.worker.send(request)
        self._began, self._allowed = time.monotonic(), max(self._timeout, at_least)

    def finish(self) -> Any:
        """The result. Raises what the worker raised, or WorkerLostError."""
        reply = self._await_reply()
        self.is_busy = False
        self._traffic.received += len(reply)
        if isinstance(result := pickle.loads(reply), Failure):
            raise result.rebuilt(self.worker.name)
        return result

    def place(self, branches: Sequence[Branch], snapshot: Snapshot | None) -> None:
        self.start("place", branches, None if snapshot is None else pack(snapshot))
        self.finish()

    def train(self, request: TrainRequest, limit: int) -> dict[int, Position]:
        self.start("train", request, limit)
        return self.finish()

    def score(self, request: TrainRequest) -> list[EvalResult]:
        self.start("score", request)
        return self.finish()

    def _await_reply(self) -> bytes:
        # Even past the deadline there is one wait: the time may have gone on another worker.
        while True:
            try:
                return self.worker.receive(_LONGEST_WAIT)
            except TimeoutError:
                if time.monotonic() - self._began >= self._allowed:
                    raise WorkerLostError(f"was silent for {self._allowed:g} s") from None
