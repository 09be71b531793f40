"""Everything between a valid study and its first step. Whatever can be refused is refused here."""

import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import torch

from lrsearch.config import imports
from lrsearch.config.resolved import plain
from lrsearch.config.source import StudySource
from lrsearch.config.study import Study
from lrsearch.controller.controller import Controller
from lrsearch.controller.parts import build_parts
from lrsearch.controller.space import Space
from lrsearch.core.envelope import Clock
from lrsearch.core.errors import Fault, InputError, StudyError
from lrsearch.core.lineage import Recipe
from lrsearch.core.records import ROOT_PREFIX, Choice, Objective, RunInfo, Values, root_arguments
from lrsearch.core.schedule import Schedule, parse_recipe
from lrsearch.engine.envelopes import build_envelope
from lrsearch.engine.objectives import find_columns, objective_for
from lrsearch.engine.tasks import TaskMaker
from lrsearch.task import BranchState, Task
from lrsearch.training import inspection, runtime, tuning
from lrsearch.training.batches import BatchSource
from lrsearch.training.hyperparameters import HyperparameterSetter, optimizer_settings, own_rates
from lrsearch.training.job import Job
from lrsearch.training.loaders import length_of
from lrsearch.training.meter import for_metrics
from lrsearch.training.metrics import build_metrics
from lrsearch.training.nested import cloned, to_host
from lrsearch.training.randomness import preserved_randomness


@dataclass(frozen=True)
class Prepared:
    """A run that is ready to start. `objectives` are what weights are kept by, by label."""

    job: Job
    batch_source: BatchSource
    maker: TaskMaker
    controller: Controller
    info: RunInfo
    objectives: Mapping[str, Objective]
    recipe: Recipe | None
    sample: Any

    @property
    def study(self) -> Study:
        return self.job.study

    def info_for(self, folder: Path) -> RunInfo:
        base = self.maker.base.resolve()
        try:
            relative = [Path(os.path.relpath(base, folder.resolve())).as_posix()]
        except ValueError:  # another drive
            relative = []
        return replace(self.info, study_dirs=(*relative, str(base)))


@contextmanager
def prepare(
    source: StudySource, *, fold: int | None = None, earlier: Mapping[str, Choice] | None = None
) -> Iterator[Prepared]:
    """Build and try the task. `earlier` are the choices of a run that this one continues."""
    study, base = source.validate(), source.base
    with source.locating(), preserved_randomness(), ExitStack() as stack:
        device = runtime.choose_device(study.devices[0] if study.devices else study.device)
        parts = build_parts(study.search, Objective(), base)
        recipe = _recipe(study, base)
        maker = TaskMaker.of(study, base, fold)
        roots = parts.space.roots()
        if recipe:
            first = recipe.segments[0].values
            roots = [{name: first[name] for name in first if name.startswith(ROOT_PREFIX)}]
        task = maker(root_arguments(roots[0]))

        batch_source = BatchSource(task, study.seed, torch.device(device.value), study.valid_steps)
        stack.callback(batch_source.close)
        batches = {
            "training": batch_source.opening(1)[0],
            "validation": cloned(batch_source.first_validation()),
        }
        inspection.materialize(task, batches["validation"])
        steps = study.steps_per_epoch or batch_source.count_training()
        rate = next(rate for rate in own_rates(task.optimizer) if rate)
        envelope = build_envelope(study.search.envelope, study.epochs, steps, rate, base)
        clock = Clock(study.epochs, steps, recipe.clock.envelope if recipe else envelope)

        job = Job(
            study, task, clock, runtime.RuntimeOptions(torch.device(device.value)), _variants(maker)
        )
        job = replace(job, applies=_applies(study, base))
        job, choices = tuning.tune(job, batch_source, device, _width(study), earlier or {})
        stack.enter_context(runtime.configured(job.runtime, study.deterministic))
        output = inspection.first_output(task, job.runtime, batches["validation"])
        job = _with_metrics(job, for_metrics(output, task.postprocess), base)
        job = replace(
            job, frozen=inspection.frozen_parameters(job, batch_source, is_varied=bool(roots[0]))
        )

        columns = find_columns(job, output)
        objective = objective_for(study.monitor, study.direction, columns, ("monitor",))
        objectives = {"best": objective}
        for place, name in enumerate(study.keep_best_of):
            other = objective_for(name, None, columns, ("keep_best_of", place))
            objectives[f"best-{other.monitor}"] = other

        starts = [_start(parts.space, job, root, is_first=root is roots[0]) for root in roots]
        recipe = recipe and recipe.stretched(clock)
        controller = Controller(
            study,
            build_parts(study.search, objective, base),
            clock,
            starts,
            defaults=plain(optimizer_settings(task.optimizer)),
            recipe=recipe,
            probe_objective=Objective() if "valid_loss" in columns else objective,
        )
        setter = _setter(job, task)
        for candidate in controller.preview():
            _own_values(setter, candidate.values)

        lengths = {"steps per epoch": steps, "validation batches": batch_source.valid_length}
        info = RunInfo(
            name=study.name,
            strategy=study.search.strategy,
            clock=clock,
            objective=objective,
            start=starts[0],
            bounds=parts.space.bounds,
            choices=choices,
            class_to_index=plain(task.class_to_index),
            about=plain(task.about),
            fingerprint=inspection.fingerprint(task, lengths, batches),
            fold=fold,
            uid=uuid.uuid4().hex[:8],
            created=datetime.now().astimezone().isoformat(timespec="seconds"),
        )
        sample = to_host(batches["training"])
        yield Prepared(job, batch_source, maker, controller, info, objectives, recipe, sample)


def _recipe(study: Study, base: Path) -> Recipe | None:
    if (given := study.search.schedule) is None:
        return None
    try:
        if isinstance(given, str | os.PathLike):
            given = Schedule.from_json(base / given)
        return parse_recipe(given.to_dict() if isinstance(given, Schedule) else given)
    except ValueError as error:
        raise StudyError.at(("search", "schedule"), str(error)) from None


def _variants(maker: TaskMaker) -> TaskMaker | None:
    return maker if callable(maker.factory) else None


def _applies(study: Study, base: Path) -> dict[str, Any]:
    return {
        name: imports.resolve(dimension.apply, base, ("search", "space", name, "apply"))
        for name, dimension in study.search.dimensions.items()
        if dimension.apply
    }


def _width(study: Study) -> int:
    """About how many branches a round has."""
    search = study.search
    if search.strategy == "fixed" or search.budget_runs == 1:
        return 1
    rates = max([len(search.gammas or range(3)), *map(len, search.planned_lrs)])
    return (search.branches or rates + 2 * len(search.dimensions)) * search.beam


def _with_metrics(job: Job, sample: tuple[Any, Any] | None, base: Path) -> Job:
    study, task = job.study, job.task
    valid = task.metrics if study.metrics is None else study.metrics
    train = next(m for m in (study.train_metrics, task.train_metrics, valid) if m is not None)
    ignored = (
        getattr(task.loss, "ignore_index", None) if task.ignore_index is None else task.ignore_index
    )
    ignored = ignored if sample and getattr(sample[1], "ndim", 0) > 1 else None
    return replace(
        job,
        valid_metrics=build_metrics(valid, sample, ignored, base, ("metrics",)),
        train_metrics=build_metrics(train, sample, ignored, base, ("train_metrics",)),
    )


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
    for name in (name for name in names if not name.startswith(ROOT_PREFIX)):
        try:
            values[name] = setter.own_value(name)
        except StudyError as error:
            faults += error.faults
    if faults:
        raise StudyError(*faults)
    return values
