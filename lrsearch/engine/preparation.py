"""Everything between a valid study and its first step. Whatever can be refused is refused here."""

import os
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from lrsearch.config import imports
from lrsearch.config.resolved import plain
from lrsearch.config.source import StudySource
from lrsearch.config.study import Study
from lrsearch.controller.controller import Controller
from lrsearch.controller.parts import build_parts
from lrsearch.controller.screening import is_worth_screening
from lrsearch.controller.space import Space
from lrsearch.controller.strategies import Strategy, strategy_for
from lrsearch.core.envelope import Envelope
from lrsearch.core.errors import Fault, InputError, StudyError
from lrsearch.core.lineage import Recipe
from lrsearch.core.records import (
    RULES,
    Objective,
    RunInfo,
    Values,
    is_root,
    root_arguments,
)
from lrsearch.core.schedule import Schedule, parse_recipe
from lrsearch.engine.automatic import added_dimensions
from lrsearch.engine.jobs import open_job
from lrsearch.engine.objectives import objectives_for
from lrsearch.engine.timing import clock_for, time_steps
from lrsearch.task import BranchState, Task
from lrsearch.training import inspection
from lrsearch.training.batches import BatchSource
from lrsearch.training.frozen import frozen_in_all
from lrsearch.training.hyperparameters import HyperparameterSetter, optimizer_settings
from lrsearch.training.job import Job
from lrsearch.training.loaders import length_of
from lrsearch.training.metrics import is_stateful
from lrsearch.training.nested import to_host


@dataclass(frozen=True)
class PreparedRun:
    """A run that is ready to start. For each of its `objectives`, the best weights are kept.

    `base` is where the study's relative paths start, and `sample` is one training batch.
    """

    job: Job
    batch_source: BatchSource
    controller: Controller
    info: RunInfo
    objectives: Mapping[str, Objective]
    recipe: Recipe | None
    base: Path
    sample: Any

    @property
    def study(self) -> Study:
        return self.job.study

    def info_for(self, folder: Path) -> RunInfo:
        base = self.base.resolve()
        try:
            relative = [Path(os.path.relpath(base, folder.resolve())).as_posix()]
        except ValueError:  # another drive
            relative = []
        return replace(self.info, study_dirs=(*relative, str(base)))


@contextmanager
def prepare(
    source: StudySource, *, fold: int | None = None, earlier: RunInfo | None = None
) -> Iterator[PreparedRun]:
    """Build the job and its controller. `earlier` is a run that this one continues or replays."""
    study, base, began = source.validate(), source.base, time.monotonic()
    with source.locating(), imports.scope():
        strategy = strategy_for(study.search, earlier.rules if earlier else RULES)
        space = build_parts(strategy, Objective(), base).space  # its faults are quick to find
        recipe, roots = _recipe(study, base), space.roots()
        extension = earlier.extension if earlier else None
        envelope = earlier.clock.envelope if earlier and extension else None
        if recipe:
            first = recipe.segments[0].values
            roots = [root_arguments(first)]
        with open_job(
            source,
            root_arguments(roots[0]),
            fold=fold,
            earlier=earlier,
            envelope=_envelope_of(recipe) if recipe else envelope,
            width=_width(strategy),
        ) as opened:
            job, batch_source, task = opened.job, opened.batch_source, opened.job.task
            study = job.study  # with the settings that the task has brought
            strategy = replace(strategy, settings=study.search)
            objectives = objectives_for(study, opened.columns)
            added = added_dimensions(task, strategy, follows_a_schedule=bool(recipe))
            parts = build_parts(strategy, objectives["best"], base, added)
            space, roots = parts.space, roots if recipe else parts.space.roots()
            timing = None
            if not study.epochs and (seconds := study.search.budget_seconds):
                timing = (earlier and earlier.timing) or time_steps(job, batch_source, roots, began)
                job = replace(job, clock=clock_for(seconds, timing, job.clock))
            starts = [_start(space, job, root, is_first=root is roots[0]) for root in roots]
            if job.variant:
                others = map(job.variant, map(root_arguments, roots[1:]))
                job = replace(job, frozen=frozen_in_all(job, others))
            recipe = recipe and recipe.stretched(job.clock)
            controller = Controller(
                study,
                parts,
                job.clock,
                starts,
                defaults=plain(optimizer_settings(task.optimizer)),
                recipe=recipe,
                timing=timing,
                extension=extension,
                may_screen=_may_screen(job, batch_source, objectives["best"]),
                probe_objective=Objective()
                if "valid_loss" in opened.columns
                else objectives["best"],
            )
            setter = _setter(job, task)
            for candidate in controller.preview():
                _own_values(setter, candidate.values)

            lengths = {
                "steps per epoch": job.clock.steps_per_epoch,
                "validation batches": batch_source.valid_length,
            }
            info = RunInfo(
                name=study.name,
                strategy=study.search.strategy,
                clock=job.clock,
                objective=objectives["best"],
                start=starts[0],
                bounds=space.bounds,
                choices=opened.choices,
                class_to_index=plain(task.class_to_index),
                about=plain(task.about),
                fingerprint=inspection.fingerprint(task, lengths, opened.first_batches),
                fold=fold,
                rules=strategy.rules,
                timing=timing,
                extension=extension,
                is_open_ended=not study.epochs,
                brought=tuple(task.settings),
                uid=uuid.uuid4().hex[:8],
                created=datetime.now().astimezone().isoformat(timespec="seconds"),
            )
            sample = to_host(opened.first_batches["training"])
            yield PreparedRun(job, batch_source, controller, info, objectives, recipe, base, sample)


def _recipe(study: Study, base: Path) -> Recipe | None:
    if (given := study.search.schedule) is None:
        return None
    try:
        if isinstance(given, str | os.PathLike):
            given = Schedule.from_json(base / given)
        return parse_recipe(given.to_dict() if isinstance(given, Schedule) else given)
    except ValueError as error:
        raise StudyError.at(("search", "schedule"), str(error)) from None


def _envelope_of(recipe: Recipe | None) -> Envelope | None:
    """A schedule may leave out its table of factors, which the study's envelope then fills."""
    envelope = recipe and recipe.clock.envelope
    return None if envelope and envelope.shape == "table" and not envelope.table else envelope


def _may_screen(job: Job, batch_source: BatchSource, objective: Objective) -> bool:
    """A callback may read every branch's scores, and a function may fail on part of the data."""
    has_functions = not all(map(is_stateful, job.valid_metrics.values()))
    is_watched = any(getattr(each, "watches_validation", True) for each in job.task.callbacks)
    if is_watched or (has_functions and objective.monitor != "valid_loss"):
        return False
    if job.findings.needs_whole_validation:
        return False
    return is_worth_screening(job.study, job.clock.steps_per_epoch, batch_source.valid_length)


def _width(strategy: Strategy) -> int:
    """About how many branches a round has."""
    search = strategy.settings
    if not strategy.forks or search.budget_runs == 1:
        return 1
    rates = max([len(search.gammas or range(3)), *map(len, search.planned_lrs)])
    return (search.branches or rates + 2 * len(search.dimensions)) * search.beam


def _start(space: Space, job: Job, root: Values, is_first: bool) -> Values:
    """The values that one variant of the task begins from."""
    task = job.task if is_first or not job.variant else job.variant(root_arguments(root))
    if length_of(task.train_loader) != length_of(job.task.train_loader):
        raise InputError(
            "The task's variants have training loaders of different lengths, but branches share "
            "their batches. To search the batch size, search `accumulate`."
        )
    return space.start(_own_values(_setter(job, task), space.movable)) | root


def _setter(job: Job, task: Task) -> HyperparameterSetter:
    return HyperparameterSetter(
        BranchState(task.model, task.optimizer, task.loss), job.applies, job.study.accumulate
    )


def _own_values(setter: HyperparameterSetter, names: Any) -> Values:
    """The task's value for each name. All names that it does not have are refused at once."""
    values: Values = {}
    faults: list[Fault] = []
    for name in (name for name in names if not is_root(name)):
        try:
            values[name] = setter.own_value(name)
        except StudyError as error:
            faults += error.faults
    if faults:
        raise StudyError(*faults)
    return values
