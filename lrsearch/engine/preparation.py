"""Everything between a valid study and its first step. Whatever can be refused is refused here."""

import os
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from lrsearch.config import imports
from lrsearch.config.resolved import plain
from lrsearch.config.source import StudySource
from lrsearch.config.study import Study
from lrsearch.config.variant_keys import why_not_in_mid_run
from lrsearch.controller.controller import Controller
from lrsearch.controller.parts import build_parts
from lrsearch.controller.screening import is_worth_screening
from lrsearch.controller.space import Space
from lrsearch.controller.strategies import Strategy, strategy_for
from lrsearch.core.envelope import Envelope
from lrsearch.core.errors import Fault, StudyError
from lrsearch.core.lineage import Recipe
from lrsearch.core.records import (
    Objective,
    RunInfo,
    Values,
    is_root,
)
from lrsearch.core.schedule import Schedule, parse_recipe
from lrsearch.core.words import listed
from lrsearch.engine.automatic import added_dimensions
from lrsearch.engine.dimension_checks import refuse_ignored, with_limits
from lrsearch.engine.jobs import open_job
from lrsearch.engine.objectives import objectives_for
from lrsearch.engine.tasks import TaskMaker
from lrsearch.engine.timing import clock_for, time_steps
from lrsearch.engine.variants import Survey, distinct_variants, find_root_keys, survey
from lrsearch.execution.ranks.sharding import is_sharded
from lrsearch.task import Task
from lrsearch.training.branches import setter_for
from lrsearch.training.checks import data_fingerprint, frozen_in_all, settings_fingerprint
from lrsearch.training.data import BatchSource
from lrsearch.training.framework_task import FrameworkTask
from lrsearch.training.job import Job
from lrsearch.training.metrics import is_stateful
from lrsearch.training.nested import to_host
from lrsearch.training.optimizers import optimizer_settings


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
        strategy = strategy_for(study.search)
        build_parts(strategy, Objective(), base)  # its faults are quick to find
        if not earlier:
            study.search.refuse_idle_keys()
        recipe, maker = _recipe(study, base), TaskMaker.of(study, base, fold, earlier)
        root_keys = find_root_keys(maker, _options(study, recipe))
        roots = _roots(study, Space(study.search, root_keys=root_keys), recipe)
        extension = earlier.extension if earlier else None
        envelope = earlier.clock.envelope if earlier and extension else None
        open_variant = partial(
            open_job,
            source,
            fold=fold,
            earlier=earlier,
            envelope=_envelope_of(recipe) if recipe else envelope,
            width=_width(strategy, root_keys),
            maker=maker,
        )
        with open_variant(roots[0]) as opened:
            study, task = opened.job.study, opened.job.task  # with the settings that it has brought
            strategy = replace(strategy, settings=with_limits(opened))
            known = earlier.objective if earlier else None
            objectives = objectives_for(study, opened.columns, known)
            added = added_dimensions(task, strategy, bool(recipe), has_variants=len(roots) > 1)
            parts = build_parts(strategy, objectives["best"], base, added, root_keys)
            space, roots = parts.space, _roots(study, parts.space, recipe)
            is_surveyed = space.has_variants and len(roots) > 1
            found = survey(opened, roots, open_variant) if is_surveyed else Survey(opened)
            job, batch_source = found.opened.job, opened.batch_source
            timing = None
            if not study.epochs and (seconds := study.search.budget_seconds):
                timing = (earlier and earlier.timing) or time_steps(job, batch_source, roots, began)
                job = replace(job, clock=clock_for(seconds, timing, job.clock))
            starts = []
            for root in roots:
                own = task if root is roots[0] else job.for_variant(root).task
                starts.append(space.start(_own_values(job, own, space.movable, root)) | root)
                job = job if own is task else replace(job, frozen=frozen_in_all(job, [own]))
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
                variants=found.variants,
                may_screen=_may_screen(job, batch_source, objectives["best"]),
                probe_objective=Objective()
                if "valid_loss" in opened.columns
                else objectives["best"],
            )
            previewed = [candidate.values for candidate in controller.preview()]
            for values in previewed:
                _own_values(job, task, values, {})
            if not (earlier or recipe):
                refuse_ignored(opened, space, [starts[0], *previewed])

            data = data_fingerprint(task, batch_source, opened.job.clock.steps_per_epoch)
            data["steps per epoch"] = job.clock.steps_per_epoch
            data["is a share"] = any(map(is_sharded, (task.train_loader, task.valid_loader)))
            info = RunInfo(
                name=study.name,
                strategy=study.search.strategy,
                clock=job.clock,
                objective=objectives["best"],
                start=starts[0],
                bounds=space.bounds,
                choices=found.opened.choices,
                class_to_index=plain(task.class_to_index),
                about=plain({**task.about, "notes": (*task.about["notes"], *found.notes)}),
                fingerprint=settings_fingerprint(task) | {"data": data} | found.fingerprint,
                fold=fold,
                pretrained=task.pretrained,
                timing=timing,
                extension=extension,
                is_open_ended=not study.epochs,
                brought=tuple(task.settings),
                root_keys=root_keys,
                variants=found.variants,
                borrowed_from=earlier.lender_to(roots[0]) if earlier and recipe else {},
                uid=uuid.uuid4().hex[:8],
                created=datetime.now().astimezone().isoformat(timespec="seconds"),
            )
            sample = to_host(opened.first_batches["training"])
            yield PreparedRun(job, batch_source, controller, info, objectives, recipe, base, sample)


def _options(study: Study, recipe: Recipe | None) -> dict[str, list[Any]]:
    """A few values for each name that might be one of the root."""
    if recipe:
        first, *later = (segment.values for segment in recipe.segments)
        return {n: [v] for n, v in first.items() if all(each.get(n) == v for each in later)}
    space = Space(study.search, root_keys=study.search.dimensions)
    return {name: space.outline(name) for name in study.search.dimensions}


def _roots(study: Study, space: Space, recipe: Recipe | None) -> list[Values]:
    if recipe:
        return [space.variant_of(recipe.segments[0].values)]
    return distinct_variants(study, space.roots())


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
    envelope = recipe.clock.envelope if recipe else None
    return None if envelope and envelope.shape == "table" and not envelope.table else envelope


def _may_screen(job: Job, batch_source: BatchSource, objective: Objective) -> bool:
    """A callback may read every branch's scores, and a function may fail on part of the data."""
    has_functions = not all(map(is_stateful, job.valid_metrics.values()))
    if job.task.callbacks or (has_functions and objective.monitor != "valid_loss"):
        return False
    is_dear = is_worth_screening(job.study, job.clock.steps_per_epoch, batch_source.valid_length)
    if isinstance(job.task, FrameworkTask):
        return is_dear and job.task.valid_subset is not None
    return is_dear and batch_source.subset(job.study.search.rung_data) is not None


def _width(strategy: Strategy, root_keys: Sequence[str]) -> int:
    """About how many branches a round has."""
    search = strategy.settings
    if not strategy.forks or search.budget_runs == 1:
        return 1
    rates = max([len(search.gammas or range(3)), *map(len, search.planned_lrs)])
    movable = search.dimensions.keys() - set(root_keys)
    return (search.branches or rates + 2 * len(movable)) * search.beam


def _own_values(job: Job, task: Task, names: Iterable[str], variant: Values) -> Values:
    """A task's value for each name. All names that it does not have are refused at once."""
    setter, values, faults = setter_for(task, job), {}, list[Fault]()
    for name in (name for name in names if not is_root(name, job.root_keys)):
        try:
            values[name] = setter.own_value(name)
        except StudyError as error:
            which = f" (with {listed(variant)})" if variant else ""
            why = why_not_in_mid_run(job.study, name)
            faults += (replace(f, message=why or f.message + which) for f in error.faults)
    if faults:
        raise StudyError(*faults)
    return values
