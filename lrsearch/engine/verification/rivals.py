"""The two recipes that `verify` compares: a run's found schedule, and what its user gave."""

import inspect
from dataclasses import dataclass, replace

import torch
from torch.nn.parameter import is_lazy

from lrsearch.config.base import Spec
from lrsearch.config.resolved import plain
from lrsearch.config.search import SearchSettings, following
from lrsearch.config.source import StudySource
from lrsearch.core.envelope import Envelope
from lrsearch.core.errors import InputError
from lrsearch.core.lineage import Recipe, Segment
from lrsearch.core.records import OPTIMIZER, ROOT_PREFIX, Values
from lrsearch.core.schedule import Schedule
from lrsearch.core.words import counted, listed
from lrsearch.engine.preparation import prepare
from lrsearch.engine.resume_check import task_differences
from lrsearch.engine.tasks import TaskMaker
from lrsearch.store.reader import StoredRun
from lrsearch.task import PreparedTask, Scheduler, Task
from lrsearch.training.copying import copy_task
from lrsearch.training.hyperparameters import optimizer_settings, own_rates
from lrsearch.training.state import load_initial, named_parameters

_USUAL_OPTIMIZER, _USUAL_RATE = "adamw", 1e-3
"""The original recipe under `optimizer: auto`: what a study gets if it names no optimizer."""


@dataclass(frozen=True)
class Rival:
    """A way to train. `task` is made with the run's own seed, and so has the run's split."""

    source: StudySource
    maker: TaskMaker
    variant: Values
    task: PreparedTask
    recipe: Recipe
    schedulers: tuple[Scheduler, ...] = ()
    patience: int | None = None
    min_delta: float = 0.0

    def task_for(self, seed: int) -> PreparedTask:
        """A copy of the task, with the initial weights that it is made with under this seed.

        Only parameters are taken: a function that makes the task may split its data by the seed
        too, and keep statistics of that split in buffers.
        """
        task = copy_task(self.task)
        if isinstance(self.maker.factory, Task):
            return task
        drawn = named_parameters(self.maker.copy_of(self.maker.original(self.variant, seed)))
        own = {name: p for name, p in named_parameters(task).items() if not is_lazy(p)}
        with torch.no_grad():
            for name, parameter in own.items():
                if name in drawn and drawn[name].shape == parameter.shape:
                    parameter.copy_(drawn[name])
        return task


def found_and_original(stored: StoredRun, source: StudySource) -> tuple[Rival, Rival]:
    """`source` is the run's study, to be run again."""
    _check_same_task(stored, source)
    recipe, info = stored.recipe(), stored.info
    maker = TaskMaker.of(source.validate(), source.base, info.fold, info)
    variant = info.variant_of(recipe.segments[0].values)
    segments = (
        replace(each, values={k: v for k, v in each.values.items() if k not in variant})
        for each in recipe.segments
    )
    recipe = replace(recipe, segments=tuple(segments))
    found = Rival(source, maker, variant, _task(maker, variant, stored), recipe)

    source = source.with_keywords({"space": None})
    maker = replace(maker, study=source.validate())
    variant = _required_arguments(maker, info.variant_of(info.start))
    if found.task.chooses_optimizer:
        variant[OPTIMIZER] = _USUAL_OPTIMIZER
    task, search = _task(maker, variant, stored), stored.study["search"]
    rate = _USUAL_RATE if task.chooses_optimizer else next(filter(None, own_rates(task.optimizer)))
    has_envelope = _has_own_envelope(stored) and not task.schedulers
    clock = replace(recipe.clock, envelope=recipe.clock.envelope if has_envelope else Envelope())
    # Each round ends with a validation, so the same rounds give both the same chances of a best.
    ends = [each.end for each in recipe.segments]
    if not info.is_open_ended and ends[-1] < clock.total:
        ends.append(clock.total)
    steady = (
        Segment(start, end, {"lr": rate}) for start, end in zip([0, *ends], ends, strict=False)
    )
    stopping = search["patience"], search["min_delta"]
    recipe = Recipe(clock, tuple(steady))
    return found, Rival(source, maker, variant, task, recipe, task.schedulers, *stopping)


def describe(original: Rival, stored: StoredRun) -> str:
    """The original recipe in words."""
    task, recipe, info = original.task, original.recipe, stored.info
    settings = optimizer_settings(task.optimizer)
    values = {"lr": recipe.segments[0].values["lr"]}
    values |= {name: settings[name] for name in ("momentum", "weight_decay") if settings.get(name)}
    parts = [f"{type(task.optimizer).__name__} ({listed(values)})"]
    if task.chooses_optimizer:
        parts[0] += " in place of auto"
    if original.schedulers:
        parts.append(f"with {' and '.join(each.description for each in original.schedulers)}")
    elif not recipe.clock.envelope.is_flat:
        parts.append(f"under the study's {stored.study['search']['envelope']['name']} envelope")
    else:
        parts.append(f"at a constant rate{' unless a callback sets it' * bool(task.callbacks)}")
        if any("initial_lr" in group for group in task.optimizer.param_groups):
            parts.append("without the scheduler on the optimizer, which lrsearch cannot see")
    epochs = recipe.segments[-1].end / recipe.clock.steps_per_epoch
    length = f"{epochs:.3g} epochs like the found schedule"
    parts.append(f"for {length if info.is_open_ended else counted(recipe.clock.epochs, 'epoch')}")
    if original.patience:
        parts.append(f"or until {counted(original.patience, 'epoch')} bring no new best")
    chosen = {name: value for name, value in original.variant.items() if name != OPTIMIZER}
    if own := [name for name in info.variant_of(info.start) if name not in original.variant]:
        parts.append(f"with {', '.join(own)} as in the study")
    if chosen:
        parts.append(f"with the first choice where the study has no value: {listed(chosen)}")
    return ", ".join(parts)


def _check_same_task(stored: StoredRun, source: StudySource) -> None:
    searched = [name for name in stored.info.start if name.startswith(ROOT_PREFIX)]
    if searched and isinstance(source.data["task"], Task):
        raise InputError(
            f"{stored.folder} searched {searched[0]}, so pass the function that makes the task."
        )
    start = Recipe(stored.clock, (Segment(0, stored.clock.total, stored.info.start),))
    source = source.with_keywords(following(Schedule(start).to_dict()))
    with prepare(source, fold=stored.info.fold, earlier=stored.info) as run:
        if found := task_differences(run, stored):
            heading = f"{stored.folder} was searched with another task, or other data:"
            raise InputError("\n  ".join([heading, *found[:6]]))


def _task(maker: TaskMaker, variant: Values, stored: StoredRun) -> PreparedTask:
    task = maker(variant)
    if isinstance(maker.factory, Task):  # its objects may have been trained since, or made anew
        initial, own = stored.export("initial"), task.optimizer.state_dict()
        groups = initial["optimizer"].get("param_groups", ())
        if task.chooses_optimizer or len(groups) != len(task.optimizer.param_groups):
            initial["optimizer"] = own if initial["optimizer"].get("state") else own | {"state": {}}
        load_initial(task, initial)
    return replace(task, notes=(), about={})


def _required_arguments(maker: TaskMaker, first: Values) -> Values:
    """The searched arguments of a task's function that have no value outside the space."""
    if not callable(maker.factory):
        return {}
    given = maker.study.task.arguments if isinstance(maker.study.task, Spec) else {}
    required = {
        ROOT_PREFIX + name
        for name, parameter in inspect.signature(maker.factory).parameters.items()
        if parameter.default is parameter.empty and name not in given
    }
    return {name: value for name, value in first.items() if name in required}


def _has_own_envelope(stored: StoredRun) -> bool:
    """A stored study has its defaults filled in, and the strategy's envelope is the search's."""
    search = stored.study["search"]
    return search["envelope"] != plain(SearchSettings.model_validate(search["strategy"]).envelope)
