"""Writing files where the user says, without replacing any that lrsearch did not write.

A list in the folder has the name and checksum of each file that lrsearch wrote there. So any later
process can tell that output from a file of the user's own, and from one that was edited since.
"""

import hashlib
import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lrsearch.core.errors import InputError

LIST = ".lrsearch-outputs"
EXPORT_LIST = ".lrsearch-export"
TEMPORARY = ".lrsearch-tmp"


def save(path: Path, text: str) -> None:
    with drafting(path) as draft:
        draft.write_bytes(text.encode())


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Give a place to write `path` to, and any files that go beside it; then move all, or none."""
    if path.is_dir():
        raise InputError(f"Cannot write {path}: it is not a file, but a folder.")
    with _drafts_in(path.parent, path) as drafts:
        yield drafts / path.name
        _move(drafts, path.parent, LIST)


@contextmanager
def drafting_export(folder: Path) -> Iterator[Path]:
    """Give a place to write an export's files to; then put them in place of the earlier export's.

    A new folder appears whole or not at all.
    """
    is_new = not folder.exists()
    with _drafts_in(folder.parent if is_new else folder, folder) as drafts:
        (files := drafts / "files").mkdir()
        yield files
        if is_new:
            (whole := drafts / "whole").mkdir()
            _move(files, whole, EXPORT_LIST)
            whole.rename(folder)
            return
        earlier, written = _listed(folder / EXPORT_LIST), _move(files, folder, EXPORT_LIST)
        # A leftover, such as an adapter beside a whole model, could be loaded in its place.
        for name in {path.relative_to(folder) for path in folder.rglob("*")} - written:
            is_named = any(line.endswith(f" {json.dumps(name.as_posix())}") for line in earlier)
            if is_named and (folder / name).is_file() and _line(folder, name) in earlier:
                (folder / name).unlink()


def was_written(path: Path) -> bool:
    """Whether lrsearch has ever noted a file of this name, whatever it holds today."""
    return any(line.endswith(f" {json.dumps(path.name)}") for line in _listed(path.parent / LIST))


@contextmanager
def _drafts_in(parent: Path, output: Path) -> Iterator[Path]:
    drafts = parent / f".{uuid.uuid4().hex[:8]}{TEMPORARY}"
    try:
        drafts.mkdir(parents=True)
        yield drafts
    except OSError as error:
        is_another = error.filename and TEMPORARY not in str(error.filename)  # such as a data file
        reason = error if is_another else error.strerror or error
        raise InputError(f"Cannot write {output}: {reason}.") from error
    finally:
        shutil.rmtree(drafts, ignore_errors=True)


def _move(drafts: Path, folder: Path, list_name: str) -> set[Path]:
    names = sorted(path.relative_to(drafts) for path in drafts.rglob("*") if path.is_file())
    lines, listed = {name: _line(drafts, name) for name in names}, _listed(folder / list_name)
    harmless = listed | set(lines.values())  # nothing is lost by writing the same bytes again
    taken = [name for name in names if (folder / name).is_symlink() or (folder / name).exists()]
    for name in taken:
        path = folder / name
        if path.is_symlink() or not path.is_file():
            raise InputError(f"{path} is a link, a folder or a device, so it is left alone.")
        if path.stat().st_size and _line(folder, name) not in harmless:
            raise _refusal(path)
    for inner in {name.parent for name in names} - {Path(), *(name.parent for name in taken)}:
        # Predicted masks among the true ones would be trained on as true.
        is_ours = any(f" {json.dumps(inner.as_posix())[:-1]}/" in line for line in listed)
        if (folder / inner).is_file() or (not is_ours and any((folder / inner).glob("[!.]*"))):
            raise _refusal(folder / inner)
    # The list comes first, so that a kill leaves no output that it lacks.
    with (folder / list_name).open("a", encoding="ascii") as file:
        file.writelines(f"{line}\n" for line in lines.values() if line not in listed)
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (drafts / name).replace(folder / name)
    return set(names)


def _refusal(path: Path) -> InputError:
    return InputError(
        f"{path} was not written by lrsearch, or was changed since, so it is left alone and "
        "nothing was written. Name another output, or move it away."
    )


def _line(folder: Path, name: Path) -> str:
    with (folder / name).open("rb") as file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()} {json.dumps(name.as_posix())}"


def _listed(path: Path) -> set[str]:
    if path.is_symlink() or (path.exists() and not path.is_file()):
        raise InputError(f"{path} is not an ordinary file, so it is not opened.")
    return set(path.read_text("ascii", "replace").splitlines()) if path.exists() else set()
