"""Which of a run's files are mirrored, and reading the run that a mirror holds."""

import tempfile
from pathlib import Path

from lrsearch.core.errors import InputError
from lrsearch.store import files, layout
from lrsearch.store.mirror.remote import OccupiedError, Remote
from lrsearch.store.reader import StoredRun

RECORDS = (layout.MANIFEST, layout.ROUNDS, layout.OPEN_ROUND, layout.STATUS)
EXTRAS = (
    *(layout.STUDY, layout.ENVIRONMENT, layout.BEST, layout.AVERAGE),
    *(layout.LOG, layout.QUARANTINE),
)
"""What is mirrored though a run can resume without it."""


def read_run(remote: Remote) -> StoredRun | None:
    """The records of the run in a mirror, or None if the place is free for one."""
    if remote.folder and layout.MANIFEST in remote.root.names():
        raise OccupiedError("it holds a run without folds")
    if layout.MANIFEST not in (names := remote.names()):
        checkpoints = filter(is_checkpoint, remote.names(layout.CHECKPOINTS))
        if taken := sorted({*names.intersection(layout.OWN_NAMES), *checkpoints}):
            raise OccupiedError(f"a run would overwrite its {', '.join(taken)}")
        return None
    with tempfile.TemporaryDirectory(prefix="lrsearch-") as scratch:
        for name in names.intersection(RECORDS):
            remote.get(name, Path(scratch, name))
        try:
            return StoredRun.read(Path(scratch))
        except InputError as error:
            raise OccupiedError(str(error).replace(scratch, "mirror")) from None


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


def staging_of(folder: Path) -> Path:
    """Where files wait on their way to or from the mirror."""
    return files.inside(folder, f"mirror{layout.TEMPORARY}")
