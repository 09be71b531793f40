"""Keeping what a user has changed in a run folder, before the run writes those files again."""

import itertools
import logging
from contextlib import suppress
from pathlib import Path

from lrsearch.config import yaml
from lrsearch.config.secrets import hidden
from lrsearch.core import outputs
from lrsearch.core.errors import InputError
from lrsearch.store import files, layout
from lrsearch.store.reader import StoredRun

log = logging.getLogger(__name__)

REPORT = "report.html"
_REPORT_HEADER = b'<meta name="generator" content="lrsearch">'


def set_aside(path: Path, suffix: str = ".kept") -> Path:
    """Rename a file to a name that no other has, such as best.pt.kept or best.pt.kept-2."""
    endings = itertools.chain([suffix], (f"{suffix}-{number}" for number in itertools.count(2)))
    options = (path.with_name(path.name + ending) for ending in endings)
    return path.rename(next(option for option in options if not option.exists()))


def keep_edits(run: StoredRun) -> None:
    """Set aside the study and weights files that are not what the run's records say."""
    for name, error in run.damaged_weights().items():
        log.warning("%s It will be written again.", error)
        with suppress(FileNotFoundError):
            set_aside(run.folder / name, layout.DAMAGED)
    checks = {
        layout.STUDY: _is_its_study,
        layout.BEST: _is_its_best,
        layout.AVERAGE: lambda run, _: layout.AVERAGE in run.progress.checksums,
    }
    for name, is_its_own in checks.items():
        if (path := files.inside(run.folder, name)).is_file() and not is_its_own(run, path):
            log.warning("%s is not as the run left it, and is kept as %s.", path, set_aside(path))


def keep_unlisted_report(folder: Path, path: Path) -> None:
    """Make way for a run's new report, if its old one is not in the folder's list of outputs.

    A folder that was copied without its hidden files has no list. The header does not tell whether
    the page was edited, so it is kept.
    """
    if path.absolute() != (folder / REPORT).absolute() or path.is_symlink():
        return
    with suppress(OSError):  # writing the new one reports that
        if path.is_file() and not outputs.was_written(path):
            with path.open("rb") as file:
                is_a_report = _REPORT_HEADER in file.read(256)
            if is_a_report:
                log.warning("The earlier report is kept as %s.", set_aside(path))


def _is_its_study(run: StoredRun, path: Path) -> bool:
    stored = run.manifest.study
    return path.read_text("utf-8", "replace") in (yaml.dump(stored), yaml.dump(hidden(stored)))


def _is_its_best(run: StoredRun, path: Path) -> bool:
    """A killed run recorded no checksum, so the weights are compared with its last best ones."""
    if layout.BEST in run.progress.checksums or run.manifest.frozen:
        return True
    records = (run.open_round, *reversed(run.resumable[-2:]))
    with suppress(InputError):
        weights = files.read_tensors(path)
        for best in (record.marks.get("best") for record in records if record):
            if best and files.are_equal(weights, run.kept(best)["model"]):
                return True
    return False
