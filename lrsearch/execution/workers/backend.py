"""What the pool needs of its workers, and the workers on this machine."""

import pickle
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol

from lrsearch.child_process import ChildProcess, WorkerLostError
from lrsearch.execution.packing import Failure
from lrsearch.execution.workers.server import WorkerServer

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


class Worker(ABC):
    """A process that runs a `WorkerServer`. It has one request at a time."""

    name: str
    is_busy = False

    @abstractmethod
    def send(self, request: bytes) -> None:
        """Hand over a request without waiting, whatever state the worker is in."""

    @abstractmethod
    def receive(self, timeout: float) -> bytes:
        """The reply. Raises TimeoutError if it is late, and WorkerLostError if none can come."""

    @abstractmethod
    def close(self) -> None:
        """Give up on this worker. Its backend never lists it again."""

    def start(self, method: str, *arguments: Any) -> None:
        """Begin a call of the server's method, so that other workers can be started meanwhile."""
        self.is_busy = True
        self.send(pickle.dumps((method, arguments)))
        self._began = time.monotonic()

    def finish(self, timeout: float) -> Any:
        """The call's result. Raises what the server raised, or WorkerLostError."""
        # Look before checking the deadline: the time may have been spent on another worker.
        while True:
            with suppress(TimeoutError):
                reply = self.receive(1.0)  # briefly, since on Windows Ctrl-C ends no wait
                break
            if time.monotonic() - self._began >= timeout:
                raise WorkerLostError(f"was silent for {timeout:g} s")
        self.is_busy = False
        if isinstance(result := pickle.loads(reply), Failure):
            raise result.rebuilt(self.name)
        return result


class WorkerBackend(Protocol):
    def workers(self) -> Sequence[Worker]:
        """The current workers, with new ones in place of closed ones where that is possible."""

    def close(self) -> None:
        """End whatever the backend started."""


class ProcessWorker(ChildProcess, Worker):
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
