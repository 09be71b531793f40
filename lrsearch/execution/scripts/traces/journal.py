"""The record of what a trial is about to change, and the way back.

An entry is on disk before its change happens, and undoing can be repeated, so a kill at any moment
loses nothing. Only paths that the trial has touched are put back, so the user can go on working.
"""

import hashlib
import json
import os
import shutil
import stat
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from lrsearch.core.errors import InputError

How = Literal["write", "change", "move"]
"""A write follows links. A change is to the name itself, and a move takes a folder's content."""
_BEAT_SECONDS = 0.25
_CLOCK_SLACK = 4 * _BEAT_SECONDS
_QUIET_BEATS = 3


@dataclass(frozen=True)
class PathState:
    """What is at a path. `content` is a link's target, or a file's size and time."""

    kind: Literal["nothing", "file", "folder", "link", "device"]
    mode: int = 0
    content: str = ""

    @classmethod
    def of(cls, path: Path) -> "PathState":
        try:
            found = path.lstat()
        except (OSError, ValueError):
            return cls("nothing")
        mode = stat.S_IMODE(found.st_mode)
        if stat.S_ISREG(found.st_mode):
            return cls("file", mode, f"{found.st_size} {found.st_mtime_ns}")
        if stat.S_ISLNK(found.st_mode):
            return cls("link", 0, str(path.readlink()))
        return cls("folder", mode) if stat.S_ISDIR(found.st_mode) else cls("device")


class Journal:
    """Keeps its entries, and copies of files, in `folder`. It takes up any that are there.

    `has_just_ended` says that their trial was alive until now, whenever its last beat was.

    Attributes:
        before: For each path that the trial has touched, what was there.
        touched: The paths that it has touched since the last `undo`.
    """

    def __init__(self, folder: Path, has_just_ended: bool = False) -> None:
        self._folder, self._entries, self._beat = folder, folder / "journal", folder / "beat"
        self._lock = threading.RLock()
        self.before: dict[Path, PathState] = {}
        self.touched: set[Path] = set()
        self._beats_since: dict[Path, int] = {}
        self._left_as: dict[Path, PathState] = {}
        self._users: set[Path] = set()
        if has_just_ended:
            self._beat.touch()
        if self._entries.exists():
            self._take_up()

    def note(self, path: Path) -> None:
        """Keep what is at a path, which the trial is about to change."""
        with self._lock:
            now = PathState.of(path)
            if self._left_as.pop(path, now) != now:
                self._users.add(path)
                raise InputError(f"Another program has changed {path} during a trial.")
            if now.kind == "device":
                return
            self._beats_since[path] = 0
            self.touched.add(path)
            if path not in self.before:
                if now.kind == "file":
                    self._copy(path, now)
                self._append({path: now})
                self.before[path] = now

    @contextmanager
    def beating(self, open_files: Callable[[], Collection[Path]] | None = None) -> Iterator[None]:
        """Keep the time until which a change may be the trial's, for a later start to read.

        With the trial's `open_files`, also note how it has left each file that it has closed.
        """

        def beat() -> None:
            while not over.wait(_BEAT_SECONDS):
                with suppress(OSError):
                    self._beat.touch()
                if open_files and self._beats_since:
                    self._settle(open_files)

        over, thread = threading.Event(), threading.Thread(target=beat, daemon=True)
        self._beat.touch()
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()

    def undo(self, spare: Collection[Path] = ()) -> None:
        """Put everything back, except the new files in `spare`, which stay on record.

        A file that somebody else has changed too is left as it is, and an InputError names it.
        """
        with self._lock, self.beating():
            self._users |= {p for p, left in self._left_as.items() if PathState.of(p) != left}
            on_the_way = {folder for path in spare for folder in (path, *path.parents)}
            spared = {
                p: s for p, s in self.before.items() if p in on_the_way and s.kind == "nothing"
            }
            paths = sorted(self.before.keys() - spared.keys() - self._users)
            try:
                for path in reversed(paths):
                    self._remove(path)
                for path in paths:
                    self._restore(path)
                conflicts = [line for path in sorted(self._users) for line in self._explain(path)]
            except OSError as error:
                raise InputError(
                    f"A trial's change cannot be undone: {error}. The earlier files are safe in "
                    f"{self._folder}; once that is fixed, the same command puts them back."
                ) from error
            self.forget(keep=spared)
        if conflicts:
            raise InputError("\n".join([*conflicts, "Check that, and run the command again."]))

    def forget(self, keep: dict[Path, PathState] | None = None) -> None:
        """Let the changes on record stand."""
        self._entries.unlink(missing_ok=True)
        self.before, self.touched, self._users = dict(keep or {}), set(), set()
        self._beats_since, self._left_as = {}, {}
        if keep:
            self._append(keep)

    def _take_up(self) -> None:
        """Whatever has changed since the last beat is the user's."""
        for line in self._entries.read_text("utf-8").split("\n")[:-1]:  # the last may be torn
            path, state = json.loads(line)
            self.before[Path(path)] = PathState(**state)
        died = (self._beat if self._beat.exists() else self._entries).stat().st_mtime
        for path in self.before:
            if PathState.of(path).kind in ("file", "link"):
                found = path.lstat()
                if max(found.st_mtime, found.st_ctime) > died + _CLOCK_SLACK:
                    self._users.add(path)

    def _settle(self, open_files: Callable[[], Collection[Path]]) -> None:
        with self._lock:
            still_open = open_files()
            for path, beats in list(self._beats_since.items()):
                self._beats_since[path] = 0 if path in still_open else beats + 1
                if self._beats_since[path] == _QUIET_BEATS:
                    del self._beats_since[path]
                    if (state := PathState.of(path)).kind != "folder":
                        self._left_as[path] = state

    def _append(self, entries: dict[Path, PathState]) -> None:
        with self._entries.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps([str(p), asdict(s)]) + "\n" for p, s in entries.items())
            if any(state.kind != "nothing" for state in entries.values()):
                file.flush()
                os.fsync(file.fileno())

    def _copy_of(self, path: Path, state: PathState) -> Path:
        """A file that no trial changes for good is copied once for all of them."""
        return self._folder / hashlib.sha256(os.fsencode(f"{path} {state}")).hexdigest()[:32]

    def _copy(self, path: Path, state: PathState) -> None:
        copy, draft = self._copy_of(path, state), self._folder / "draft"
        if copy.exists():
            return
        found = path.stat()
        if found.st_size > shutil.disk_usage(self._folder).free / 2:
            raise OSError("the disk has no room for a copy")
        with path.open("rb") as source, draft.open("wb") as target:
            shutil.copyfileobj(source, target, 2**20)
            target.flush()
            os.fsync(target.fileno())
        os.utime(draft, ns=(found.st_atime_ns, found.st_mtime_ns))
        draft.replace(copy)

    def _remove(self, path: Path) -> None:
        before, now = self.before[path], PathState.of(path)
        if now.kind == "nothing" or now == before or path.parent.resolve() != path.parent:
            return  # behind a link that the trial has made, the path is another one
        if now.kind != "folder":
            # A file is written back in place if it can be, which keeps its owner.
            if not (before.kind == now.kind == "file" and os.access(path, os.W_OK)):
                if os.name == "nt":
                    path.chmod(stat.S_IWRITE)
                path.unlink()
            elif any(other != path and _is_same_file(path, other) for other in self._linked(path)):
                path.unlink()
        elif before.kind != "folder" and not any(path.iterdir()):
            path.rmdir()

    def _linked(self, path: Path) -> Collection[Path]:
        return self.before if path.stat().st_nlink > 1 else ()

    def _restore(self, path: Path) -> None:
        before = self.before[path]
        if before.kind == "nothing" or PathState.of(path) == before:
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        if before.kind == "link":
            path.symlink_to(before.content)
            return
        if before.kind == "file":
            shutil.copy2(self._copy_of(path, before), path)
        else:
            path.mkdir(exist_ok=True)
        path.chmod(before.mode)

    def _explain(self, path: Path) -> Iterator[str]:
        if (before := self.before[path]) == PathState.of(path):
            return
        yield f"A trial has written to {path}, and so has somebody else. It was left as it is."
        if before.kind == "file":
            copy = self._copy_of(path, before)
            path.parent.mkdir(parents=True, exist_ok=True)
            kept = shutil.copy2(copy, path.with_name(f"{path.name}.before-trial-{copy.name[:6]}"))
            yield f"What it held before the trial is in {kept}."


def paths_changed_by(how: How, names: Sequence[str]) -> list[Path]:
    """The real paths behind those that a trial names in one call."""
    paths = []
    for name in names:
        folder, last = os.path.split(name.rstrip("/") or name)
        follows = how == "write" or last in (".", "..")
        paths.append(
            Path(os.path.realpath(name)) if follows else Path(os.path.realpath(folder), last)
        )
    folders = (path for path in paths if how == "move" and PathState.of(path).kind == "folder")
    contents = [inner.relative_to(folder) for folder in folders for inner in folder.rglob("*")]
    # Under a link, which a move replaces and does not follow, a path would be another one.
    return [
        *paths,
        *(path / inner for path in paths if not path.is_symlink() for inner in contents),
    ]


def is_within(path: Path, folders: Collection[Path]) -> bool:
    return path in folders or any(parent in folders for parent in path.parents)


def _is_same_file(path: Path, other: Path) -> bool:
    return PathState.of(other).kind == "file" and path.samefile(other)
