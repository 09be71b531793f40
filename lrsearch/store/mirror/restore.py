"""Bringing a run back from its mirror, before the folder is read."""

import logging
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from lrsearch.child_process import IsolatedFunction
from lrsearch.config.resolved import differences, resolved
from lrsearch.config.secrets import describe, scrub
from lrsearch.config.study import TASK_KEYS, Study
from lrsearch.core.errors import InputError
from lrsearch.core.trackers import Alive
from lrsearch.store import files, layout
from lrsearch.store.edits import keep_edits
from lrsearch.store.lock import lock
from lrsearch.store.mirror.remote import RECORDS, Mirror, OccupiedError, checkpoints_of, progress_of
from lrsearch.store.mirror.upload import EXTRAS, discard, outbox_of
from lrsearch.store.reader import StoredRun, is_run
from lrsearch.store.resumable import newest_intact
from lrsearch.store.writer import check_is_free, writing

log = logging.getLogger(__name__)
T = TypeVar("T")

_TIMEOUT = 30.0


def restore(mirror: Mirror, study: Study, folder: Path, resume: bool) -> bool:
    """Fetch the run if the mirror is ahead of the folder, and say whether it was.

    Raises `OccupiedError` if the mirror is another run's.
    """
    urls = [study.mirror or ""]
    shown = scrub(urls[0])
    if not mirror.needs_network and Path(mirror.path()).resolve() == folder.resolve():
        raise InputError(f"The mirror {shown} is the run folder itself.")
    here = StoredRun.read(folder) if is_run(folder) else None
    try:
        there = _call(Mirror.read_run, mirror)
        if there is None or not _is_ahead(there, here, study, resume):
            return False
    except OccupiedError as error:
        advice = "Give this run a mirror of its own."
        raise OccupiedError(
            f"The mirror {shown} is taken: {describe(error, urls)}. {advice}"
        ) from None
    except Exception as error:
        problem = describe(error, urls)
        log.warning("The mirror %s cannot be read, so nothing is restored: %s", shown, problem)
        return False

    if here is None:
        check_is_free(folder)
    log.info("Restoring %s from its mirror %s.", folder, shown)
    with writing(folder, InputError):
        folder.mkdir(parents=True, exist_ok=True)
        held, inbox = lock(folder), outbox_of(folder)
    try:
        _call(partial(_fetch, inbox), mirror)
        _move_in(inbox, folder)
    except Exception as error:  # stop, rather than train again what the mirror holds
        problem = describe(error, urls)
        raise InputError(f"The run in {shown} cannot be restored: {problem}") from None
    finally:
        discard(inbox)
        held.release()
    return True


def _call(function: Callable[[Mirror, Alive], T], mirror: Mirror) -> T:
    if not mirror.needs_network:
        return function(mirror, lambda: None)
    with closing(IsolatedFunction(function, _TIMEOUT)) as isolated:
        return isolated(mirror)


def _is_ahead(there: StoredRun, here: StoredRun | None, study: Study, resume: bool) -> bool:
    if not resume or (here and here.info.uid != there.info.uid):
        raise OccupiedError("it holds a different run")
    if here:
        theirs, ours = ((progress_of(r), r.progress.status == "finished") for r in (there, here))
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


def _fetch(inbox: Path, mirror: Mirror, alive: Alive) -> None:
    discard(inbox)
    (inbox / layout.CHECKPOINTS).mkdir(parents=True)
    for name in mirror.names().intersection((*RECORDS, *EXTRAS)):
        mirror.get(name, inbox / name, alive)
    run = StoredRun.read(inbox)
    for name in mirror.names(layout.CHECKPOINTS).intersection(checkpoints_of(run, commits=2)):
        mirror.get(f"{layout.CHECKPOINTS}/{name}", inbox / layout.CHECKPOINTS / name, alive)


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
