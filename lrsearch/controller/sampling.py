"""Candidates drawn by an Optuna sampler."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import distribution_to_json, json_to_distribution
from optuna.samplers import BaseSampler

from lrsearch.config import imports
from lrsearch.config.dimensions import tidy
from lrsearch.config.settings import Spec
from lrsearch.controller.proposers import Context, Proposer, checked
from lrsearch.controller.quiet import quiet_optuna
from lrsearch.controller.space import Candidate, Space, distinct
from lrsearch.core.errors import StudyError
from lrsearch.core.records import Objective, Round, Values

_NAMED = {"random": "RandomSampler", "tpe": "TPESampler", "qmc": "QMCSampler", "gp": "GPSampler"}
_REMEMBERED_ROUNDS = 30
"""The sampler learns from so many rounds, so that planning does not slow down in a long run."""

Definition = Callable[[optuna.Trial, Values], Any]


def build_sampler(setting: Any, base: Path) -> BaseSampler:
    key = ("search", "sampler")
    setting = setting or Spec(name="tpe")
    with quiet_optuna():
        if isinstance(setting, Spec) and setting.name in _NAMED:
            # TPE would draw its first ten at random, which is all that most budgets pay for.
            defaults = {"n_startup_trials": 4} if setting.name == "tpe" else {}
            kind = getattr(optuna.samplers, _NAMED[setting.name])
            return imports.call(kind, defaults | setting.arguments, key)
        sampler = imports.instantiate(setting, base, key)
    if not isinstance(sampler, BaseSampler):
        raise StudyError.at(key, f"should be an Optuna sampler, not {type(sampler).__name__}")
    return sampler


def sampled(sampler: BaseSampler, definition: Definition | None) -> Proposer:
    """Draw from the space, or through a user's `definition`, in the light of earlier rounds."""

    def draw(study: optuna.Study, space: Space, parent: Candidate, context: Context) -> Candidate:
        trial = study.ask()
        if definition:
            changes = definition(trial, context.defaults | parent.values)
            changes = checked(trial.params if changes is None else changes, "space")
        else:
            changes = {name: _suggest(trial, space, name, parent) for name in space.movable}
        drawn = {
            name: (value, distribution_to_json(trial.distributions[name]))
            for name, value in trial.params.items()
        }
        return replace(space.moved(parent, changes), draw=drawn)

    def propose(space: Space, parents: Sequence[Candidate], context: Context) -> list[Candidate]:
        candidates: list[Candidate] = []
        with quiet_optuna():
            study = optuna.create_study(sampler=_reseeded(sampler, context.random.getrandbits(32)))
            for round in context.rounds[-_REMEMBERED_ROUNDS:]:
                study.add_trials(_ranked_trials(round, context.objective))
            for parent in parents:
                own: list[Candidate] = []
                for _ in range(4 * context.width):  # among few choices, draws repeat
                    own = distinct([*own, draw(study, space, parent, context)])
                    if len(own) == context.width:
                        break
                candidates += own
        return candidates

    return propose


def _suggest(trial: optuna.Trial, space: Space, name: str, parent: Candidate) -> Any:
    d = space.dimensions[name]
    if d.choices:
        return d.choices[trial.suggest_categorical(name, range(len(d.choices)))]
    if d.gammas and name == "lr" and space.has_default_gammas:
        return parent.values[name] * trial.suggest_float(name, 0.5, 2, log=True)
    if d.gammas:
        return tidy(parent.values[name] * trial.suggest_categorical(name, d.gammas))
    assert d.low is not None and d.high is not None
    return trial.suggest_float(name, d.low, d.high, log=d.log)


def _ranked_trials(round: Round, objective: Objective) -> list[optuna.trial.FrozenTrial]:
    """A round's draws valued by rank: scores of different rounds cannot be compared."""
    drawn = sorted(
        (outcome for outcome in round.outcomes if outcome.branch.draw and outcome.steps),
        key=lambda o: (o.score is None, -o.steps, objective.badness(o.score or 0)),
    )
    return [
        optuna.trial.create_trial(
            params={name: value for name, (value, _) in outcome.branch.draw.items()},
            distributions={n: json_to_distribution(d) for n, (_, d) in outcome.branch.draw.items()},
            value=rank / len(drawn),
        )
        for rank, outcome in enumerate(drawn)
    ]


def _reseeded(sampler: BaseSampler, seed: int) -> BaseSampler:
    """A copy whose draws depend on the round alone, so a resumed run neither repeats nor differs.

    Optuna can only reseed a sampler at random, so this reaches for its private generators. The
    test of a resumed sampler fails if they move.
    """

    def reseed(part: BaseSampler, seed: int) -> None:
        for name, value in list(vars(part).items()):
            if isinstance(value, BaseSampler):
                reseed(value, seed ^ 1)
            elif name == "_seed":  # QMC, whose sequence only a scramble moves
                vars(part).update(_seed=seed, _scramble=True)
            elif hasattr(generator := getattr(value, "rng", value), "seed"):
                generator.seed(seed)

    reseed(copied := copy.deepcopy(sampler), seed)
    return copied
