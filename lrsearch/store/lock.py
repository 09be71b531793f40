"""Allows one writer per run folder. The operating system frees the lock when its process dies."""

from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from lrsearch.core.errors import InputError
from lrsearch.store import files, layout

_WAIT_FOR_READERS = 1.0


def lock(folder: Path) -> BaseFileLock:
    held = FileLock(files.inside(folder, layout.LOCK), thread_local=False)
    try:
        held.acquire(timeout=_WAIT_FOR_READERS)
    except Timeout:
        raise InputError(
            f"{folder} is in use: another process is running in it. Wait for that to end, "
            "or choose another output folder."
        ) from None
    return held


def is_locked(folder: Path) -> bool:
    path = folder / layout.LOCK
    if path.is_symlink() or not path.is_file():
        return False
    try:
        with FileLock(path, timeout=0):
            return False
    except Timeout:
        return True
    except (OSError, RuntimeError):  # a read-only folder; or this very thread holds the lock
        return False
