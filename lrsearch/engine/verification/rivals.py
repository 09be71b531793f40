"""The two recipes that `verify` compares: a run's found schedule, and what its user gave."""

import inspect
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch.nn.parameter import is_lazy

from lrsearch.config.base import Spec
from lrsearch.config.resolved import plain
from lrsearch.config.search import SearchSettings, following
from lrsearch.config.source import StudySource
from lrsearch.core.envelope import Envelope
from lrsearch.core.errors import InputError
from lrsearch.core.lineage import Recipe, Segment
from lrsearch.core.protocols import Export
from lrsearch.core.records import OPTIMIZER, ROOT_PREFIX, Values
from lrsearch.core.schedule import Schedule
from lrsearch.engine.preparation import prepare
from lrsearch.engine.resume_check import task_differences
from lrsearch.engine.tasks import TaskMaker
from lrsearch.store.reader import StoredRun
from lrsearch.task import PreparedTask, Scheduler, Task
from lrsearch.training.copying import copy_task
from lrsearch.training.hyperparameters import own_rates
from lrsearch.training.state import named_parameters

_USUAL_OPTIMIZER, _USUAL_RATE = "adamw", 1e-3
"""The original recipe under `optimizer: auto`: what a study gets if it names no optimizer."""
_MOST_SHOWN = 6


@dataclass(frozen=True)
class Rival:
    """A way to train. `task` is made with the run's own seed, and so has the run's split.

    A task that was given as an object starts from the run's `initial` state, whatever the seed.
    """

    source: StudySource
    maker: TaskMaker
    variant: Values
    task: PreparedTask
    recipe: Recipe
    initial: Export | None = None
    schedulers: tuple[Scheduler, ...] = ()
    patience: int | None = None
    min_delta: float = 0.0

    def task_for(self, seed: int) -> PreparedTask:
        """A copy of the task, with the initial weights that it is made with under this seed.

        Only parameters are taken: a function that makes the task may split its data by the seed
        too, and keep statistics of that split in buffers.
        """
        task = copy_task(self.task)
        if self.initial:
            return task
        drawn = shaped_parameters(self.maker.copy_of(self.maker.original(self.variant, seed)))
        with torch.no_grad():
            for name, parameter in shaped_parameters(task).items():
                if name in drawn and drawn[name].shape == parameter.shape:
                    parameter.copy_(drawn[name])
        return task


def shaped_parameters(task: Task) -> dict[str, torch.Tensor]:
    """Not those of lazy layers, which are drawn only when a run starts."""
    return {name: p for name, p in named_parameters(task).items() if not is_lazy(p)}


def found_and_original(stored: StoredRun, source: StudySource) -> tuple[Rival, Rival]:
    """`source` is the run's study, to be run again."""
    _check_same_task(stored, source)
    found = _found(stored, source)
    return found, _original(stored, source, found)


def _found(stored: StoredRun, source: StudySource) -> Rival:
    recipe = stored.recipe()
    variant = stored.info.variant_of(recipe.segments[0].values)
    segments = (  # the variant is in the task, once that is made
        replace(each, values={k: v for k, v in each.values.items() if k not in variant})
        for each in recipe.segments
    )
    return _rival(source, stored, variant, replace(recipe, segments=tuple(segments)))


def _original(stored: StoredRun, source: StudySource, found: Rival) -> Rival:
    info, search, is_auto = stored.info, stored.study["search"], found.task.chooses_optimizer
    variant = _required_arguments(found.maker, info.variant_of(info.start))
    variant |= {OPTIMIZER: _USUAL_OPTIMIZER} if is_auto else {}
    rival = _rival(source.with_keywords({"space": None}), stored, variant, found.recipe)
    clock, task = found.recipe.clock, rival.task
    if task.schedulers or not _has_own_envelope(stored):
        clock = replace(clock, envelope=Envelope())
    # Each round ends with a validation, so the same rounds give both the same chances of a best.
    ends = [each.end for each in found.recipe.segments]
    if not info.is_open_ended and ends[-1] < clock.total:
        ends.append(clock.total)
    rate = _USUAL_RATE if is_auto else next(filter(None, own_rates(task.optimizer)))
    segments = tuple(Segment(start, end, {"lr": rate}) for start, end in pairwise([0, *ends]))
    stopping = {key: search[key] for key in ("patience", "min_delta")}
    return replace(rival, recipe=Recipe(clock, segments), schedulers=task.schedulers, **stopping)


def _check_same_task(stored: StoredRun, source: StudySource) -> None:
    searched = [name for name in stored.info.start if name.startswith(ROOT_PREFIX)]
    if searched and isinstance(source.data["task"], Task):
        raise InputError(
            f"{stored.folder} searched {searched[0]}, so pass the function that makes the task."
        )
    start = Recipe(stored.clock, (Segment(0, stored.clock.total, stored.info.start),))
    source = source.with_keywords(following(Schedule(start).to_dict()))
    info = replace(stored.info, extension=None)
    with prepare(source, fold=info.fold, earlier=info) as run:
        found = task_differences(run, stored)
    # The first variant stands for the others, but the run counted in steps of its smallest batch.
    of_variants = ("variants", "data.steps per epoch") if info.variants else ()
    if found := [line for line in found if not line.startswith(of_variants)]:
        heading = f"{stored.folder} was searched with another task, or other data:"
        raise InputError("\n  ".join([heading, *found[:_MOST_SHOWN]]))


def _rival(source: StudySource, stored: StoredRun, variant: Values, recipe: Recipe) -> Rival:
    maker = TaskMaker.of(source.validate(), source.base, stored.info.fold, stored.info)
    task, initial = replace(maker(variant), notes=(), about={}), None
    if isinstance(maker.factory, Task):  # its objects may have been trained since, or made anew
        initial, own = stored.export("initial"), task.optimizer.state_dict()
        if len(initial["optimizer"].get("param_groups", ())) != len(task.optimizer.param_groups):
            # `space: auto` had split the groups, so their saved state does not fit.
            initial["optimizer"] = own if initial["optimizer"].get("state") else own | {"state": {}}
    return Rival(source, maker, variant, task, recipe, initial)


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
