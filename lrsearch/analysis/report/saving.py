"""Writing a page to disk."""

from pathlib import Path

from lrsearch.core.errors import InputError
from lrsearch.store import files

REPORT = "report.html"
_SIGNATURE = b'<meta name="generator" content="lrsearch">'


def default_path(folder: Path) -> Path:
    """`report.html` in the run folder. A user's own file of that name is never overwritten."""
    path = folder / REPORT
    if path.is_symlink() or (path.exists() and not (path.is_file() and _is_ours(path))):
        raise InputError(
            f"{path} was not written by lrsearch, so it is left alone. "
            "Name the file to write with --output."
        )
    return path


def save(page: str, path: Path) -> Path:
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a file. Name one, such as {REPORT}.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_text(path, page)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror or error}. Name another file with --output."
        ) from error
    return path


def _is_ours(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return _SIGNATURE in file.read(256)
    except OSError:
        return False
