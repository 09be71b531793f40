"""Bringing a run back from its mirror, before the folder is read."""

import logging
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from lrsearch.config.resolved import differences, resolved
from lrsearch.config.secrets import describe, scrub
from lrsearch.config.study import TASK_KEYS, Study
from lrsearch.core.errors import InputError
from lrsearch.store import files, layout
from lrsearch.store.edits import keep_edits
from lrsearch.store.lock import lock
from lrsearch.store.mirror import contents
from lrsearch.store.mirror.contents import EXTRAS, RECORDS
from lrsearch.store.mirror.remote import OccupiedError, Remote
from lrsearch.store.reader import StoredRun, is_run
from lrsearch.store.resumable import newest_intact
from lrsearch.store.writer import check_is_free, writing

log = logging.getLogger(__name__)


def restore(remote: Remote, study: Study, folder: Path, resume: bool) -> None:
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
