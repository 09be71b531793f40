"""Mirroring branches to an Optuna storage, on a thread, catching up after any gap."""

import logging
import os
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import optuna
from optuna.storages import BaseStorage, JournalStorage
from optuna.storages.journal import JournalFileBackend

from lrsearch.config.resolved import redact
from lrsearch.core.protocols import Observer, Opening
from lrsearch.core.records import Round
from lrsearch.store import files, layout
from lrsearch.store.trials import direction_of, trials_of

log = logging.getLogger(__name__)
_THREAD = "lrsearch-optuna"


class OptunaMirror(Observer):
    """Only decided branches are mirrored, so a kill leaves no trial running.

    Without a `url` the storage is a journal file in the run folder.
    """

    def __init__(self, url: str | None = None) -> None:
        self._url = url and os.path.expandvars(url)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=_THREAD)
        self._pending: Future[None] | None = None
        self._connection: tuple[BaseStorage, int] | None = None
        self._rounds: list[Round] = []
        self._trials = self._done = 0
        self._seconds = 0.0
        self._is_down = False

    def run_started(self, opening: Opening) -> None:
        self._opening, self._rounds = opening, list(opening.rounds)
        for handler in logging.getLogger("optuna").handlers:
            handler.addFilter(_not_from_the_mirror)

    def round_ended(self, round: Round) -> None:
        self._rounds.append(round)
        if self._pending is None or self._pending.done():
            self._pending = self._thread.submit(self._catch_up)

    def run_ended(self, summary: Mapping[str, Any]) -> None:
        self._thread.submit(self._catch_up)
        self._thread.shutdown()

    def _catch_up(self) -> None:
        opening = self._opening
        try:
            storage, study_id = self._connection = self._connection or self._connect()
            while self._done < len(self._rounds):
                round = self._rounds[self._done]
                for trial in trials_of(round, opening.info, dict(opening.study), self._seconds):
                    if trial.user_attrs["branch"] >= self._trials:
                        storage.create_new_trial(study_id, trial)
                        self._trials += 1
                self._done, self._seconds = self._done + 1, self._seconds + round.seconds
            self._is_down = False
        except Exception as error:
            if not self._is_down:
                problem = redact(str(error).partition("\n")[0])
                log.warning("The Optuna storage failed; it will catch up when it can. %s", problem)
            self._connection, self._is_down = None, True

    def _connect(self) -> tuple[BaseStorage, int]:
        info = self._opening.info
        storage = optuna.storages.get_storage(self._url) if self._url else self._journal()
        name = f"{info.name}-{info.uid}" if self._url else info.name
        with suppress(optuna.exceptions.DuplicatedStudyError):
            direction = optuna.study.StudyDirection[direction_of(info).upper()]
            storage.create_new_study([direction], name)
        study_id = storage.get_study_id_from_name(name)
        self._trials = storage.get_n_trials(study_id)
        return storage, study_id

    def _journal(self) -> BaseStorage:
        path = files.inside(self._opening.folder, layout.JOURNAL)
        path.unlink(missing_ok=True)  # a kill may have torn it, and the records hold it all
        self._done, self._seconds = 0, 0.0
        return JournalStorage(JournalFileBackend(str(path), lock_obj=_NoLock()))  # type: ignore[arg-type]


class _NoLock:
    """The folder has one writer already, and Optuna's lock file would outlive a kill."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


def _not_from_the_mirror(record: logging.LogRecord) -> bool:
    return not (record.threadName or "").startswith(_THREAD)
