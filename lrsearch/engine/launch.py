"""From a study to a result: the folder, the folds, the observers and the session."""

import itertools
import logging
import re
import time
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from rich.console import Console

from lrsearch.analysis.summary import summarize
from lrsearch.api.result import Result, load
from lrsearch.config.source import StudySource
from lrsearch.config.study import Study
from lrsearch.core.errors import InputError
from lrsearch.core.protocols import Observer
from lrsearch.engine.ranks import on_every_rank
from lrsearch.engine.stopping import Interrupted, Stopper
from lrsearch.store import files, layout
from lrsearch.store.reader import StoredRun, fold_count, is_run
from lrsearch.store.writer import check_is_free, writing
from lrsearch.tracking.display import Display, make_console, messages_on

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Launch:
    """How to run a study. `like` is a run whose kernels and initial state this one takes over."""

    source: StudySource
    output: Path | None = None
    resume: bool = True
    quiet: bool = False
    probes_only: bool = False
    like: StoredRun | None = None
    fold: int | None = None


@on_every_rank
def launch(order: Launch) -> Result:
    study = order.source.validate()
    folder = order.output or default_folder(study.name)
    folder = folder if order.resume else unused_beside(folder)
    if folder.is_file():
        raise InputError(f"The output {folder} is a file, not a folder.")
    stopper = Stopper(None if study.max_time is None else time.monotonic() + study.max_time)
    order = replace(order, output=folder)
    with messages_on(console := make_console(), order.quiet):
        try:
            if study.folds and order.fold is None:
                result = _run_folds(order, study, folder, stopper, console)
            else:
                result = _run_one(order, study, folder, stopper, console)
        except Interrupted as interrupt:
            interrupt.result = load(folder)
            interrupt.args = (f"what was found so far: lrsearch.load({str(folder)!r})",)
            log.warning("Interrupted. The same command or call resumes from %s.", folder)
            raise
    return result


def default_folder(name: str, timestamped: bool = False) -> Path:
    safe = re.sub(r"[^\w.-]+", "-", name).strip(".-") or "study"
    if not timestamped:
        return Path("runs", safe)
    return unused_beside(Path("runs", f"{safe}-{datetime.now():%Y%m%d-%H%M%S}"))


def unused_beside(folder: Path) -> Path:
    """`folder` if nothing is in it; otherwise the first free one of folder-2, folder-3, ..."""
    folder = folder if folder.name not in ("", "..") else folder.resolve()
    numbered = (folder.with_name(f"{folder.name}-{number}") for number in itertools.count(2))
    options = itertools.chain([folder], numbered)
    return next(p for p in options if not p.exists() or (p.is_dir() and not any(p.iterdir())))


def _run_folds(
    order: Launch, study: Study, folder: Path, stopper: Stopper, console: Console
) -> Result:
    assert study.folds
    if is_run(folder) or fold_count(folder) not in (0, study.folds):
        raise InputError(
            f"{folder} holds a run with other folds. Start anew beside it with --fresh."
        )
    for fold in range(study.folds):
        own = folder / layout.fold_name(fold)
        log.info("Fold %d of %d", fold + 1, study.folds)
        result = _run_one(replace(order, fold=fold), study, own, stopper, console)
        if result.summary["status"] != "finished":
            break
    return load(folder)


def _mark_as_folded(folder: Path, folds: int) -> None:
    if not fold_count(folder):
        check_is_free(folder)
        with writing(folder, InputError):
            folder.mkdir(parents=True, exist_ok=True)
            files.write_text(
                folder / layout.FOLDS, files.to_json({"format": layout.FORMAT, "folds": folds})
            )


def _run_one(
    order: Launch, study: Study, folder: Path, stopper: Stopper, console: Console
) -> Result:
    # These import torch, which takes seconds that a study with a typo should not have to wait.
    from lrsearch.engine.loop import Session
    from lrsearch.engine.preparation import prepare
    from lrsearch.engine.resume_check import check_same_run
    from lrsearch.tracking.trackers import build_trackers, complete_copies

    fold = order.fold if folder != order.output else None
    observers: list[Observer] = [] if order.quiet else [Display(console)]
    with order.source.locating():
        study = _restored(order, study, folder, fold)
        observers += build_trackers(study, order.source.base, fold, lambda: stopper.signal)
    stored = StoredRun.read(folder) if is_run(folder) else None
    model = stored or order.like
    earlier = model.info.choices if model else None
    with prepare(order.source, fold=order.fold, earlier=earlier) as run:
        if stored:
            check_same_run(run, stored)
        if stored and stored.progress.status == "finished" and stored.info.clock == run.info.clock:
            log.info("%s is already finished; this is its result. Use --fresh to run anew.", folder)
            complete_copies(study, order.source.base, fold, stored, summarize(stored))
        else:
            if study.folds and folder != order.output:
                _mark_as_folded(folder.parent, study.folds)
            initial = order.like.export("initial") if order.like else None
            Session(run, folder, observers, stopper, order.probes_only).conduct(initial)
        return Result(StoredRun.read(folder), source=order.source, task=run.job.task)


def _restored(order: Launch, study: Study, folder: Path, fold: int | None) -> Study:
    """Bring the folder up to its mirror. Returns the study, less a mirror that is not its own."""
    from lrsearch.store.mirror.remote import OccupiedError
    from lrsearch.store.mirror.restore import restore
    from lrsearch.tracking.trackers import mirror_of

    if not study.mirror:
        return study
    try:
        remote = mirror_of(study.mirror, order.source.base, fold)
        if restore(remote, study, folder, order.resume) and study.folds and fold is not None:
            _mark_as_folded(folder.parent, study.folds)
    except OccupiedError:
        if study.search.schedule is None:
            raise
        # A replay inherits the study of its run, and that run's mirror with it.
        log.warning("The mirror belongs to another run, so this one is not mirrored.")
        return study.model_copy(update={"mirror": None})
    return study
