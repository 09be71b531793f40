"""The files at a path or an fsspec URL. A library that uses the network runs in a child process."""

import importlib.util
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, Self

from lrsearch.child_process import IsolatedFunction
from lrsearch.core.errors import InputError, did_you_mean, import_extra
from lrsearch.core.trackers import Alive
from lrsearch.store import files, layout

_OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "az", "abfs")
_LOCAL = ("file", "local")
_HUNG_AFTER = 30.0
_SLOWEST_LINK = 100_000
"""In bytes a second. s3fs and SFTP show no progress, so a transfer is given time by its size."""

Call = tuple[str, str, tuple[Any, ...]]
"""A URL, a method of its fsspec file system, and arguments, whose paths start at the URL."""


class OccupiedError(InputError):
    """The mirror holds something that this run must not overwrite."""


@dataclass(frozen=True)
class Remote:
    """Names are relative to `folder`, which lies beneath `url`. Progress calls `alive`."""

    url: str
    protocol: str
    folder: str
    child: IsolatedFunction[Call, Any]
    alive: Alive = lambda: None

    @classmethod
    def at(cls, url: str, base: Path, folder: str = "") -> Self:
        """Check the URL and the packages that it needs, without connecting."""
        fsspec = import_extra("fsspec", "mirror")
        protocol = url.partition("://")[0].rpartition("::")[2] if "://" in url else "file"
        if protocol in _LOCAL:
            path = fsspec.core.strip_protocol(url) if "://" in url else url
            url = str((base / Path(path).expanduser()).absolute())
        elif protocol not in (known := fsspec.available_protocols()):
            raise InputError(f"fsspec knows no {protocol}://{did_you_mean(protocol, known)}")
        elif protocol not in ("s3", "s3a"):
            try:
                fsspec.get_filesystem_class(protocol)
            except ImportError as error:
                raise InputError(str(error)) from None
        elif importlib.util.find_spec("s3fs") is None:  # only the child process need import it
            import_extra("s3fs", "mirror")
        return cls(url, protocol, folder, IsolatedFunction(_perform, _HUNG_AFTER))

    @property
    def root(self) -> Self:
        return replace(self, folder="")

    def is_at(self, folder: Path) -> bool:
        return self.protocol in _LOCAL and Path(self.url, self.folder).resolve() == folder.resolve()

    def names(self, folder: str = "") -> set[str]:
        with suppress(FileNotFoundError):
            found = self._call("listdir", self._path(folder))
            return {PurePosixPath(each["name"]).name for each in found}
        return set()

    def read(self, name: str) -> bytes:
        """A small file's contents, or no bytes if it is gone."""
        with suppress(FileNotFoundError):
            return self._call("cat_file", self._path(name))
        return b""

    def write(self, name: str, data: bytes) -> None:
        """Write a small file in place, so a reader may see a part of it."""
        self._make_folder_of(name)
        self._call("pipe_file", self._path(name), data)

    def get(self, name: str, target: Path) -> None:
        path = self._path(name)
        self._call("get_file", path, str(target), size=self._call("size", path))

    def put(self, source: Path, name: str) -> None:
        """Upload a file, which appears under its name only once it is whole."""

        def copy(target: BinaryIO) -> None:
            with source.open("rb") as file:
                while chunk := file.read(2**20):
                    target.write(chunk)
                    self.alive()

        self._make_folder_of(name)
        if self.protocol in _LOCAL:  # on Windows, fsspec's move is not atomic
            files.write_atomically(Path(self.url, self.folder, name), copy)
        elif self.protocol in _OBJECT_STORES:
            self._call("put_file", str(source), self._path(name), size=source.stat().st_size)
        else:
            draft = self._path(name + layout.TEMPORARY)
            self._call("put_file", str(source), draft, size=source.stat().st_size)
            self._call("mv", draft, self._path(name))

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._call("rm_file", self._path(name))

    def close(self) -> None:
        self.child.close()

    def _path(self, name: str) -> PurePosixPath:
        return PurePosixPath(self.folder, name)

    def _make_folder_of(self, name: str) -> None:
        if self.protocol not in _OBJECT_STORES:  # those have no folders
            self._call("makedirs", self._path(name).parent, True)

    def _call(self, method: str, *arguments: Any, size: int = 0) -> Any:
        call = self.url, method, arguments
        if self.protocol in (*_LOCAL, "memory"):
            return _perform(call, self.alive)
        result = self.child(call, self.alive, busy_for=size / _SLOWEST_LINK)
        self.alive()
        return result


def _perform(call: Call, _: Alive) -> Any:
    import fsspec

    url, method, arguments = call
    system, root = fsspec.url_to_fs(url)
    system.invalidate_cache()  # other machines write there too
    given = ("/".join([root, *a.parts]) if isinstance(a, PurePosixPath) else a for a in arguments)
    return getattr(system, method)(*given)
