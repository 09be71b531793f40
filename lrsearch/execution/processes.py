"""Workers as loky processes on this machine.

A new process imports this module before it can ignore Ctrl-C, so torch is not imported here.
"""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection

import psutil
from joblib.externals.loky.backend import get_context

from lrsearch.execution.workers import WorkerLostError

_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGBREAK")
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


class ProcessWorker:
    """A bare loky process: loky's own pool replaces a worker that grows, as one with a cache does.

    Unlike `spawn`, loky does not run the user's script again, so that needs no `__main__` guard.
    """

    def __init__(self, number: int, device: str, threads: int | None) -> None:
        self.name, self.device = f"worker {number} on {device}", device
        self.is_dismissed = False
        context = get_context("loky")
        self._pipe, far_end = context.Pipe()
        self.process = context.Process(
            target=_serve,
            args=(self.name, far_end, os.getpid(), multiprocessing.get_start_method(True)),
            env=dict.fromkeys(_THREAD_VARIABLES, str(threads)) if threads else None,
        )
        self.process.start()
        far_end.close()
        # A worker that is frozen would block a large request for ever, so a thread carries it.
        self._courier = ThreadPoolExecutor(1, thread_name_prefix="lrsearch-courier")
        self._reply: Future[bytes] = Future()

    def send(self, request: bytes) -> None:
        self._reply = self._courier.submit(self._exchange, request)

    def receive(self, timeout: float) -> bytes:
        if self._reply.exception(timeout) is None:
            return self._reply.result()
        self.process.join(timeout)
        raise WorkerLostError(f"died with exit code {self.process.exitcode}")

    def dismiss(self) -> None:
        if self.is_dismissed:
            return
        self.is_dismissed = True
        if self.process.is_alive():
            _kill_with_children(self.process.pid)
        self.process.join()
        self._courier.shutdown()
        self._pipe.close()

    def _exchange(self, request: bytes) -> bytes:
        self._pipe.send_bytes(request)
        return self._pipe.recv_bytes()


class ProcessBackend:
    """One process for each of `devices`, started anew when it is lost."""

    def __init__(self, devices: Sequence[str], threads: int | None) -> None:
        self._devices, self._threads = devices, threads
        self._workers: dict[int, ProcessWorker] = {}

    def workers(self) -> list[ProcessWorker]:
        for number, device in enumerate(self._devices, start=1):
            if number not in self._workers or self._workers[number].is_dismissed:
                self._workers[number] = ProcessWorker(number, device, self._threads)
        return list(self._workers.values())

    def close(self) -> None:
        for worker in self._workers.values():
            worker.dismiss()


def _serve(name: str, pipe: Connection, parent: int, start_method: str | None) -> None:
    # A terminal or SLURM signals the whole group, and the main process needs us for its checkpoint.
    for each in filter(lambda each: hasattr(signal, each), _STOP_SIGNALS):
        signal.signal(getattr(signal, each), signal.SIG_IGN)
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    multiprocessing.set_start_method(start_method, force=True)  # for a DataLoader's workers
    if hasattr(os, "register_at_fork"):  # they would hold the pipe open after our death
        os.register_at_fork(after_in_child=pipe.close)

    from lrsearch.execution.host import Host

    host = Host(name)
    with suppress(EOFError, ConnectionError):
        while True:
            pipe.send_bytes(host.answer(pipe.recv_bytes()))
            print(end="", flush=True)  # we end by a kill, which would lose what callbacks printed


def _die_with(parent: int) -> None:
    with suppress(psutil.Error):
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    _kill_with_children(os.getpid())


def _kill_with_children(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        for each in (*process.children(recursive=True), process):
            with suppress(psutil.NoSuchProcess):
                each.kill()
