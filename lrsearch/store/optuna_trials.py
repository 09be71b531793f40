"""Branches as Optuna trials. They are derived from the round records, and never read back."""

import json
import logging
import threading
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState, create_trial

from lrsearch.core.errors import InputError, import_extra
from lrsearch.core.protocols import RunStart
from lrsearch.core.records import Outcome, Round, RunInfo, Values
from lrsearch.core.trackers import Alive, RunState
from lrsearch.core.words import is_number
from lrsearch.store import files, layout
from lrsearch.store.reader import StoredRun

_DIRECTIONS = {"min": StudyDirection.MINIMIZE, "max": StudyDirection.MAXIMIZE}
_STATES = {
    "won": TrialState.COMPLETE,
    "lost": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "skipped": TrialState.PRUNED,
}


def _open_study(info: RunInfo, storage: BaseStorage | None, name: str) -> optuna.Study:
    """Create or load a study, which Optuna would announce. Other threads' studies still log."""
    thread, direction = threading.get_ident(), _DIRECTIONS[info.objective.direction]
    with ExitStack() as cleanup:
        for handler in logging.getLogger("optuna").handlers:
            handler.addFilter(others_only := lambda record: record.thread != thread)
            cleanup.callback(handler.removeFilter, others_only)
        return optuna.create_study(
            storage=storage, study_name=name, direction=direction, load_if_exists=True
        )


def as_study(
    run: StoredRun, storage: BaseStorage | None = None, name: str | None = None
) -> optuna.Study:
    """A new Optuna study of the finished rounds, in memory unless a `storage` is given."""
    study = _open_study(run.info, storage, name or run.info.name)
    study.add_trials(_trials([commit.round for commit in run.commits], run.info, run.study))
    return study


def _trials(
    rounds: Sequence[Round], info: RunInfo, study: Mapping[str, Any], known: Container[int] = ()
) -> Iterator[FrozenTrial]:
    """One trial per branch, in order, but for the `known` branches."""
    space, started = study["search"]["space"], datetime.fromisoformat(info.created)
    distributions = _distributions(rounds, space if isinstance(space, dict) else {})
    for round in rounds:
        ended = started + timedelta(seconds=round.seconds)
        for outcome in round.outcomes:
            if outcome.branch.id not in known:
                trial = _trial(round, outcome, info, distributions)
                trial.datetime_start = started.replace(tzinfo=None)
                trial.datetime_complete = ended.replace(tzinfo=None)
                yield trial
        started = ended


def _trial(
    round: Round, outcome: Outcome, info: RunInfo, distributions: Mapping[str, BaseDistribution]
) -> FrozenTrial:
    branch, state = outcome.branch, _STATES.get(outcome.state, TrialState.FAIL)
    # A score on part of the validation data counts too, unless one on all of it follows.
    own = (replace(r, partial=False) for r in round.readings if r.branch == branch.id)
    curve = {result.step: best[1] for result in own if (best := info.objective.best_of(result))}
    if state == TrialState.COMPLETE and not curve:
        state = TrialState.FAIL
    params = {n: _scalar(v) for n, v in branch.values.items() if _fits(v, distributions.get(n))}
    others = {name: value for name, value in branch.values.items() if name not in params}
    facts = {"round": round.index, "phase": round.phase, "state": outcome.state}
    origin = {"branch": branch.id, "parent": branch.parent, "gamma": branch.gamma}
    return create_trial(
        state=state,
        value=curve[max(curve)] if state == TrialState.COMPLETE else None,
        params=params,
        distributions={name: distributions[name] for name in params},
        intermediate_values=curve,
        user_attrs=others | facts | origin,
    )


def _distributions(rounds: Sequence[Round], space: Values) -> dict[str, BaseDistribution]:
    """A range covers the values tried so far, since Optuna scales importances and axes by it."""
    tried = [outcome.branch.values for round in rounds for outcome in round.outcomes]
    found: dict[str, BaseDistribution] = {}
    for name in {name for values in tried for name in values}:
        dimension = space.get(name) or {}
        log = name == "lr" or bool(dimension.get("log") or dimension.get("gammas"))
        numbers = [v for values in tried if is_number(v := values.get(name)) and (v > 0 or not log)]
        if name != "lr" and dimension.get("choices"):
            found[name] = CategoricalDistribution(list(map(_scalar, dimension["choices"])))
        elif numbers:
            found[name] = FloatDistribution(min(numbers), max(numbers), log=log)
    return found


def _fits(value: Any, distribution: BaseDistribution | None) -> bool:
    if isinstance(distribution, FloatDistribution):
        return is_number(value) and value >= distribution.low
    return _scalar(value) in getattr(distribution, "choices", ())


def _scalar(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, list | dict) else value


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


def is_journal_whole(run: StoredRun) -> bool:
    """It has a line for the study and one for each branch, unless a kill came before the last."""
    path, branches = files.inside(run.folder, layout.JOURNAL), (r.outcomes for r in run.rounds)
    return path.is_file() and path.read_bytes().count(b"\n") > sum(map(len, branches))


class OptunaTracker:
    """Only decided branches are written, so a kill leaves no trial running.

    Without a `url` the storage is a journal file in the run folder.
    """

    def __init__(self, url: str | None = None) -> None:
        self._url = url
        self._study: optuna.Study | None = None
        self._known: set[int] = set()

    def __call__(self, state: RunState, alive: Alive) -> None:
        opening = state.opening
        # After a failure nobody knows what arrived, so the storage is asked again.
        study, self._study = self._study or self._connect(opening), None
        for trial in _trials(state.rounds, opening.info, opening.study, self._known):
            study.add_trial(trial)
            self._known.add(trial.user_attrs["branch"])
            alive()
        self._study = study

    def _connect(self, opening: RunStart) -> optuna.Study:
        info = opening.info
        if self._url:  # between rounds, a server may drop the idle connection
            database = RDBStorage(self._url, {"pool_pre_ping": True})
            study = _open_study(info, database, f"{info.name}-{info.uid}")
        else:
            path = files.inside(opening.folder, layout.JOURNAL)
            path.unlink(missing_ok=True)  # a kill may have torn it, and the records hold it all
            lock: Any = threading.Lock()  # Optuna's own lock is a file, which would outlive a kill
            journal = JournalStorage(JournalFileBackend(str(path), lock_obj=lock))
            study = _open_study(info, journal, info.name)
        self._known = {t.user_attrs.get("branch", -1) for t in study.get_trials(deepcopy=False)}
        return study
