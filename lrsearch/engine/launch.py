"""From a study to stored runs: one for each fold, each with its folder, observers and engine."""

import logging
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from rich.console import Console

from lrsearch.analysis.summary import summarize
from lrsearch.config import imports
from lrsearch.config.secrets import scrub
from lrsearch.config.source import StudySource
from lrsearch.config.study import Study
from lrsearch.core.caller import start_anew
from lrsearch.core.envelope import Clock
from lrsearch.core.errors import InputError
from lrsearch.core.protocols import Executor, Observer
from lrsearch.core.records import RunInfo
from lrsearch.engine.extending_runs import check_extends, extended_info, start_extension
from lrsearch.engine.loop import Engine, OpenExecutor
from lrsearch.engine.preparation import PreparedRun, prepare
from lrsearch.engine.resume_check import check_same_run
from lrsearch.engine.staleness import check_same_result
from lrsearch.engine.stopping import Interrupted, Stopper
from lrsearch.execution import choice
from lrsearch.store import files, layout
from lrsearch.store.mirror.lease import locked
from lrsearch.store.mirror.remote import OccupiedError
from lrsearch.store.mirror.restore import restore
from lrsearch.store.reader import StoredRun, fold_count, is_run
from lrsearch.store.writer import check_is_free, writing
from lrsearch.task import Task
from lrsearch.tracking.display import Display, make_console, messages_on
from lrsearch.tracking.from_study import build_trackers, complete_copies, mirror_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Launch:
    """A study and where to run it. The run takes the initial state and runtime options of `like`.

    With a `fold`, only that one runs, in `folder` itself. `extends` holds the finished run that it
    goes on from, or one for each fold.
    """

    source: StudySource
    folder: Path
    resume: bool = True
    quiet: bool = False
    probes_only: bool = False
    like: StoredRun | None = None
    fold: int | None = None
    extends: tuple[StoredRun, ...] = ()


@dataclass(frozen=True)
class Launched:
    """What a launch leaves in its folder. `task` is lrsearch's copy, made for the last run."""

    folder: Path = Path()
    runs: tuple[StoredRun, ...] = ()
    task: Task | None = None
    is_interrupted: bool = False


def executor_for(run: PreparedRun) -> Executor:
    """In this process, in workers or on a cluster, as the study says."""
    return choice.open_executor(run.job, run.batch_source)


def launch(order: Launch, open_executor: OpenExecutor = executor_for) -> Launched:
    study, folder = order.source.validate(), order.folder
    if folder.is_file():
        raise InputError(f"The output {folder} is a file, not a folder.")
    folders = {order.fold: folder}
    if has_folds := bool(study.folds) and order.fold is None:
        if is_run(folder) or fold_count(folder) not in (0, study.folds):
            raise InputError(
                f"{folder} holds a run with other folds. Undo that, or {start_anew()}."
            )
        folders = {fold: folder / layout.fold_name(fold) for fold in range(study.folds or 0)}
    stopper = Stopper(None if study.max_time is None else time.monotonic() + study.max_time)
    task, is_interrupted = None, False
    with imports.scope(), messages_on(console := make_console(), order.quiet):
        try:
            for fold, own in folders.items():
                if has_folds:
                    log.info("Fold %d of %d", (fold or 0) + 1, len(folders))
                one = replace(order, folder=own, fold=fold)
                with ExitStack() as locks:
                    task = _run(one, study, has_folds, open_executor, stopper, console, locks)
                if has_folds and StoredRun.read(own).progress.status != "finished":
                    break
        except Interrupted:
            is_interrupted = True
            log.warning("Interrupted. The same command or call resumes from %s.", folder)
    runs = tuple(StoredRun.read(own) for own in folders.values() if is_run(own))
    return Launched(folder, runs, task, is_interrupted)


def _run(
    order: Launch,
    study: Study,
    is_one_of_many: bool,
    open_executor: OpenExecutor,
    stopper: Stopper,
    console: Console,
    locks: ExitStack,
) -> Task:
    folder, base, fold = order.folder, order.source.base, order.fold if is_one_of_many else None
    observers: list[Observer] = [] if order.quiet else [Display(console)]
    with order.source.locating():
        study, lock = _take_mirror(order, study, fold, locks)
        observers += build_trackers(study, base, fold, lambda: stopper.signal, lock)
    stored = StoredRun.read(folder) if is_run(folder) else None
    finished = order.extends[fold or 0] if order.extends else None
    if finished and stored:
        check_extends(stored, finished)
    earlier = stored.info if stored else _inherited_run_info(order, study, fold, finished)
    with prepare(order.source, fold=order.fold, earlier=earlier) as run:
        if stored:
            check_same_run(run, stored)
        elif finished:
            start_extension(run, finished, folder)
        # A folder holds its first variant's initial weights; the seed makes the others again.
        like = order.like
        has_start = like and not like.differs_from_the_first(run.info.start)
        initial = like.export("initial") if like and has_start else None
        if stored and _is_complete(stored, run.info.clock):
            check_same_result(run, stored, initial)
            log.info(
                "%s is already finished; this is its result. To train again, %s.",
                folder,
                start_anew(),
            )
            complete_copies(study, base, fold, stored, summarize(stored), lock)
        else:
            if is_one_of_many:
                _mark_as_folded(folder.parent, study)
            Engine(run, folder, open_executor, observers, stopper).run(initial, order.probes_only)
        return run.job.task


def _inherited_run_info(
    order: Launch, study: Study, fold: int | None, finished: StoredRun | None
) -> RunInfo | None:
    """The run whose runtime options and reading of the data a new one takes."""
    if finished:
        return extended_info(finished, study.epochs or 0)
    if order.like:
        return replace(order.like.info, extension=None)
    if fold:  # all folds follow the first, but choose their own options
        first = StoredRun.read(order.folder.parent / layout.fold_name(0))
        return replace(first.info, choices={}, extension=None)
    return None


def _is_complete(stored: StoredRun, clock: Clock) -> bool:
    """A finished run with a damaged best.pt is not: resuming it writes that file again."""
    is_finished = stored.progress.status == "finished" and stored.info.clock == clock
    return is_finished and not stored.damaged_weights()


def _mark_as_folded(folder: Path, study: Study) -> None:
    if not fold_count(folder):
        check_is_free(folder)
        with writing(folder, InputError):
            folder.mkdir(parents=True, exist_ok=True)
            record = {"format": layout.FORMAT, "folds": study.folds}
            files.write_text(folder / layout.FOLDS, files.to_json(record))


def _take_mirror(
    order: Launch, study: Study, fold: int | None, locks: ExitStack
) -> tuple[Study, str]:
    """Lock the mirror, and bring the folder up to it.

    Returns the study, less a mirror that is not its own, and the name of the lock.
    """
    if not study.mirror:
        return study, ""
    try:
        remote = mirror_of(study.mirror, order.source.base, fold)
        remote = locks.enter_context(locked(remote, scrub(study.mirror)))
        if restore(remote, study, order.folder, order.resume) and fold is not None:
            _mark_as_folded(order.folder.parent, study)
    except OccupiedError:
        locks.close()
        if study.search.schedule is None:
            raise
        # A replay inherits the study of its run, and that run's mirror with it.
        log.warning("The mirror belongs to another run, so this one is not mirrored.")
        return study.model_copy(update={"mirror": None}), ""
    return study, remote.lock
