"""The trackers that a study asks for."""

import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from lrsearch.child_process import IsolatedFunction
from lrsearch.config.secrets import expand
from lrsearch.config.study import Study
from lrsearch.core.errors import InputError, StudyError, import_extra
from lrsearch.core.protocols import Observer, RunStart
from lrsearch.core.trackers import Tracker
from lrsearch.store.mirror.remote import Mirror
from lrsearch.store.mirror.upload import OutboxCleaner, OutboxWriter, Uploader
from lrsearch.store.optuna_trials import OptunaTracker, database_url, is_journal_whole
from lrsearch.store.reader import StoredRun
from lrsearch.tracking.notify import Notifier, service_at
from lrsearch.tracking.observers import Observers
from lrsearch.tracking.threads import Signal, TrackerThread, TrackerThreads
from lrsearch.tracking.wandb import WeightsAndBiases

_HUNG_AFTER = 300.0


def build_trackers(
    study: Study, base: Path, fold: int | None = None, signal: Signal = lambda: None, lock: str = ""
) -> list[Observer]:
    """Check the trackers' settings. Nothing is written, started or sent until the run starts.

    `lock` names the run's lock in its mirror.
    """
    threads = [_journal()]
    if study.tensorboard:
        with _blaming_key("tensorboard"):
            import_extra("tensorboard", "tensorboard")
        from lrsearch.tracking.tensorboard import TensorBoard

        threads.append(TrackerThread("TensorBoard", TensorBoard()))
    if study.wandb:
        if importlib.util.find_spec("wandb") is None:  # only its own process need import it
            with _blaming_key("wandb"):
                import_extra("wandb", "wandb")
        threads.append(_isolated("Weights & Biases", WeightsAndBiases(study.wandb)))
    if study.notify:
        with _blaming_key("notify"):
            for url in study.notify.urls:
                service_at(url)
        threads.append(_isolated("Notification", Notifier(study.notify), study.notify.urls))
    return _with_copies(threads, study, base, fold, signal, lock)


def complete_copies(
    study: Study,
    base: Path,
    fold: int | None,
    run: StoredRun,
    summary: Mapping[str, Any],
    lock: str,
) -> None:
    """Give the journal, the mirror and the storage of a finished run whatever they missed."""
    threads = [] if is_journal_whole(run) else [_journal()]
    observers = Observers(_with_copies(threads, study, base, fold, lambda: None, lock))
    observers.run_started(RunStart(run.folder, run.info, run.study, run.rounds))
    observers.run_ended(summary)


def mirror_of(template: str, base: Path, fold: int | None) -> Mirror:
    with _blaming_key("mirror"):
        return Mirror.at(expand(template), base, fold)


def _with_copies(
    threads: list[TrackerThread],
    study: Study,
    base: Path,
    fold: int | None,
    signal: Signal,
    lock: str,
) -> list[Observer]:
    if study.storage:
        with _blaming_key("storage"):
            trials = OptunaTracker(database_url(expand(study.storage), base))
        threads.append(_isolated("The Optuna storage", trials, [study.storage]))
    if not study.mirror:
        return [TrackerThreads(threads, signal)]
    remote = replace(mirror_of(study.mirror, base, fold), lock=lock)
    make_thread = _isolated if remote.needs_network else TrackerThread
    threads.append(make_thread("The mirror", Uploader(remote), [study.mirror]))
    return [OutboxWriter(), TrackerThreads(threads, signal), OutboxCleaner()]


def _journal() -> TrackerThread:
    return TrackerThread("The Optuna journal", OptunaTracker())


def _isolated(name: str, tracker: Tracker, urls: Sequence[str] = ()) -> TrackerThread:
    return TrackerThread(name, IsolatedFunction(tracker, _HUNG_AFTER), urls)


@contextmanager
def _blaming_key(key: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise StudyError.at((key,), str(error)) from None
