"""Cleaning up after a killed lrsearch: at once by a second process, or else at the next start."""

import hashlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from lrsearch.core.errors import InputError
from lrsearch.execution.scripts.processes import end_processes
from lrsearch.execution.scripts.traces.journal import Journal

TRIALS_FOLDER = ".lrsearch-trials"
_LOCK_SECONDS = 5.0
_MAIN = (
    "import os, sys; sys.path[:] = sys.argv[1].split(os.pathsep); "
    f"from {__name__} import main; main(*sys.argv[2:])"
)


@contextmanager
def guarded(root: Path | None = None) -> Iterator[str]:
    """Gives a new token. If this process dies, all with that token end, and `root` is put back."""
    token = secrets.token_hex(16)
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    with subprocess.Popen(
        [sys.executable, "-I", "-c", _MAIN, path, token, str(root or "")],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    ) as guard:
        try:
            yield token
        finally:
            guard.kill()


def main(token: str, root: str) -> None:
    """The guard's input ends when lrsearch does."""
    sys.stdin.read()
    end_processes(token)
    if root:
        with trials_folder(Path(root), token, has_just_ended=True):
            pass


@contextmanager
def trials_folder(root: Path, token: str, has_just_ended: bool = False) -> Iterator[Path]:
    """Lock the folder for the journal of trials that run in `root`, and undo any that it holds.

    It lies in `root`, so that it lasts as long as the files do, and any later start finds it.
    `has_just_ended` says that the trial on record was alive until now.
    """
    folder = root / TRIALS_FOLDER
    if not os.access(root, os.W_OK):
        digest = hashlib.sha256(os.fsencode(root)).hexdigest()[:16]
        folder = Path(tempfile.gettempdir(), f"{TRIALS_FOLDER}-{digest}").resolve()
    folder.mkdir(mode=0o700, exist_ok=True)
    lock, owner = FileLock(folder / "lock", thread_local=False), folder / "owner.json"
    try:
        lock.acquire(_LOCK_SECONDS)
    except Timeout:
        raise InputError(
            f"Another lrsearch has trials running in {root}, and each would undo the other's "
            "files. Start this one when those trials are over."
        ) from None
    try:
        if (folder / "journal").exists():
            old_root, old_token = json.loads(owner.read_bytes())
            if old_root != str(root):
                raise InputError(
                    f"{folder} holds the undoing of a trial in {old_root}. Move this folder "
                    "back there and run the command again, or delete that one."
                )
            end_processes(old_token)
            Journal(folder, has_just_ended).undo()
        owner.write_text(json.dumps([str(root), token]))
        (folder / ".gitignore").write_text("*\n")
        yield folder
    finally:
        is_undone = not (folder / "journal").exists()
        if is_undone:
            shutil.rmtree(folder, ignore_errors=True)
        lock.release()
        with suppress(OSError):  # Windows could not delete the lock while it was held
            if is_undone and os.name == "nt":
                shutil.rmtree(folder)
