"""Branches as Optuna trials. They are derived from the round records, and never read back."""

import json
import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import accumulate, islice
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
from lrsearch.core.records import Outcome, Round, RunInfo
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
    trials = list(_trials([commit.round for commit in run.commits], run.info, run.study))
    _fit_ranges(trials)
    study = _open_study(run.info, storage, name or run.info.name)
    study.add_trials(trials)
    return study


def _fit_ranges(trials: list[FrozenTrial]) -> None:
    """Fit each range to the values tried. Optuna scales importances and axes by the range."""
    tried: dict[tuple[str, bool], list[float]] = {}
    for trial in trials:
        for name, distribution in trial.distributions.items():
            if isinstance(distribution, FloatDistribution):
                tried.setdefault((name, distribution.log), []).append(trial.params[name])
    ranges = {n: FloatDistribution(min(v), max(v), log=log) for (n, log), v in tried.items()}
    for trial in trials:
        trial.distributions = {
            name: ranges[name] if isinstance(own, FloatDistribution) else own
            for name, own in trial.distributions.items()
        }


def _trials(
    rounds: Sequence[Round], info: RunInfo, study: Mapping[str, Any], skip: int = 0
) -> Iterator[FrozenTrial]:
    """One trial per branch, in order, but for the first `skip` rounds."""
    started = datetime.fromisoformat(info.created).replace(tzinfo=None)
    starts = accumulate((round.seconds for round in rounds), initial=0.0)
    for round, before in islice(zip(rounds, starts, strict=False), skip, None):
        for outcome in round.outcomes:
            trial = _trial(round, outcome, info, study)
            trial.datetime_start = started + timedelta(seconds=before)
            trial.datetime_complete = trial.datetime_start + timedelta(seconds=round.seconds)
            yield trial


def _trial(round: Round, outcome: Outcome, info: RunInfo, study: Mapping[str, Any]) -> FrozenTrial:
    branch, state = outcome.branch, _STATES.get(outcome.state, TrialState.FAIL)
    # A score on part of the validation data counts too, unless one on all of it follows.
    own = (replace(r, partial=False) for r in round.readings if r.branch == branch.id)
    curve = {result.step: best[1] for result in own if (best := info.objective.best_of(result))}
    if state == TrialState.COMPLETE and not curve:
        state = TrialState.FAIL
    params, distributions, others = _parameters(outcome, study)
    facts = {"round": round.index, "phase": round.phase, "state": outcome.state}
    origin = {"branch": branch.id, "parent": branch.parent, "gamma": branch.gamma}
    return create_trial(
        state=state,
        value=curve[max(curve)] if state == TrialState.COMPLETE else None,
        params=params,
        distributions=distributions,
        intermediate_values=curve,
        user_attrs={**facts, **origin, **others},
    )


def _parameters(
    outcome: Outcome, study: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, BaseDistribution], dict[str, Any]]:
    """Optuna's params and distributions for a branch, and the values that fit no distribution."""
    search = study["search"]
    space = search["space"] if isinstance(search["space"], dict) else {}
    params: dict[str, Any] = {}
    distributions: dict[str, BaseDistribution] = {}
    for name, value in outcome.branch.values.items():
        dimension = space.get(name) or {}
        choices = [_scalar(choice) for choice in dimension.get("choices") or ()]
        if name != "lr" and _scalar(value) in choices:
            params[name], distributions[name] = _scalar(value), CategoricalDistribution(choices)
        elif is_number(value):
            is_log = name == "lr" or bool(dimension.get("log") or dimension.get("gammas"))
            low, high = (1e-30, 1e30) if is_log else (-1e30, 1e30)
            if low <= value <= high:
                params[name], distributions[name] = value, FloatDistribution(low, high, log=is_log)
    others = {name: value for name, value in outcome.branch.values.items() if name not in params}
    return params, distributions, others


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
        self._rounds = 0

    def __call__(self, state: RunState, alive: Alive) -> None:
        opening = state.opening
        # After a failure nobody knows what arrived, so the storage is asked again.
        study, self._study = self._study or self._connect(opening), None
        for trial in _trials(state.rounds, opening.info, opening.study, skip=self._rounds):
            if trial.user_attrs["branch"] not in self._known:
                study.add_trial(trial)
                alive()
        self._study, self._rounds = study, len(state.rounds)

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
        self._known = {trial.user_attrs.get("branch") for trial in study.get_trials(deepcopy=False)}
        self._rounds = 0
        return study
