"""Calling a function in a process of its own.

Network libraries draw their retry delays from the global `random`, which training has just seeded;
they log URLs with tokens in them; and they hang. In a child none of that reaches the run, and the
child can be killed. It is a plain subprocess because `multiprocessing` would import the user's
script again.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import IO, Any, Generic, TypeVar

from lrsearch.core.errors import InputError
from lrsearch.core.trackers import Alive

Argument = TypeVar("Argument")
Result = TypeVar("Result")


class Isolated(Generic[Argument, Result]):
    """The child starts at the first call, and keeps the function's state between calls.

    One that is silent for `patience` seconds is killed, and the next call starts another.
    """

    def __init__(self, function: Callable[[Argument, Alive], Result], patience: float) -> None:
        self._function, self._patience = function, patience
        self._child: subprocess.Popen[bytes] | None = None

    def __call__(self, argument: Argument, alive: Alive = lambda: None) -> Result:
        if self._child is None:
            self._start()
        self._requests.put(pickle.dumps(argument))
        while True:
            try:
                kind, value = self._replies.get(timeout=self._patience)
            except Empty:
                kind, value = "lost", TimeoutError(f"no answer in {self._patience:.0f} s")
            if kind == "alive":
                alive()
            elif kind == "returned":
                return value
            else:
                if kind == "lost":
                    self.close()
                raise value

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            child.kill()
            child.wait()
            self._requests.put(None)

    def _start(self) -> None:
        self._requests: SimpleQueue[bytes | None] = SimpleQueue()
        self._replies: SimpleQueue[tuple[str, Any]] = SimpleQueue()
        self._requests.put(pickle.dumps(self._function))
        self._child = child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
            start_new_session=True,  # Ctrl-C is for the run, which then has its last say here
        )
        loss = ("lost", RuntimeError("its process ended"))
        _in_background(_write, child.stdin, self._requests)
        _in_background(_read, child.stdout, self._replies, partial(self._replies.put, loss))


def _in_background(function: Callable[..., None], *arguments: Any) -> None:
    threading.Thread(target=function, args=arguments, name="lrsearch-pipe", daemon=True).start()


def _write(pipe: IO[bytes], messages: SimpleQueue[bytes | None]) -> None:
    with suppress(OSError), pipe:
        while message := messages.get():
            pipe.write(message)
            pipe.flush()


def _read(pipe: IO[bytes], messages: SimpleQueue[Any], at_end: Callable[[], None]) -> None:
    try:
        with suppress(EOFError, OSError, pickle.UnpicklingError), pipe:
            while True:
                messages.put(pickle.load(pipe))
    finally:
        at_end()


def _serve() -> None:
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGBREAK"):  # a scheduler signals the whole job
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1):  # a library that prints or prompts must not touch the pipes
        os.dup2(nowhere, descriptor)
    requests: SimpleQueue[Any] = SimpleQueue()
    # The pipe closes however the parent ends, so even a hung child never outlives it.
    _in_background(_read, incoming, requests, lambda: os._exit(0))
    last_word = 0.0

    def reply(kind: str, value: Any = None) -> None:
        nonlocal last_word
        last_word = time.monotonic()
        outgoing.write(pickle.dumps((kind, value)))
        outgoing.flush()

    def alive() -> None:
        if time.monotonic() - last_word > 0.2:
            reply("alive")

    function = requests.get()
    while True:
        try:
            reply("returned", function(requests.get(), alive))
        except InputError as error:
            reply("raised", error)
        except Exception as error:  # as text, for a library's own errors may not unpickle
            kind = "" if type(error) is RuntimeError else f"{type(error).__name__}: "
            reply("raised", RuntimeError(f"{kind}{error}"))


if __name__ == "__main__":
    _serve()
