"""Reading and writing the mirror. A file there is either complete or absent."""

import importlib.util
import posixpath
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Self

from lrsearch.core.errors import InputError, did_you_mean, import_extra
from lrsearch.core.trackers import Alive
from lrsearch.store import files, layout
from lrsearch.store.reader import StoredRun

RECORDS = (layout.MANIFEST, layout.ROUNDS, layout.OPEN_ROUND, layout.STATUS)
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "az", "abfs"}
_LOCAL = ("file", "local")
_CHUNK = 2**20
_SLOWEST_LINK = 100_000
"""In bytes a second."""


class OccupiedError(InputError):
    """The mirror holds something that this run must not overwrite."""


@dataclass(frozen=True)
class Mirror:
    """The copy of one run: at `url`, or for one of several folds, in its folder beneath that.

    `lock` is the name of this writer's lock file there.
    """

    url: str
    fold: int | None = None
    lock: str = ""

    @classmethod
    def at(cls, url: str, base: Path, fold: int | None) -> Self:
        """Check the URL and the packages that it needs, without connecting."""
        fsspec = import_extra("fsspec", "mirror")
        if "://" not in url:
            return cls(str((base / Path(url).expanduser()).absolute()), fold)
        protocol = cls(url).protocol
        if protocol not in (known := fsspec.available_protocols()):
            raise InputError(f"fsspec knows no {protocol}://{did_you_mean(protocol, known)}")
        if protocol in ("s3", "s3a"):
            if importlib.util.find_spec("s3fs") is None:  # importing it takes a second
                import_extra("s3fs", "mirror")
        else:
            try:
                fsspec.get_filesystem_class(protocol)
            except ImportError as error:
                raise InputError(str(error)) from None
        return cls(url, fold)

    @property
    def protocol(self) -> str:
        return self.url.partition("://")[0].rpartition("::")[2] if "://" in self.url else "file"

    @property
    def needs_network(self) -> bool:
        return self.protocol not in (*_LOCAL, "memory")

    @property
    def root(self) -> Self:
        return replace(self, fold=None)

    @cached_property
    def _fs(self) -> tuple[Any, str]:
        """The fsspec file system, and this run's path in it."""
        import fsspec

        system, root = fsspec.url_to_fs(self.url)
        return system, root if self.fold is None else f"{root}/{layout.fold_name(self.fold)}"

    @property
    def _system(self) -> Any:
        """The file system, without the listings that it remembers: other machines write too."""
        self._fs[0].invalidate_cache()
        return self._fs[0]

    def path(self, name: str = "") -> str:
        return posixpath.join(self._fs[1], name).rstrip("/")

    def names(self, folder: str = "") -> set[str]:
        try:
            found = self._system.ls(self.path(folder), detail=False)
        except FileNotFoundError:
            return set()
        return {posixpath.basename(path.rstrip("/")) for path in found}

    def read_run(self, alive: Alive) -> StoredRun | None:
        """The records of the run that is here, or None if the place is free for one."""
        if self.fold is not None and layout.MANIFEST in self.root.names():
            raise OccupiedError("it holds a run without folds")
        if layout.MANIFEST not in (names := self.names()):
            checkpoints = filter(is_checkpoint, self.names(layout.CHECKPOINTS))
            if taken := sorted({*names.intersection(layout.OWN_NAMES), *checkpoints}):
                raise OccupiedError(f"a run would overwrite its {', '.join(taken)}")
            return None
        with tempfile.TemporaryDirectory(prefix="lrsearch-") as scratch:
            for name in names.intersection(RECORDS):
                self.get(name, Path(scratch, name), alive)
            try:
                return StoredRun.read(Path(scratch))
            except InputError as error:
                raise OccupiedError(str(error).replace(scratch, "mirror")) from None

    def get(self, name: str, target: Path, alive: Alive) -> None:
        with (
            self._system.open(self.path(name), "rb") as source,
            target.open("wb") as file,
            _allowing_time_for(getattr(source, "size", 0) or 0, alive),
        ):
            _copy(source, file, alive)

    def put(self, source: Path, name: str, alive: Alive) -> None:
        system, target = self._system, self.path(name)
        if self.protocol in _OBJECT_STORES:  # there an object appears only once it is whole
            from fsspec.callbacks import Callback

            progress = Callback(hooks={"alive": lambda *_, **__: alive()})
            with _allowing_time_for(source.stat().st_size, alive):
                system.put_file(str(source), target, callback=progress)
            return
        system.makedirs(posixpath.dirname(target), exist_ok=True)
        if self.protocol in _LOCAL:  # on Windows, fsspec's move copies over a file that exists
            with source.open("rb") as file:
                files.write_atomically(Path(target), lambda copy: _copy(file, copy, alive))
            return
        with source.open("rb") as file, system.open(target + layout.TEMPORARY, "wb") as copy:
            _copy(file, copy, alive)
        system.mv(target + layout.TEMPORARY, target)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._system.rm_file(self.path(name))


def is_checkpoint(name: str) -> bool:
    return name == layout.INITIAL or bool(layout.DISPOSABLE.fullmatch(name))


def checkpoints_of(run: StoredRun, commits: int) -> dict[str, int]:
    """The checksums, by name, of what the open round and the last few commits refer to."""
    found = {} if run.manifest.initial is None else {layout.INITIAL: run.manifest.initial}
    for record in filter(None, (*run.resumable[-commits:], run.open_round)):
        found |= record.checksums
    # A record is data from elsewhere: a name that lrsearch would not choose is never a path.
    return {name: checksum for name, checksum in found.items() if is_checkpoint(name)}


def progress_of(run: StoredRun) -> tuple[int, int]:
    """How far a run has come, to compare two copies of it."""
    return len(run.commits), run.open_round.round.steps if run.open_round else 0


@contextmanager
def _allowing_time_for(size: int, alive: Alive) -> Iterator[None]:
    """Count a transfer as alive for as long as it would take on a slow link.

    s3fs is silent until a file of up to 100 MB, or a part of 50 MB, is through. If a connection is
    dead, its own timeouts end the transfer.
    """
    deadline, has_ended = time.monotonic() + size / _SLOWEST_LINK, threading.Event()

    def report() -> None:
        while not has_ended.wait(0.5) and time.monotonic() < deadline:
            alive()

    (reporter := threading.Thread(target=report, daemon=True)).start()
    try:
        yield
    finally:
        has_ended.set()
        reporter.join()


def _copy(source: IO[bytes], target: IO[bytes], alive: Alive) -> None:
    while chunk := source.read(_CHUNK):
        target.write(chunk)
        alive()
