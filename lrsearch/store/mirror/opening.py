"""Taking a mirror for a run: lock it, restore the folder from it, and hand out its uploader."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from lrsearch.config.resolved import differences, resolved
from lrsearch.config.secrets import describe, expand, scrub
from lrsearch.config.study import TASK_KEYS, Study
from lrsearch.core.errors import InputError, StudyError
from lrsearch.store import files, layout
from lrsearch.store.edits import keep_edits
from lrsearch.store.lock import lock
from lrsearch.store.mirror import contents
from lrsearch.store.mirror.contents import EXTRAS, RECORDS
from lrsearch.store.mirror.lease import Lease
from lrsearch.store.mirror.remote import OccupiedError, Remote
from lrsearch.store.mirror.upload import Uploader
from lrsearch.store.reader import StoredRun, is_run
from lrsearch.store.resumable import newest_intact
from lrsearch.store.writer import check_is_free, writing

log = logging.getLogger(__name__)


def remote_of(template: str, base: Path, fold: int | None = None) -> Remote:
    """Check the study's `mirror`, without connecting. Each fold has a folder of its own there."""
    try:
        return Remote.at(expand(template), base, "" if fold is None else layout.fold_name(fold))
    except InputError as error:
        raise StudyError.at(("mirror",), str(error)) from None


@contextmanager
def open_mirror(
    study: Study, base: Path, fold: int | None, folder: Path, resume: bool
) -> Iterator[Uploader | None]:
    """Hold the mirror's lock, with `folder` brought up to date. None if the run has no mirror."""
    if not study.mirror:
        yield None
        return
    with ExitStack() as stack:
        # The lock has a connection of its own, so that it is renewed during a long transfer.
        remote, own = (
            stack.enter_context(closing(remote_of(study.mirror, base, fold))) for _ in range(2)
        )
        try:
            lease = stack.enter_context(Lease(own).held(study.mirror))
            _restore(remote, study, folder, resume)
            uploader = stack.enter_context(closing(Uploader(remote, lease, folder)))
        except OccupiedError:
            if study.search.schedule is None:
                raise
            # A replay inherits the study of its run, and that run's mirror with it.
            log.warning("The mirror belongs to another run, so this one is not mirrored.")
            stack.close()
            uploader = None
        yield uploader


def _restore(remote: Remote, study: Study, folder: Path, resume: bool) -> None:
    """Fetch the run if the mirror is ahead. Raises `OccupiedError` if it holds another run."""
    urls = [study.mirror or ""]
    shown = scrub(urls[0])
    if remote.is_at(folder):
        raise InputError(f"The mirror {shown} is the run folder itself.")
    here = StoredRun.read(folder) if is_run(folder) else None
    try:
        there = contents.read_run(remote)
        if there is None or not _is_ahead(there, here, study, resume):
            return
    except OccupiedError as error:
        raise OccupiedError(
            f"The mirror {shown} is taken: {describe(error, urls)}. "
            "Give this run a mirror of its own."
        ) from None
    except Exception as error:
        problem = describe(error, urls)
        log.warning("The mirror %s cannot be read, so nothing is restored: %s", shown, problem)
        return

    if here is None:
        check_is_free(folder)
    log.info("Restoring %s from its mirror %s.", folder, shown)
    with writing(folder, InputError):
        folder.mkdir(parents=True, exist_ok=True)
        held, inbox = lock(folder), contents.staging_of(folder)
    try:
        _fetch(remote, inbox)
        _move_in(inbox, folder)
    except Exception as error:  # stop, rather than train again what the mirror holds
        problem = describe(error, urls)
        raise InputError(f"The run in {shown} cannot be restored: {problem}") from None
    finally:
        shutil.rmtree(inbox, ignore_errors=True)
        held.release()


def _is_ahead(there: StoredRun, here: StoredRun | None, study: Study, resume: bool) -> bool:
    if not resume or (here and here.info.uid != there.info.uid):
        raise OccupiedError("it holds a different run")
    if here:
        theirs, ours = (
            (contents.progress_of(run), run.progress.status == "finished") for run in (there, here)
        )
        return theirs > ours
    # A run can be made longer, and a task that has not been made yet may bring settings.
    unknown = set(TASK_KEYS) - study.model_fields_set if study.task is not None else set()
    wanted: dict[str, Any] = resolved(study) | {
        key: there.study.get(key) for key in {"epochs", *unknown}
    }
    if study.task is not None and not study.search.patience:
        wanted["search"]["patience"] = there.study["search"]["patience"]
    if difference := next(differences(there.study, wanted), None):
        raise OccupiedError(f"it holds a different run ({difference})")
    return True


def _fetch(remote: Remote, inbox: Path) -> None:
    shutil.rmtree(inbox, ignore_errors=True)
    (inbox / layout.CHECKPOINTS).mkdir(parents=True)
    for name in remote.names().intersection((*RECORDS, *EXTRAS)):
        remote.get(name, inbox / name)
    needed = contents.checkpoints_of(StoredRun.read(inbox), commits=2)
    for name in remote.names(layout.CHECKPOINTS).intersection(needed):
        remote.get(f"{layout.CHECKPOINTS}/{name}", inbox / layout.CHECKPOINTS / name)


def _move_in(inbox: Path, folder: Path) -> None:
    """If this is interrupted, the folder is still behind its mirror, and is restored again."""
    run = StoredRun.read(inbox)
    if run.manifest.initial is not None:
        files.verify(inbox / layout.CHECKPOINTS / layout.INITIAL, run.manifest.initial)
    newest_intact(run)
    if is_run(folder):
        keep_edits(StoredRun.read(folder))
    files.inside(folder, layout.CHECKPOINTS).mkdir(exist_ok=True)
    checkpoints = [f"{layout.CHECKPOINTS}/{p.name}" for p in (inbox / layout.CHECKPOINTS).iterdir()]
    (folder / layout.STATUS).unlink(missing_ok=True)
    for name in (layout.MANIFEST, *checkpoints, *EXTRAS, *RECORDS[1:]):
        with suppress(FileNotFoundError):
            (inbox / name).replace(files.inside(folder, name))
