"""The trackers that a study asks for."""

import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lrsearch.child_process import Isolated
from lrsearch.config.secrets import expand
from lrsearch.config.study import Study
from lrsearch.core.errors import InputError, StudyError, import_extra
from lrsearch.core.protocols import Observer, RunStart
from lrsearch.core.trackers import Tracker
from lrsearch.store.mirror.outbox import Packer, Sweeper
from lrsearch.store.mirror.remote import Remote
from lrsearch.store.mirror.upload import Uploader
from lrsearch.store.reader import StoredRun
from lrsearch.tracking.following import Follower, Followers, Signal
from lrsearch.tracking.group import Observers
from lrsearch.tracking.notify import Notifier, service_at
from lrsearch.tracking.trials import OptunaMirror, database_url
from lrsearch.tracking.wandb import WeightsAndBiases

_HUNG_AFTER = 300.0


def build_trackers(
    study: Study,
    base: Path,
    fold: int | None = None,
    signal: Signal = lambda: None,
) -> list[Observer]:
    """Refuses what cannot work. Nothing is written, started or sent until the run starts."""
    return _with_copies(_reporters(study), study, base, fold, signal)


def complete_copies(
    study: Study, base: Path, fold: int | None, run: StoredRun, summary: Mapping[str, Any]
) -> None:
    """Give the mirror and the storage of a finished run whatever they missed."""
    observers = Observers(_with_copies([], study, base, fold, lambda: None))
    observers.run_started(RunStart(run.folder, run.info, run.study, run.rounds))
    observers.run_ended(summary)


def mirror_of(template: str, base: Path, fold: int | None) -> Remote:
    with _about("mirror"):
        return Remote.at(expand(template), base, fold)


def _reporters(study: Study) -> list[Follower]:
    members = [Follower("The Optuna journal", OptunaMirror())]
    if study.tensorboard:
        with _about("tensorboard"):
            import_extra("tensorboard", "tensorboard")
        from lrsearch.tracking.tensorboard import TensorBoard

        members.append(Follower("TensorBoard", TensorBoard()))
    if study.wandb:
        if importlib.util.find_spec("wandb") is None:  # only its own process need import it
            with _about("wandb"):
                import_extra("wandb", "wandb")
        members.append(_isolated("Weights & Biases", WeightsAndBiases(study.wandb)))
    if study.notify:
        with _about("notify"):
            for url in study.notify.urls:
                service_at(url)
        members.append(_isolated("Notification", Notifier(study.notify), study.notify.urls))
    return members


def _with_copies(
    members: list[Follower], study: Study, base: Path, fold: int | None, signal: Signal
) -> list[Observer]:
    if study.storage:
        with _about("storage"):
            trials = OptunaMirror(database_url(expand(study.storage), base))
        members.append(_isolated("The Optuna storage", trials, [study.storage]))
    if not study.mirror:
        return [Followers(members, signal)]
    remote = mirror_of(study.mirror, base, fold)
    follower = _isolated if remote.needs_network else Follower
    members.append(follower("The mirror", Uploader(remote), [study.mirror]))
    return [Packer(), Followers(members, signal), Sweeper()]


def _isolated(name: str, tracker: Tracker, urls: Sequence[str] = ()) -> Follower:
    return Follower(name, Isolated(tracker, _HUNG_AFTER), urls)


@contextmanager
def _about(key: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise StudyError.at((key,), str(error)) from None
