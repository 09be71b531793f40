"""Allows one writer per mirror, on stores that have no locks of their own.

A writer puts a file with a name of its own there, and holds the lock if it then sees no other such
file. Of two that come at once, at most one does. The holder rewrites its file all the time, so one
that stays unchanged is a dead machine's and may be removed. Clocks need not agree for that.
"""

import json
import logging
import os
import re
import socket
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil

from lrsearch.child_process import IsolatedFunction
from lrsearch.core.trackers import Alive
from lrsearch.store.mirror.remote import Mirror, OccupiedError

log = logging.getLogger(__name__)

RENEW_EVERY, DEAD_AFTER = 10.0, 60.0
_LONG_AGO = 3600.0
"""A file this old by its writer's clock is not watched first: no clock is that far off."""
_TIMEOUT, _LAST_TIMEOUT = 30.0, 3.0
_NAME = re.compile(r"writer-[0-9a-f]{32}\.lock")

Records = dict[str, bytes]
"""The contents of lock files, by name."""


@contextmanager
def locked(mirror: Mirror, shown: str) -> Iterator[Mirror]:
    """Hold the lock, and give the mirror as its holder. Raises `OccupiedError` if it is in use.

    A mirror that cannot be reached is locked once it can be; until then nothing is uploaded.
    """
    mirror, has_ended = replace(mirror, lock=f"writer-{uuid.uuid4().hex}.lock"), threading.Event()
    with ExitStack() as stack:
        send: Callable[[_Request], Records] = _answer
        if mirror.needs_network:
            send = stack.enter_context(closing(IsolatedFunction(_answer, _TIMEOUT)))
        claimant = _Claimant(mirror, send)
        claimant.wait_for_turn(shown)

        def keep() -> None:
            while not has_ended.wait(RENEW_EVERY):
                with suppress(Exception):  # the uploader reports what is wrong
                    claimant.claim()

        (keeper := threading.Thread(target=keep, daemon=True)).start()
        try:
            yield mirror
        finally:
            has_ended.set()
            keeper.join(_LAST_TIMEOUT)
            if isinstance(send, IsolatedFunction):
                send.timeout = _LAST_TIMEOUT
            with suppress(Exception):  # a file that stays behind only makes the next writer wait
                if not keeper.is_alive():
                    send(_Request(mirror, remove=(mirror.lock,), claims=False))


def check_lock(mirror: Mirror, alive: Alive) -> None:
    """Raise `OccupiedError` unless this writer holds the lock, or can take it now."""
    if _names(mirror) != {mirror.lock} and (others := _answer(_Request(mirror), alive)):
        raise OccupiedError(f"{_holder(others)} is writing to it")


@dataclass(frozen=True)
class _Request:
    mirror: Mirror
    remove: tuple[str, ...] = ()
    claims: bool = True
    process: int = field(default_factory=os.getpid)


def _answer(request: _Request, alive: Alive = lambda: None) -> Records:
    """Take or renew the lock, unless there are other writers' files. Returns those."""
    mirror = request.mirror
    for name in request.remove:
        mirror.remove(name)
    others = _names(mirror) - {mirror.lock} if request.claims else set()
    with tempfile.TemporaryDirectory(prefix="lrsearch-") as folder:
        scratch, records = Path(folder, "lock"), {}
        if request.claims and mirror.lock and not others:
            record = _this_machine() | {"process": request.process, "time": time.time()}
            scratch.write_text(json.dumps(record), encoding="utf-8")
            mirror.put(scratch, mirror.lock, alive)
            if others := _names(mirror) - {mirror.lock}:
                mirror.remove(mirror.lock)
        for name in others:
            records[name] = b""
            with suppress(FileNotFoundError):
                mirror.get(name, scratch, alive)
                records[name] = scratch.read_bytes()
    return records


class _Claimant:
    """Remembers since when other writers' files have been unchanged."""

    def __init__(self, mirror: Mirror, send: Callable[[_Request], Records]) -> None:
        self._mirror, self._send = mirror, send
        self._seen: dict[tuple[str, bytes], float] = {}

    def claim(self) -> Records:
        """Take or renew the lock. Returns the files of the living writers that prevent it."""
        others, now = self._send(_Request(self._mirror)), time.monotonic()
        self._seen = {file: self._seen.get(file, now) for file in others.items()}
        dead = tuple(
            name
            for (name, record), since in self._seen.items()
            if now - since >= DEAD_AFTER or _is_known_dead(_parsed(record))
        )
        return self._send(_Request(self._mirror, remove=dead)) if dead else others

    def wait_for_turn(self, shown: str) -> None:
        try:
            others = first = self.claim()
            if others:
                log.warning(
                    "The mirror %s is locked by %s. Waiting up to %.0f s to see if that is alive.",
                    *(shown, _holder(others), DEAD_AFTER),
                )
            while others and others.items() <= first.items():
                time.sleep(RENEW_EVERY / 5)
                others = self.claim()
        except Exception:  # restoring and uploading report a mirror that cannot be reached
            return
        if others:
            raise OccupiedError(
                f"The mirror {shown} is in use: {_holder(others)} is writing to it. Wait for that "
                "to end, or give this run a mirror of its own."
            )


def _names(mirror: Mirror) -> set[str]:
    return set(filter(_NAME.fullmatch, mirror.names()))


def _this_machine() -> dict[str, Any]:
    """Machines may share a name, and containers a boot time too, but not their process numbers."""
    processes = os.path.realpath("/proc/self/ns/pid").rpartition("/")[2]
    return {"host": socket.gethostname(), "booted": psutil.boot_time(), "processes": processes}


def _parsed(record: bytes) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(parsed := json.loads(record), dict):
            return parsed
    return {}


def _is_known_dead(record: Mapping[str, Any]) -> bool:
    match record:
        case {"process": int(process), "time": float(written)}:
            is_here = all(record.get(key) == value for key, value in _this_machine().items())
            return time.time() - written > _LONG_AGO or (is_here and not psutil.pid_exists(process))
    return False


def _holder(records: Records) -> str:
    host = _parsed(next(iter(records.values()))).get("host")
    return f"a process on {host!r}" if host else "another process"
