"""From a study to stored runs: one for each fold, each with its folder, observers and engine."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from rich.console import Console

from lrsearch.analysis import summarize
from lrsearch.config import imports
from lrsearch.config.source import StudySource
from lrsearch.config.study import Study
from lrsearch.core.caller import start_anew
from lrsearch.core.errors import InputError
from lrsearch.core.protocols import Executor, Observer
from lrsearch.engine import resuming
from lrsearch.engine.loop import Engine
from lrsearch.engine.origin import Beginning, Extend, New, Resume, origin_in
from lrsearch.engine.plan import plan_run
from lrsearch.engine.stopping import Interrupted, Stopper
from lrsearch.store import layout
from lrsearch.store.mirror import open_mirror
from lrsearch.store.reader import StoredRun, fold_count, is_run
from lrsearch.store.writer import mark_as_folded
from lrsearch.task import Task
from lrsearch.tracking import Display, build_trackers, complete_copies, make_console, messages_on

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Launch:
    """A study and where to run it. With a `fold`, only that one runs, in `folder` itself.

    Runs that are not new have their `beginnings` here, one for each fold.
    """

    source: StudySource
    folder: Path
    resume: bool = True
    quiet: bool = False
    probes_only: bool = False
    fold: int | None = None
    beginnings: tuple[Beginning, ...] = ()


@dataclass(frozen=True)
class Launched:
    """What a launch leaves in its folder. `task` is lrsearch's copy, made for the last run."""

    folder: Path = Path()
    runs: tuple[StoredRun, ...] = ()
    task: Task | None = None
    is_interrupted: bool = False


def launch(order: Launch, open_executor: Callable[..., Executor] | None = None) -> Launched:
    """Run, resume or find finished each fold. See `SetupRequest` for `open_executor`."""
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
    open_executor: Callable[..., Executor] | None,
    stopper: Stopper,
    console: Console,
    locks: ExitStack,
) -> Task | None:
    folder, base, fold = order.folder, order.source.base, order.fold if is_one_of_many else None
    observers: list[Observer] = [] if order.quiet else [Display(console)]
    with order.source.locating():
        mirror = locks.enter_context(open_mirror(study, base, fold, folder, order.resume))
        observers += build_trackers(study, base, mirror, lambda: stopper.signal)
    if is_one_of_many and is_run(folder):  # it may just have come from the mirror
        mark_as_folded(folder.parent, study.folds or 0)
    if order.beginnings:
        beginning = order.beginnings[fold or 0]
    else:
        beginning = New(StoredRun.read(folder.parent / layout.fold_name(0)).info if fold else None)
    origin = origin_in(folder, beginning)
    with ExitStack() as setup:
        with resuming.reassuring(origin):
            plan = setup.enter_context(plan_run(order.source, origin, order.fold, open_executor))
        if isinstance(origin, Resume) and resuming.has_finished(plan, origin.run):
            message = "%s is already finished; this is its result. To train again, %s."
            log.info(message, folder, start_anew())
            complete_copies(study, base, mirror, origin.run, summarize(origin.run))
        else:
            if isinstance(origin, Extend):
                resuming.start_extension(plan, origin.run, folder)
            if is_one_of_many:
                mark_as_folded(folder.parent, study.folds or 0)
            Engine(plan, folder, observers, stopper).run(order.probes_only)
        return plan.setup.task
