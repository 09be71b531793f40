"""Atomic writes, checksums, and reads that stay inside the run folder."""

import contextlib
import dataclasses
import functools
import json
import os
import time
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from pydantic import TypeAdapter

from lrsearch.core.errors import InputError
from lrsearch.store.layout import TEMPORARY

T = TypeVar("T")
_REPLACE_RETRIES = 100
_FOLDER_FLAG = 0x10
_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)


class DamagedError(InputError):
    """A file of a run folder is missing, or is not what was written."""


class _ChecksumWriter:
    """Wraps a file to compute its CRC-32. It also keeps any OSError, which `torch.save` hides."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.flush = file, file.flush
        self.checksum = 0
        self.error: OSError | None = None

    def write(self, data: bytes) -> int:
        self.checksum = zlib.crc32(data, self.checksum)
        try:
            return self._file.write(data)
        except OSError as error:
            self.error = error
            raise


def write_atomically(path: Path, write: Callable[[Any], object]) -> int:
    """Write a temporary file, sync it and rename it to `path`. Returns its checksum."""
    temporary = path.with_name(path.name + TEMPORARY)
    try:
        temporary.unlink(missing_ok=True)
        with temporary.open("xb") as file:
            writer = _ChecksumWriter(file)
            try:
                write(writer)
            except RuntimeError as error:
                raise (writer.error or error) from None
            file.flush()
            os.fsync(file.fileno())
        _replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink(missing_ok=True)
        raise
    return writer.checksum


def _replace(source: Path, target: Path) -> None:
    for attempt in range(_REPLACE_RETRIES + 1):
        try:
            source.replace(target)
            break
        except PermissionError:  # Windows refuses while a reader has the target open
            if os.name != "nt" or attempt == _REPLACE_RETRIES:
                raise
            time.sleep(0.1)
    with contextlib.suppress(OSError):  # not every system can sync a folder
        descriptor = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    write_atomically(path, lambda file: file.write(text.encode()))


def write_tensors(path: Path, payload: Any) -> int:
    import torch

    return write_atomically(path, lambda file: torch.save(payload, file))


def inside(folder: Path, *names: str) -> Path:
    """The path of a file in `folder`. Links out of the folder, pipes and devices are refused."""
    path = folder.joinpath(*names)
    if not path.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{path} leads outside the run folder, so it is not opened.")
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise InputError(f"{path} is not an ordinary file, so it is not opened.")
    return path


def verify(path: Path, checksum: int | None) -> None:
    found = 0
    try:
        with path.open("rb") as file:
            while chunk := file.read(2**20):
                found = zlib.crc32(chunk, found)
    except FileNotFoundError:
        raise DamagedError(f"{path} is missing.") from None
    except OSError as error:
        raise DamagedError(f"{path} cannot be read: {error.strerror}.") from None
    if found != checksum:
        raise DamagedError(f"{path} is damaged: it does not match its checksum.")


def verify_archive(path: Path) -> None:
    """Check a file of `torch.save` against the checksums inside it, which `torch.load` ignores."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            has_checksums = any(member.CRC for member in members)  # torch can be told to omit them
            # Torch loads a member that is flagged as a folder as uninitialized memory.
            is_intact = not any(m.file_size and m.external_attr & _FOLDER_FLAG for m in members)
            is_intact &= not has_checksums or archive.testzip() is None
    except FileNotFoundError:
        raise DamagedError(f"{path} is missing.") from None
    except Exception as error:  # a damaged header surfaces as nearly any exception
        raise DamagedError(f"{path} is damaged: {error}.") from None
    if not is_intact:
        raise DamagedError(f"{path} is damaged: it does not match its checksum.")


def read_tensors(path: Path) -> Any:
    """Load tensors and plain values. No code from the file is run."""
    import torch

    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise DamagedError(
            f"{path} is damaged, or holds more than tensors and plain data."
        ) from error


def are_equal(one: Any, other: Any) -> bool:
    """Whether two trees of tensors and plain values hold the same."""
    import torch

    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(are_equal(one[key], other[key]) for key in one)
    if type(one) is not type(other):
        return False
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(are_equal, one, other))
    if isinstance(one, torch.Tensor):
        is_alike = one.dtype == other.dtype and one.layout == other.layout == torch.strided
        return is_alike and torch.equal(one, other)
    return one == other


def to_json(record: Any, indent: int | None = None) -> str:
    def fields(value: Any) -> dict[str, Any]:
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}

    return json.dumps(record, default=fields, indent=indent, separators=None if indent else ",:")  # type: ignore[arg-type]


def from_json(kind: type[T], text: str | bytes) -> T:
    """Raises ValueError unless `text` is a record of that kind."""
    return _adapter(kind).validate_json(text)


def sealed_line(record: Any) -> bytes:
    """A record as one line of JSON, whose first key is the checksum of the rest."""
    text = to_json(record).encode()
    return b'{"crc":"%08x",%s\n' % (zlib.crc32(text), text[1:])


def from_sealed_line(kind: type[T], line: bytes) -> T:
    head, _, rest = line.rstrip(b"\r\n").partition(b",")
    if not line.endswith(b"\n") or head != b'{"crc":"%08x"' % zlib.crc32(text := b"{" + rest):
        raise ValueError("it does not match its checksum")
    return from_json(kind, text)
