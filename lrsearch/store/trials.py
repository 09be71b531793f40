"""Branches as Optuna trials. They are derived from the round records, and never read back."""

import json
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any, Literal

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, TrialState, create_trial

from lrsearch.core.records import Outcome, Round, RunInfo
from lrsearch.store.reader import StoredRun

_STATES = {
    "won": TrialState.COMPLETE,
    "lost": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "skipped": TrialState.PRUNED,
}


def direction_of(info: RunInfo) -> Literal["minimize", "maximize"]:
    return "minimize" if info.objective.direction == "min" else "maximize"


def as_study(
    run: StoredRun, storage: BaseStorage | None = None, name: str | None = None
) -> optuna.Study:
    """A new Optuna study of the finished rounds, in memory unless a `storage` is given."""
    name, direction = name or run.info.name, direction_of(run.info)
    trials: list[FrozenTrial] = []
    seconds = 0.0
    for commit in run.commits:
        trials += trials_of(commit.round, run.info, run.study, seconds)
        seconds += commit.round.seconds
    _fit_ranges(trials)
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)  # Optuna logs each new study
    try:
        study = optuna.create_study(storage=storage, study_name=name, direction=direction)
    finally:
        optuna.logging.set_verbosity(verbosity)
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


def trials_of(
    round: Round, info: RunInfo, study: dict[str, Any], before: float
) -> Iterator[FrozenTrial]:
    """One trial per branch, in order. The round began `before` seconds into the run."""
    curves: dict[int, dict[int, float]] = {outcome.branch.id: {} for outcome in round.outcomes}
    for result in round.readings:
        if found := info.objective.best_of(result):
            curves[result.branch][result.step] = found[1]
    for outcome in round.outcomes:
        branch, curve = outcome.branch, curves[outcome.branch.id]
        state = _STATES.get(outcome.state, TrialState.FAIL)
        if state == TrialState.COMPLETE and not curve:
            state = TrialState.FAIL
        if state == TrialState.PRUNED and outcome.score is not None and round.phase == "train":
            curve.setdefault(round.start + outcome.steps, outcome.score)
        params, distributions, others = _parameters(outcome, study)
        facts = {"round": round.index, "phase": round.phase, "state": outcome.state}
        origin = {"branch": branch.id, "parent": branch.parent, "gamma": branch.gamma}
        trial = create_trial(
            state=state,
            value=curve[max(curve)] if state == TrialState.COMPLETE else None,
            params=params,
            distributions=distributions,
            intermediate_values=curve,
            user_attrs={**facts, **origin, **others},
        )
        started = datetime.fromisoformat(info.created).replace(tzinfo=None)
        trial.datetime_start = started + timedelta(seconds=before)
        trial.datetime_complete = trial.datetime_start + timedelta(seconds=round.seconds)
        yield trial


def _parameters(
    outcome: Outcome, study: dict[str, Any]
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
        elif isinstance(value, int | float) and not isinstance(value, bool):
            is_log = name == "lr" or bool(dimension.get("log") or dimension.get("gammas"))
            low, high = (1e-30, 1e30) if is_log else (-1e30, 1e30)
            if low <= value <= high:
                params[name], distributions[name] = value, FloatDistribution(low, high, log=is_log)
    others = {name: value for name, value in outcome.branch.values.items() if name not in params}
    return params, distributions, others


def _scalar(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, list) else value
