"""Giving every launch the same standard input."""

import os
import stat
import subprocess
import threading
from contextlib import suppress
from typing import IO


class RepeatedInput:
    """A file is read again from the same place, and a pipe is recorded as far as it is read.

    A terminal belongs to the last run alone.
    """

    def __init__(self, mode: int) -> None:
        self._start = os.lseek(0, 0, os.SEEK_CUR) if stat.S_ISREG(mode) else None
        self._is_pipe = stat.S_ISFIFO(mode)
        self._chunks: list[bytes] = []
        self._reading = threading.Lock()

    def for_launch(self, is_trial: bool) -> int | None:
        """The `stdin` for `Popen`. Call `feed` once the process has started."""
        if self._start is not None:
            os.lseek(0, self._start, os.SEEK_SET)
            return None
        if self._is_pipe and (is_trial or self._chunks or self._reading.locked()):
            return subprocess.PIPE
        return subprocess.DEVNULL if is_trial else None

    def feed(self, pipe: IO[bytes] | None) -> None:
        if pipe:
            threading.Thread(target=self._copy_to, args=[pipe], daemon=True).start()

    def _copy_to(self, pipe: IO[bytes]) -> None:
        with suppress(OSError), pipe:
            index = 0
            while chunk := self._chunk(index):
                pipe.write(chunk)
                pipe.flush()
                index += 1

    def _chunk(self, index: int) -> bytes:
        if index == len(self._chunks):
            with self._reading:
                if index == len(self._chunks):
                    self._chunks.append(os.read(0, 2**16))
        return self._chunks[index]


_known: dict[tuple[int, int], RepeatedInput] = {}


def standard_input() -> RepeatedInput:
    """One for each input, since what was read from a pipe cannot be put back."""
    try:
        found = os.fstat(0)
    except OSError:  # there is none
        return RepeatedInput(0)
    return _known.setdefault((found.st_dev, found.st_ino), RepeatedInput(found.st_mode))
