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
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import psutil

from lrsearch.config.secrets import scrub
from lrsearch.store.mirror.remote import OccupiedError, Remote

log = logging.getLogger(__name__)

RENEW_EVERY, DEAD_AFTER = 10.0, 60.0
_LONG_AGO = 3600.0
"""A file this old by its writer's clock is not watched first: no clock is that far off."""
_RELEASE_SECONDS = 3.0
_NAME = re.compile(r"writer-[0-9a-f]{32}\.lock")

LockFile = tuple[str, bytes]
"""A name and its contents."""


class Lease:
    """This run's lock. A mirror that cannot be reached is locked once it can be."""

    def __init__(self, remote: Remote) -> None:
        self.name, self._remote = f"writer-{uuid.uuid4().hex}.lock", remote
        self._unchanged_since: dict[LockFile, float] = {}
        self._turn, self._has_ended = threading.Lock(), threading.Event()

    @contextmanager
    def held(self, url: str) -> Iterator[Self]:
        """Take the lock and keep it fresh. Raises `OccupiedError` if its holder is alive."""
        self._wait_for_others(scrub(url))
        (keeper := threading.Thread(target=self._keep, daemon=True)).start()
        try:
            yield self
        finally:
            self._has_ended.set()
            keeper.join(_RELEASE_SECONDS)

    def check(self) -> None:
        """Raise `OccupiedError` unless this run holds the lock, or can take it now."""
        if others := self._claim():
            raise OccupiedError(f"{_holder(others)} is writing to it")

    def _wait_for_others(self, shown: str) -> None:
        try:
            others = first = self._claim()
            if others:
                log.warning(
                    "The mirror %s is locked by %s. Waiting up to %.0f s to see if that is alive.",
                    *(shown, _holder(others), DEAD_AFTER),
                )
            while others and others <= first:
                time.sleep(RENEW_EVERY / 5)
                others = self._claim()
        except Exception:  # restoring and uploading report a mirror that cannot be reached
            return
        if others:
            raise OccupiedError(
                f"The mirror {shown} is in use: {_holder(others)} is writing to it. Wait for that "
                "to end, or give this run a mirror of its own."
            )

    def _keep(self) -> None:
        while not self._has_ended.wait(RENEW_EVERY):
            with suppress(Exception):  # the uploader reports what is wrong
                self._claim()
        with self._turn, suppress(Exception):  # a file left behind only makes the next writer wait
            self._remote.remove(self.name)

    def _claim(self) -> set[LockFile]:
        """Take or renew the lock. Returns the files of the living writers that prevent it."""
        with self._turn:
            if self._has_ended.is_set():
                raise OccupiedError("the run has ended")
            if others := self._living_others():
                return others
            record = _this_machine() | {"process": os.getpid(), "time": time.time()}
            self._remote.write(self.name, json.dumps(record).encode())
            if others := self._living_others():
                self._remote.remove(self.name)
            return others

    def _living_others(self) -> set[LockFile]:
        """The other writers' files, after those of dead ones have been removed."""
        names = filter(_NAME.fullmatch, self._remote.names() - {self.name})
        found, now = {(name, self._remote.read(name)) for name in names}, time.monotonic()
        self._unchanged_since = {file: self._unchanged_since.get(file, now) for file in found}
        for (name, data), since in self._unchanged_since.items():
            if now - since >= DEAD_AFTER or _is_known_dead(_parsed(data)):
                self._remote.remove(name)
                found.remove((name, data))
        return found


def _this_machine() -> dict[str, Any]:
    """Machines may share a name, and containers a boot time too, but not their process numbers."""
    processes = os.path.realpath("/proc/self/ns/pid").rpartition("/")[2]
    return {"host": socket.gethostname(), "booted": psutil.boot_time(), "processes": processes}


def _parsed(data: bytes) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(record := json.loads(data), dict):
            return record
    return {}


def _is_known_dead(record: dict[str, Any]) -> bool:
    match record:
        case {"process": int(process), "time": float(written)}:
            is_here = record | _this_machine() == record
            return time.time() - written > _LONG_AGO or (is_here and not psutil.pid_exists(process))
    return False


def _holder(others: set[LockFile]) -> str:
    host = _parsed(min(others)[1]).get("host")
    return f"a process on {host!r}" if host else "another process"
