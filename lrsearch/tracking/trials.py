"""Writing branches to an Optuna storage, as trials."""

import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import optuna
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend

from lrsearch.core.errors import InputError, import_extra
from lrsearch.core.protocols import RunStart
from lrsearch.core.trackers import Alive, RunState
from lrsearch.store import files, layout
from lrsearch.store.trials import direction_of, trials_of


def database_url(given: str, base: Path) -> str:
    """The URL as SQLAlchemy needs it, once its driver is known to be installed."""
    import sqlalchemy

    try:
        url = sqlalchemy.make_url(given)
        if url.drivername in ("postgres", "postgresql", "postgresql+psycopg"):
            import_extra("psycopg", "postgres")
            timeout = {"connect_timeout": "10", **url.query}
            url = url.set(drivername="postgresql+psycopg", query=timeout)
        elif url.get_backend_name() == "sqlite" and url.database:
            url = url.set(database=str((base / url.database).absolute()))
        url.get_dialect().import_dbapi()
    except ImportError as error:
        raise InputError(f"its database driver, {error.name}, is not installed") from None
    except InputError:
        raise
    except (sqlalchemy.exc.ArgumentError, ValueError):
        example = "sqlite:///trials.db or postgresql://user:${PASSWORD}@host/database"
        raise InputError(f"should be a database URL, such as {example}") from None
    return url.render_as_string(hide_password=False)


class OptunaTracker:
    """Only decided branches are written, so a kill leaves no trial running.

    Without a `url` the storage is a journal file in the run folder.
    """

    def __init__(self, url: str | None = None) -> None:
        self._url = url
        self._storage: BaseStorage | None = None
        self._rounds, self._seconds = 0, 0.0

    def __call__(self, state: RunState, alive: Alive) -> None:
        opening = state.opening
        # After a failure nobody knows what arrived, so the storage is asked again.
        storage, self._storage = self._storage or self._connect(opening), None
        for round in state.rounds[self._rounds :]:
            for trial in trials_of(round, opening.info, dict(opening.study), self._seconds):
                if trial.user_attrs["branch"] not in self._known:
                    storage.create_new_trial(self._study, trial)
                    alive()
            self._rounds, self._seconds = self._rounds + 1, self._seconds + round.seconds
        self._storage = storage

    def _connect(self, opening: RunStart) -> BaseStorage:
        info = opening.info
        ping = {"pool_pre_ping": True}  # between rounds, a server may drop the idle connection
        storage = RDBStorage(self._url, ping) if self._url else _journal(opening.folder)
        name = f"{info.name}-{info.uid}" if self._url else info.name
        with suppress(optuna.exceptions.DuplicatedStudyError), _optuna_silenced():
            direction = optuna.study.StudyDirection[direction_of(info).upper()]
            storage.create_new_study([direction], name)
        self._study: int = storage.get_study_id_from_name(name)
        trials = storage.get_all_trials(self._study, deepcopy=False)
        self._known = {trial.user_attrs.get("branch") for trial in trials}
        self._rounds, self._seconds = 0, 0.0
        return storage


def _journal(folder: Path) -> BaseStorage:
    path = files.inside(folder, layout.JOURNAL)
    path.unlink(missing_ok=True)  # a kill may have torn it, and the records hold it all
    lock: Any = threading.Lock()  # Optuna's own lock is a file, which would outlive a kill
    return JournalStorage(JournalFileBackend(str(path), lock_obj=lock))


@contextmanager
def _optuna_silenced() -> Iterator[None]:
    """Optuna announces each new study. Only this thread is silenced, not the user's own studies."""
    thread = threading.get_ident()
    with ExitStack() as cleanup:
        for handler in logging.getLogger("optuna").handlers:
            handler.addFilter(others_only := lambda record: record.thread != thread)
            cleanup.callback(handler.removeFilter, others_only)
        yield
