"""Workers on this machine."""

from collections.abc import Sequence

from lrsearch.child_process import ChildProcess
from lrsearch.execution.workers.backend import Worker
from lrsearch.execution.workers.server import WorkerServer

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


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
