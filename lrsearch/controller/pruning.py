"""Asking an Optuna pruner about siblings in lockstep.

Stock pruners compare a trial with the whole study, so each round gets a study of its own. They
also differ in whom they count as peers: the median and percentile pruners look at completed trials,
halving and Hyperband at the trials that asked before, Wilcoxon at the best completed trial. The
study is laid out so that each of them finds all the siblings.
"""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import optuna
from optuna import pruners
from optuna.trial import create_trial

from lrsearch.config import imports
from lrsearch.config.settings import Spec
from lrsearch.controller.judging import Standing
from lrsearch.controller.quiet import quiet_optuna
from lrsearch.core.errors import StudyError
from lrsearch.core.records import Objective


def build_pruner(setting: Any, rungs: int, base: Path) -> pruners.BasePruner | None:
    """The pruner that a study names, with defaults that suit a few siblings and a few rungs."""
    key = ("search", "pruner")
    eager = {"n_startup_trials": 2}
    halving = {"min_resource": 1, "reduction_factor": 2}
    named: dict[str, tuple[Any, dict[str, Any]]] = {
        "auto": (pruners.MedianPruner, eager),
        "median": (pruners.MedianPruner, eager),
        "percentile": (pruners.PercentilePruner, eager | {"percentile": 25}),
        "successive_halving": (pruners.SuccessiveHalvingPruner, halving),
        "hyperband": (pruners.HyperbandPruner, halving | {"max_resource": max(1, rungs)}),
        "threshold": (pruners.ThresholdPruner, {}),
        "patient": (
            pruners.PatientPruner,
            {"wrapped_pruner": pruners.MedianPruner(n_startup_trials=2), "patience": 0},
        ),
        "wilcoxon": (pruners.WilcoxonPruner, {}),
        "none": (pruners.NopPruner, {}),
    }
    with quiet_optuna():
        if isinstance(setting, Spec) and setting.name in named:
            kind, defaults = named[setting.name]
            try:
                pruner = imports.call(kind, defaults | setting.arguments, key)
            except StudyError:
                raise
            except (TypeError, ValueError) as error:
                raise StudyError.at(key, str(error)) from None
        else:
            pruner = imports.instantiate(setting, base, key)
    if not isinstance(pruner, pruners.BasePruner):
        raise StudyError.at(key, f"should be an Optuna pruner, not {type(pruner).__name__}")
    return None if isinstance(pruner, pruners.NopPruner) else pruner


class RoundPruner:
    """One round's pruner. Rungs are reported to it as steps 1, 2, ..."""

    def __init__(self, pruner: pruners.BasePruner, objective: Objective, name: str) -> None:
        self._pruner = copy.deepcopy(pruner)  # halving and Hyperband remember their first study
        self._objective = objective
        self._study = _study(name, "minimize" if objective.direction == "min" else "maximize")
        self._trials: dict[int, optuna.Trial] = {}
        self._leaders: dict[int, Standing] = {}

    def hopeless(self, rung: int, standings: Sequence[Standing]) -> set[int]:
        """The branches to prune among `standings`, which come best first."""
        with quiet_optuna():
            if isinstance(self._pruner, pruners.WilcoxonPruner):
                return self._paired(rung, standings)
            return self._by_score(rung, standings)

    def _by_score(self, rung: int, standings: Sequence[Standing]) -> set[int]:
        for standing in standings:
            score, id = standing.score, standing.branch.id
            self._study.add_trial(create_trial(value=score, intermediate_values={rung: score}))
            if id not in self._trials:
                self._trials[id] = self._study.ask()
            self._trials[id].report(score, rung)
        frozen = self._study.get_trials(deepcopy=False)
        asking = {s.branch.id: frozen[self._trials[s.branch.id].number] for s in standings}
        if isinstance(self._pruner, pruners.SuccessiveHalvingPruner | pruners.HyperbandPruner):
            for trial in asking.values():  # everyone arrives before anyone's answer counts
                self._pruner.prune(self._study, trial)
        return {id for id, trial in asking.items() if self._pruner.prune(self._study, trial)}

    def _paired(self, rung: int, standings: Sequence[Standing]) -> set[int]:
        def as_trial(standing: Standing) -> optuna.trial.FrozenTrial:
            return create_trial(value=0, intermediate_values=dict(enumerate(standing.batch_losses)))

        rivals = [standings[0], self._leaders.get(rung, standings[0])]
        leader = self._leaders[rung] = min(rivals, key=lambda s: self._objective.badness(s.score))
        study = _study("paired", "minimize")
        study.add_trial(as_trial(leader))
        behind = [standing for standing in standings if standing is not leader]
        return {s.branch.id for s in behind if self._pruner.prune(study, as_trial(s))}


def _study(name: str, direction: Any) -> optuna.Study:
    with quiet_optuna():
        sampler = optuna.samplers.RandomSampler(seed=0)
        return optuna.create_study(study_name=name, direction=direction, sampler=sampler)
