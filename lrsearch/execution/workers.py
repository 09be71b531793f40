"""The main process's side of workers: what a backend provides, calls on it, and the local one."""

import math
import pickle
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from lrsearch.child_process import ChildProcess, WorkerLostError
from lrsearch.execution.packing import Failure
from lrsearch.execution.server import WorkerServer

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_START_SECONDS = 300
"""Importing torch and loading the data may take this long, however short `worker_timeout` is."""


class Worker(Protocol):
    """A process that runs a `WorkerServer`. It has one request at a time."""

    name: str

    def send(self, request: bytes) -> None:
        """Hand over a request without waiting, whatever state the worker is in."""

    def receive(self, timeout: float) -> bytes:
        """The reply. Raises TimeoutError if it is late, and WorkerLostError if none can come."""

    def close(self) -> None:
        """Give up on this worker. Its backend never lists it again."""


class WorkerBackend(Protocol):
    def workers(self) -> Sequence[Worker]:
        """The current workers, with new ones in place of closed ones where that is possible."""

    def close(self) -> None:
        """End whatever the backend started."""


@dataclass
class Traffic:
    """The bytes that have passed between the main process and its workers, and the requests."""

    jobs: int = 0
    sent: int = 0
    received: int = 0
    requests: int = 0


class WorkerClient:
    """Calls a worker's methods, allowing each `timeout` seconds (0 sets no limit).

    `start` and `finish` are separate so that many workers can be busy at once.
    """

    def __init__(self, worker: Worker, timeout: float, traffic: Traffic) -> None:
        self.worker, self._timeout, self._traffic = worker, timeout or math.inf, traffic
        self._began = self._allowed = 0.0
        self.is_busy = False

    def call(self, method: str, *arguments: Any) -> Any:
        self.start(method, *arguments)
        return self.finish()

    def start(self, method: str, *arguments: Any) -> None:
        request = pickle.dumps((method, arguments))
        if method == "open":
            self._traffic.jobs += len(request)
        else:
            self._traffic.sent += len(request)
        self._traffic.requests += 1
        self.is_busy = True
        self.worker.send(request)
        self._began = time.monotonic()
        self._allowed = max(self._timeout, _START_SECONDS if method == "open" else 0)

    def finish(self) -> Any:
        """The result. Raises what the worker raised, or WorkerLostError."""
        # Look before checking the deadline: the time may have been spent on another worker.
        while True:
            with suppress(TimeoutError):
                reply = self.worker.receive(1.0)  # briefly, since on Windows Ctrl-C ends no wait
                break
            if time.monotonic() - self._began >= self._allowed:
                raise WorkerLostError(f"was silent for {self._allowed:g} s")
        self.is_busy = False
        self._traffic.received += len(reply)
        if isinstance(result := pickle.loads(reply), Failure):
            raise result.rebuilt(self.worker.name)
        return result


class ProcessWorker(ChildProcess):
    def __init__(self, number: int, device: str, threads: int | None) -> None:
        self.name = f"worker {number} on {device}"
        env = dict.fromkeys(_THREAD_VARIABLES, str(threads)) if threads else None
        super().__init__(WorkerServer(self.name, device).answer, env)


class ProcessBackend:
    """One process for each of `devices`. A lost one is replaced."""

    def __init__(self, devices: Sequence[str], threads: int | None) -> None:
        self._devices, self._threads = devices, threads
        self._workers: dict[int, ProcessWorker] = {}

    def workers(self) -> list[ProcessWorker]:
        for number, device in enumerate(self._devices, start=1):
            if number not in self._workers or self._workers[number].is_closed:
                self._workers[number] = ProcessWorker(number, device, self._threads)
        return list(self._workers.values())

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()
