"""The working folder while trials run in it: which of their changes are undone, and when."""

import logging
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from lrsearch.core.errors import InputError
from lrsearch.execution.scripts import processes
from lrsearch.execution.scripts.traces import syscalls
from lrsearch.execution.scripts.traces.journal import (
    How,
    Journal,
    PathState,
    is_within,
    paths_changed_by,
)
from lrsearch.execution.scripts.traces.scan import states_under

log = logging.getLogger(__name__)

_CACHES = ("huggingface", "torch", "torch_extensions", "pip", "uv", "matplotlib", "fontconfig")
"""Not all of ~/.cache: some scripts keep their checkpoints there."""
_CACHE_VARIABLES = (
    *("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "TORCH_EXTENSIONS_DIR"),
    *("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "UV_CACHE_DIR", "PYTHONPYCACHEPREFIX"),
)
_CACHE_NAMES = ("__pycache__", "torchinductor_", ".venv", ".triton", ".nv")
_WAY_OUT = "If trials may change it for good, add --allow"


class Workspace:
    """Watches one trial at a time.

    Attributes:
        folder: Holds the journal and the trial's output.
        protected: A trial that would change anything in these folders is stopped.
        spare: Paths that stay when the trial that is running ends.
        refusal: Why that trial was kept from a change, and must not go on.
    """

    def __init__(self, root: Path, folder: Path, token: str, allowed: Sequence[str]) -> None:
        self.root, self.folder, self.token, self.journal = root, folder, token, Journal(folder)
        self.is_held_by_the_kernel = syscalls.is_available()
        self.protected, self.spare = {folder}, set[Path]()
        self.refusal: str | None = None
        self.began = time.time()
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        caches = [cache / name for name in _CACHES]
        caches += [Path(os.environ[name]) for name in _CACHE_VARIABLES if os.environ.get(name)]
        self._kept = {path.resolve() for path in caches} - {root, *root.parents}
        self._kept |= {(root / Path(path).expanduser()).resolve() for path in allowed}
        self._unannounced: set[Path] = set()
        self._first: int | None = None

    @contextmanager
    def running(
        self, start: Callable[[], "subprocess.Popen[bytes]"]
    ) -> Iterator["subprocess.Popen[bytes]"]:
        """Start a trial. Afterwards its processes are gone, and its changes undone."""
        self.refusal, self.spare = None, set()
        with ExitStack() as stack:
            if not self.is_held_by_the_kernel:
                stack.callback(self._check_for_unannounced, self._scan())
            stack.callback(lambda: self.journal.undo(self.spare))
            if self.is_held_by_the_kernel:
                stack.enter_context(self.journal.beating(self.open_files))
                process = stack.enter_context(syscalls.holding(start, self.may_change))
            else:
                stack.enter_context(self.journal.beating())
                process = start()
            try:
                self._first = process.pid
                yield process
            finally:
                processes.end_processes(self.token, process.pid if process.poll() is None else None)
                process.wait()
                self._first = None

    def open_files(self) -> set[Path]:
        return processes.open_files(processes.processes_of(self.token, self._first))

    def may_change(self, how: How, names: Sequence[str]) -> bool:
        """Keep what is at the paths that a trial is about to change."""
        path: Path | str = names[0] if names else ""
        try:
            for path in paths_changed_by(how, [n for n in names if not _is_the_systems(n)]):
                self._before_change(path, how)
        except InputError as error:
            self.refusal = self.refusal or str(error)
        except (OSError, ValueError) as error:
            why = f"The script would change {path}, which cannot be kept ({error})."
            self.refusal = self.refusal or f"{why} {_WAY_OUT} {path}"
        return not self.refusal

    def _before_change(self, path: Path, how: How) -> None:
        state = PathState.of(path)
        if is_within(path, self.protected):
            raise InputError(
                f"The script would change {path}, which is lrsearch's own. If that is the run "
                "folder, choose another with --output."
            )
        if self._is_kept(path):
            return
        is_first_write = how == "write" and state.kind == "file" and path not in self.journal.before
        if is_first_write and sys.platform == "linux":  # elsewhere, readers look like writers
            ours = processes.processes_of(self.token, self._first)
            if path in processes.open_files([p for p in psutil.process_iter() if p not in ours]):
                raise InputError(
                    f"The script would write to {path}, which another program has open, so a "
                    f"trial's part could not be undone. {_WAY_OUT} {path}"
                )
        self.journal.note(path)

    def _is_kept(self, path: Path) -> bool:
        own = path.parts[len(self.root.parts) :] if path.is_relative_to(self.root) else path.parts
        is_cache = any(part.startswith(_CACHE_NAMES) for part in own)
        return is_cache or is_within(path, self._kept) or _is_the_systems(str(path))

    def _scan(self) -> dict[Path, PathState]:
        return states_under(self.root, lambda p: p in self.protected or self._is_kept(p))

    def _check_for_unannounced(self, before: dict[Path, PathState]) -> None:
        """Such a change may be the user's, so it stays. Twice in a row, it is taken for a trace."""
        now = self._scan()
        changed = {path for path in before.keys() | now if before.get(path) != now.get(path)}
        changed -= {*self.spare, *(parent for path in self.spare for parent in path.parents)}
        for path in sorted(changed & self._unannounced):
            raise InputError(
                f"{path} has changed during two trials, and not through Python, so lrsearch "
                f"cannot undo that on this system. {_WAY_OUT} {path}"
            )
        for path in sorted(changed)[:3]:
            log.warning("%s has changed during a trial, not through Python. It stays so.", path)
        self._unannounced = changed


def _is_the_systems(name: str) -> bool:
    return name.startswith(("/proc/", "/sys/", "/dev/")) and not name.startswith("/dev/shm/")
