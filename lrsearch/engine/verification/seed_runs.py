"""One of the runs of `verify`: a rival trained on one seed, in a folder that resumes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from lrsearch.analysis import summarize
from lrsearch.config.builtin import BuiltinSettings
from lrsearch.config.search import following
from lrsearch.config.source import StudySource
from lrsearch.config.variant_keys import CLIPPING
from lrsearch.core.errors import DivergedError, InputError
from lrsearch.core.protocols import Observer
from lrsearch.core.records import Objective, Scores
from lrsearch.engine.loop import Engine
from lrsearch.engine.origin import New, Resume, origin_in
from lrsearch.engine.plan import plan_run
from lrsearch.engine.setup import TaskSetup
from lrsearch.engine.stopping import Interrupted, Stopper
from lrsearch.engine.verification.jackknife import leave_out_scores
from lrsearch.engine.verification.rivals import Rival
from lrsearch.store.reader import StoredRun
from lrsearch.task import BranchState, Callback, PreparedTask

_IN_THE_TASK = (*BuiltinSettings.model_fields, "callbacks", "step", "eval_step")
_UNUSED = ("keep_epochs", "keep_best_of", "average_best")


class Scored(NamedTuple):
    """The best weights' scores, or None if training diverged, and the jackknife's `parts`."""

    scores: Scores | None = None
    parts: Sequence[float] = ()


def train(
    rival: Rival,
    task: PreparedTask,
    seed: int,
    column: str,
    folder: Path,
    observers: Sequence[Observer],
    stopper: Stopper,
) -> Scored:
    """The `task` is made already, so the seed cannot move its split."""
    data = {k: v for k, v in rival.source.data.items() if k not in (*_IN_THE_TASK, *_UNUSED)}
    data |= {key: rival.variant[key] for key in CLIPPING if key in rival.variant}
    keywords = {"task": task, "seed": seed} | following(rival.recipe.to_dict())
    source = StudySource(data, rival.source.base).with_keywords(keywords)
    origin = origin_in(folder, New(weights=rival.initial))
    with plan_run(source, origin) as plan:
        assert isinstance(plan.setup, TaskSetup)
        setup = _as_given(plan.setup, plan.info.objective, rival)
        if not isinstance(origin, Resume) or origin.run.progress.status != "finished":
            try:
                # The controller still follows the recipe, but the best weights are kept.
                Engine(replace(plan, setup=setup, schedule=None), folder, observers, stopper).run()
            except DivergedError:
                return Scored()
        summary = summarize(stored := StoredRun.read(folder))
        if summary["status"] != "finished":
            raise Interrupted
        if summary["test"] == {}:
            return Scored()
        if column not in (scores := summary["best_scores"] | (summary["test"] or {})):
            raise InputError(f"A recipe has no {column} to be compared by.")
        return Scored(scores, leave_out_scores(setup, stored, column))


def _as_given(setup: TaskSetup, objective: Objective, rival: Rival) -> TaskSetup:
    job, added = setup.job, list[Callback]()
    if rival.schedulers:
        added.append(rival.scheduling(job.clock))
    if rival.patience:
        added.append(_EarlyStopping(objective, rival.patience, rival.min_delta))
    job = replace(job, task=replace(job.task, callbacks=(*job.task.callbacks, *added)))
    return replace(setup, opened=replace(setup.opened, job=job))


class _EarlyStopping(Callback):
    """A run that follows a schedule ignores the study's `patience`."""

    def __init__(self, objective: Objective, patience: int, min_delta: float) -> None:
        self._objective, self._patience, self._min_delta = objective, patience, min_delta
        self._best, self._best_epoch = math.inf, 0

    def on_epoch_end(self, state: BranchState) -> None:
        if (value := state.scores.get(self._objective.monitor)) is None:
            return
        if (badness := self._objective.badness(value)) < self._best - self._min_delta:
            self._best, self._best_epoch = badness, state.epoch
        elif state.epoch - self._best_epoch >= self._patience:
            state.stop()
