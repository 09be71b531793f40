"""The trackers that a study asks for."""

import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lrsearch.child_process import IsolatedFunction
from lrsearch.config.secrets import expand
from lrsearch.config.study import Study
from lrsearch.core.errors import InputError, StudyError, import_extra
from lrsearch.core.protocols import Observer, RunStart
from lrsearch.core.trackers import Tracker
from lrsearch.store.mirror import Uploader, remote_of
from lrsearch.store.reader import StoredRun
from lrsearch.tracking.notify import Notifier, service_at
from lrsearch.tracking.observers import Observers
from lrsearch.tracking.threads import Destination, Signal, TrackerThreads
from lrsearch.tracking.wandb import WeightsAndBiases

_HUNG_AFTER = 300.0


def build_trackers(
    study: Study, base: Path, mirror: Uploader | None = None, signal: Signal = lambda: None
) -> list[Observer]:
    """Check the trackers' settings. Nothing is written, started or sent until the run starts."""
    wanted = _copying(study, base, mirror, with_journal=True)
    if study.mirror:
        remote_of(study.mirror, base)
    if study.tensorboard:
        with _blaming_key("tensorboard"):
            import_extra("tensorboard", "tensorboard")
        from lrsearch.tracking.tensorboard import TensorBoard

        wanted.append(Destination("TensorBoard", TensorBoard()))
    if study.wandb:
        if importlib.util.find_spec("wandb") is None:  # only its own process need import it
            with _blaming_key("wandb"):
                import_extra("wandb", "wandb")
        wanted.append(_isolated("Weights & Biases", WeightsAndBiases(study.wandb)))
    if study.notify:
        with _blaming_key("notify"):
            for url in study.notify.urls:
                service_at(url)
        wanted.append(_isolated("Notification", Notifier(study.notify), study.notify.urls))
    return [*filter(None, [mirror]), TrackerThreads(wanted, signal)]


def complete_copies(
    study: Study, base: Path, mirror: Uploader | None, run: StoredRun, summary: Mapping[str, Any]
) -> None:
    """Give the journal, the mirror and the storage of a finished run whatever they missed."""
    from lrsearch.store.optuna_trials import is_journal_whole

    wanted = _copying(study, base, mirror, with_journal=not is_journal_whole(run))
    observers = Observers([*filter(None, [mirror]), TrackerThreads(wanted, lambda: None)])
    observers.run_started(RunStart(run.folder, run.info, run.study, run.rounds))
    observers.run_ended(summary)


def _copying(
    study: Study, base: Path, mirror: Uploader | None, with_journal: bool
) -> list[Destination]:
    """The trackers that keep a copy of the run's records."""
    # Imported here, so that the processes of other trackers do not wait for Optuna.
    from lrsearch.store.optuna_trials import OptunaTracker, database_url

    wanted = [Destination("The Optuna journal", OptunaTracker())] if with_journal else []
    if study.storage:
        with _blaming_key("storage"):
            trials = OptunaTracker(database_url(expand(study.storage), base))
        wanted.append(_isolated("The Optuna storage", trials, [study.storage]))
    if mirror:
        wanted.append(Destination("The mirror", mirror, [study.mirror or ""]))
    return wanted


def _isolated(name: str, tracker: Tracker, urls: Sequence[str] = ()) -> Destination:
    return Destination(name, IsolatedFunction(tracker, _HUNG_AFTER), urls)


@contextmanager
def _blaming_key(key: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise StudyError.at((key,), str(error)) from None
