"""Bringing a run back from its mirror, before the folder is read."""

import logging
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from lrsearch.child_process import Isolated
from lrsearch.config.resolved import differences, redact, resolved
from lrsearch.config.secrets import describe
from lrsearch.config.study import Study
from lrsearch.core.errors import InputError
from lrsearch.core.trackers import Alive
from lrsearch.store import files, layout
from lrsearch.store.lock import lock
from lrsearch.store.mirror.outbox import EXTRAS, discard, outbox_of
from lrsearch.store.mirror.remote import RECORDS, OccupiedError, Remote, checkpoints_of, headway
from lrsearch.store.reader import StoredRun, is_run
from lrsearch.store.recovery import newest_intact
from lrsearch.store.writer import check_is_free, writing

log = logging.getLogger(__name__)
T = TypeVar("T")

PATIENCE = 30.0


def restore(remote: Remote, study: Study, folder: Path, resume: bool) -> bool:
    """Fetch the run if the mirror is ahead of the folder, and say whether it was.

    Raises `OccupiedError` if the mirror is another run's.
    """
    urls = [study.mirror or ""]
    shown = redact(urls[0])
    if not remote.needs_network and Path(remote.path()).resolve() == folder.resolve():
        raise InputError(f"The mirror {shown} is the run folder itself.")
    here = StoredRun.read(folder) if is_run(folder) else None
    try:
        there = _call(Remote.look, remote)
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
        _call(partial(_fetch, inbox), remote)
        _move_in(inbox, folder)
    except Exception as error:  # starting over would be worse than not starting
        problem = describe(error, urls)
        raise InputError(f"The run in {shown} cannot be restored: {problem}") from None
    finally:
        discard(inbox)
        held.release()
    return True


def _call(function: Callable[[Remote, Alive], T], remote: Remote) -> T:
    if not remote.needs_network:
        return function(remote, lambda: None)
    with closing(Isolated(function, PATIENCE)) as isolated:
        return isolated(remote)


def _is_ahead(there: StoredRun, here: StoredRun | None, study: Study, resume: bool) -> bool:
    if not resume or (here and here.info.uid != there.info.uid):
        raise OccupiedError("it holds a different run")
    if here:
        return _standing(there) > _standing(here)
    wanted = resolved(study) | {"epochs": there.study.get("epochs")}
    if difference := next(differences(there.study, wanted), None):
        raise OccupiedError(f"it holds a different run ({difference})")
    return True


def _standing(run: StoredRun) -> tuple[int | bool, ...]:
    return *headway(run), run.progress.status == "finished"


def _fetch(inbox: Path, remote: Remote, alive: Alive) -> None:
    discard(inbox)
    (inbox / layout.CHECKPOINTS).mkdir(parents=True)
    for name in remote.names().intersection((*RECORDS, *EXTRAS)):
        remote.get(name, inbox / name, alive)
    run = StoredRun.read(inbox)
    for name in remote.names(layout.CHECKPOINTS).intersection(checkpoints_of(run, commits=2)):
        remote.get(f"{layout.CHECKPOINTS}/{name}", inbox / layout.CHECKPOINTS / name, alive)


def _move_in(inbox: Path, folder: Path) -> None:
    """Cut short, this leaves a copy of the run that is behind its mirror, and so restored again."""
    run = StoredRun.read(inbox)
    if run.manifest.initial is not None:
        files.verify(inbox / layout.CHECKPOINTS / layout.INITIAL, run.manifest.initial)
    newest_intact(run)
    files.inside(folder, layout.CHECKPOINTS).mkdir(exist_ok=True)
    checkpoints = [f"{layout.CHECKPOINTS}/{p.name}" for p in (inbox / layout.CHECKPOINTS).iterdir()]
    (folder / layout.STATUS).unlink(missing_ok=True)
    for name in (layout.MANIFEST, *checkpoints, *EXTRAS, *RECORDS[1:]):
        with suppress(FileNotFoundError):
            (inbox / name).replace(files.inside(folder, name))
