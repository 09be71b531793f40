"""The one supervisor of child processes, for training workers and for trackers alike.

A new child imports this module before it can ignore Ctrl-C, so torch is not imported here.
"""

import atexit
import multiprocessing
import os
import pickle
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

import psutil
from joblib.externals.loky.backend import get_context
from joblib.externals.loky.backend.utils import kill_process_tree

from lrsearch.core.errors import InputError
from lrsearch.core.trackers import Alive

Argument = TypeVar("Argument")
Result = TypeVar("Result")

_START_LOCK = threading.Lock()  # trackers start children from several threads at once


class WorkerLostError(RuntimeError):
    """Another process died or fell silent, and its state is gone. The message says which."""


class ChildProcess:
    """A process that answers each request with `handler(request, alive)`, until it is closed.

    It is started by loky, which unlike `spawn` does not run the user's script again. Loky's own
    pool will not do: it replaces a worker whose memory grows, as one with a cache does.
    """

    def __init__(
        self,
        handler: Callable[[bytes, Alive], bytes],
        env: dict[str, str] | None = None,
        is_silent: bool = False,
    ) -> None:
        self.is_closed = False
        self._requests: SimpleQueue[bytes | None] = SimpleQueue()
        self._replies: SimpleQueue[bytes | None] = SimpleQueue()
        context, start_method = get_context("loky"), multiprocessing.get_start_method(True)
        pipe, far_end = context.Pipe()
        arguments = pickle.dumps(handler), far_end, os.getpid(), start_method, is_silent
        self._process = context.Process(target=_serve, args=arguments, env=env)
        with _START_LOCK, children_allowed(), far_end:
            self._process.start()
        atexit.register(self.close)  # or Python would wait for the child at exit
        # A frozen child would block a large request for ever, so a thread does the talking.
        threading.Thread(target=self._relay, args=(pipe,), daemon=True).start()

    def send(self, request: bytes) -> None:
        self._requests.put(request)

    def receive(self, timeout: float) -> bytes:
        """The reply, or no bytes if the handler has only called `alive`."""
        try:
            reply = self._replies.get(timeout=timeout)
        except Empty:
            raise TimeoutError(f"no answer in {timeout:.0f} s") from None
        if reply is None:
            self._process.join(1)
            raise WorkerLostError(f"died with exit code {self._process.exitcode}")
        return reply

    def close(self) -> None:
        """Kill the child, and whatever it started."""
        self.is_closed = True
        atexit.unregister(self.close)
        if self._process.is_alive():
            kill_process_tree(self._process)
        self._process.join()
        self._requests.put(None)

    def _relay(self, pipe: Connection) -> None:
        with suppress(EOFError, OSError), pipe:
            while request := self._requests.get():
                pipe.send_bytes(request)
                while not (reply := pipe.recv_bytes()):
                    self._replies.put(b"")
                self._replies.put(reply)
        self._replies.put(None)


class IsolatedFunction(Generic[Argument, Result]):
    """Runs a function in a child process, which keeps the function's state between calls.

    Network libraries draw retry delays from the global `random`, which training has just seeded;
    they log URLs with tokens in them; and they hang. In a child none of that reaches the run. One
    that is silent for `timeout` seconds is killed, and the next call starts another.
    """

    def __init__(self, function: Callable[[Argument, Alive], Result], timeout: float) -> None:
        self._function, self.timeout = function, timeout
        self._child: ChildProcess | None = None
        self._is_closed = False

    def __call__(self, argument: Argument, alive: Alive, busy_for: float = 0.0) -> Result:
        """For the first `busy_for` seconds, the function counts as advancing even if silent."""
        if self._is_closed:
            raise RuntimeError("the run has ended")
        if self._child is None or self._child.is_closed:
            self._child = ChildProcess(partial(_call, self._function), is_silent=True)
        self._child.send(pickle.dumps(argument))
        busy_until = time.monotonic() + busy_for
        try:
            while not (reply := self._receive(self._child, busy_until)):
                alive()
        except (TimeoutError, WorkerLostError) as error:
            self._child.close()
            raise type(error)(f"its process ended: {error}") from None
        if isinstance(result := pickle.loads(reply), Exception):
            raise result
        return result

    def close(self) -> None:
        self._is_closed = True
        if self._child:
            self._child.close()

    def _receive(self, child: ChildProcess, busy_until: float) -> bytes:
        if time.monotonic() >= busy_until:
            return child.receive(self.timeout)
        with suppress(TimeoutError):
            return child.receive(0.5)
        return b""


@contextmanager
def children_allowed() -> Iterator[None]:
    """`multiprocessing` forbids children to a daemon process, such as a Dask worker."""
    process = multiprocessing.current_process()
    was_daemon, process.daemon = process.daemon, False
    try:
        yield
    finally:
        process.daemon = was_daemon


def _call(function: Callable[[Any, Alive], Any], request: bytes, alive: Alive) -> bytes:
    try:
        return pickle.dumps(function(pickle.loads(request), alive))
    except (InputError, FileNotFoundError) as error:
        return pickle.dumps(error)
    except Exception as error:  # sent as text, since a library's own errors may not unpickle
        kind = "" if type(error) is RuntimeError else f"{type(error).__name__}: "
        return pickle.dumps(RuntimeError(f"{kind}{error}"))


def _serve(
    pickled: bytes, pipe: Connection, parent: int, start_method: str | None, is_silent: bool
) -> None:
    # A terminal or SLURM signals every process of a job, but the parent needs us while it stops.
    for name in {"SIGINT", "SIGTERM", "SIGUSR1", "SIGBREAK"} & vars(signal).keys():
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    multiprocessing.set_start_method(start_method, force=True)  # for a DataLoader's workers
    if hasattr(os, "register_at_fork"):  # they would hold the pipe open after our death
        os.register_at_fork(after_in_child=pipe.close)
    for stream in (0, 1, 2) if is_silent else ():
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    handler, send_lock = pickle.loads(pickled), threading.Lock()

    def send(reply: bytes = b"") -> None:
        with send_lock:  # a library may call `alive` from a thread of its own
            pipe.send_bytes(reply)

    with suppress(EOFError, ConnectionError):
        while True:
            reply = handler(pipe.recv_bytes(), send)
            print(end="", flush=True)  # we end by a kill, which would lose what callbacks printed
            send(reply)


def _die_with(parent: int) -> None:
    with suppress(psutil.Error):
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    kill_process_tree(multiprocessing.current_process())
