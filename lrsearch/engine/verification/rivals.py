"""The two recipes that `verify` compares: a run's found schedule, and what its user gave."""

import inspect
import zlib
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch.nn.parameter import is_lazy
from torch.optim.lr_scheduler import LRScheduler

from lrsearch.config.resolved import differences, plain
from lrsearch.config.search import SearchSettings
from lrsearch.config.settings import Spec
from lrsearch.config.source import StudySource
from lrsearch.core.envelope import Clock, Envelope
from lrsearch.core.errors import InputError, refusal
from lrsearch.core.protocols import Export
from lrsearch.core.records import OPTIMIZER, ROOT_PREFIX, Values, is_root
from lrsearch.core.schedule import Schedule, Segment
from lrsearch.engine.jobs import TaskMaker, build_envelope, check_same_data, open_stored
from lrsearch.engine.verification.baselines import (
    Baseline,
    as_in_its_loop,
    schedulers_on,
    updates_in,
)
from lrsearch.store.reader import StoredRun
from lrsearch.task import PreparedTask, Scheduler, Task
from lrsearch.training.checks import pass_fingerprint, settings_fingerprint
from lrsearch.training.framework_task import FrameworkTask
from lrsearch.training.optimizers import SchedulerCallback, own_rates
from lrsearch.training.state import copy_task, named_parameters

_USUAL_OPTIMIZER, _USUAL_RATE = "adamw", 1e-3
"""The original recipe under `optimizer: auto`: what a study gets if it names no optimizer."""
_TOLERANCE = 1e-5
CONSTANT = "at a constant rate"


@dataclass(frozen=True)
class Rival:
    """A way to train. `task` is made with the run's own seed, and so has the run's split.

    A task that was given as an object starts from the run's `initial` state, whatever the seed.
    `attached` are the schedulers on the user's own optimizer, and `rates` says in words how the
    rate moves.
    """

    source: StudySource
    maker: TaskMaker
    variant: Values
    task: PreparedTask
    recipe: Schedule
    initial: Export | None = None
    attached: tuple[LRScheduler, ...] = ()
    schedulers: tuple[Scheduler, ...] = ()
    rates: str = CONSTANT
    lacks_scheduler: bool = False
    test_data: str = ""
    patience: int | None = None
    min_delta: float = 0.0

    def scheduling(self, clock: Clock) -> SchedulerCallback:
        """What steps the `schedulers` in a run of this length."""
        updates = updates_in(clock, self.maker.study.accumulate)
        rate = self.recipe.segments[0].values["lr"]
        return SchedulerCallback(self.schedulers, self.task.optimizer, updates, rate)

    def checksum(self) -> int:
        """It differs between recipes or test sets. A scheduler is code, so it is run to tell."""
        clock = self.recipe.clock
        rates = self.scheduling(clock).preview(clock.epochs) if self.schedulers else []
        return zlib.crc32(
            repr((self.recipe, self.variant, self.rates, rates, self.test_data)).encode()
        )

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


def found_and_original(
    stored: StoredRun, source: StudySource, baseline: Baseline
) -> tuple[Rival, Rival]:
    """`source` is the run's study, to be run again."""
    test_data = _checked_task(stored, source)
    found = _found(stored, source)
    return found, replace(_original(stored, source, found, baseline), test_data=test_data)


def _found(stored: StoredRun, source: StudySource) -> Rival:
    recipe = stored.schedule()
    variant = stored.info.variant_of(recipe.segments[0].values)
    segments = (  # the variant is in the task, once that is made
        replace(each, values={k: v for k, v in each.values.items() if k not in variant})
        for each in recipe.segments
    )
    return _rival(source, stored, variant, replace(recipe, segments=tuple(segments)))


def _original(stored: StoredRun, source: StudySource, found: Rival, baseline: Baseline) -> Rival:
    info, search, is_auto = stored.info, stored.study["search"], found.task.chooses_optimizer
    named = plain(baseline.model_extra or {})
    variant = _required_arguments(found.maker, info.variant_of(info.start))
    variant |= {OPTIMIZER: _USUAL_OPTIMIZER} if is_auto else {}
    variant |= {name: value for name, value in named.items() if is_root(name, info.root_keys)}
    rival = _rival(source.with_keywords({"space": None}), stored, variant, found.recipe)
    clock, optimizer = found.recipe.clock, rival.task.optimizer
    rate = _USUAL_RATE if is_auto else next(filter(None, own_rates(optimizer)))
    if baseline.scheduler or baseline.envelope:  # from before another scheduler's warm-up
        rate = optimizer.param_groups[0].get("initial_lr") or rate
    values = {"lr": baseline.lr or rate} | {n: v for n, v in named.items() if n not in variant}
    # Each round ends with a validation, so the same rounds give both the same chances of a best.
    ends = [each.end for each in found.recipe.segments]
    if not info.is_open_ended and ends[-1] < clock.total:
        ends.append(clock.total)
    segments = tuple(Segment(start, end, values) for start, end in pairwise([0, *ends]))
    stopping = {key: search[key] for key in ("patience", "min_delta")}
    flat = Schedule(replace(clock, envelope=Envelope()), segments)
    return _shaped(replace(rival, recipe=flat, **stopping), stored, baseline, clock.envelope)


def _shaped(rival: Rival, stored: StoredRun, baseline: Baseline, searched: Envelope) -> Rival:
    """The rival with the scheduler or envelope that its user named, or else had."""
    clock, task, base = rival.recipe.clock, rival.task, rival.source.base

    def scheduled(*schedulers: Scheduler) -> Rival:
        names = " and ".join(each.description for each in schedulers)
        return replace(rival, schedulers=schedulers, rates=f"scheduled by {names}")

    def under(envelope: Envelope, name: str) -> Rival:
        recipe = replace(rival.recipe, clock=replace(clock, envelope=envelope))
        rates = CONSTANT if envelope.is_flat else f"under a {name} envelope"
        return replace(rival, recipe=recipe, rates=rates)

    if baseline.scheduler:
        return scheduled(baseline.named_scheduler(base, clock.epochs))
    if given := baseline.envelope:
        rate = rival.recipe.segments[0].values["lr"]
        return under(
            build_envelope(given, clock.epochs, clock.steps_per_epoch, rate, base), given.name
        )
    if isinstance(task, FrameworkTask) and task.scheduler and not task.chooses_optimizer:
        own_loop = replace(task, keeps_scheduler=True)
        return replace(rival, task=own_loop, rates=f"scheduled by {task.scheduler}")
    if _has_own_envelope(stored):
        return under(searched, stored.study["search"]["envelope"]["name"])
    if schedulers_on(task.optimizer):  # it was copied with the task, so the task's code holds it
        return replace(rival, rates="with the scheduler that the task's own code holds")
    own = as_in_its_loop(rival.attached, clock, rival.maker.study.accumulate)
    if own and not baseline.lr:
        return scheduled(own)
    had_one = rival.attached or any("initial_lr" in group for group in task.optimizer.param_groups)
    return replace(
        rival,
        rates=f"{CONSTANT} unless a callback sets it" if task.callbacks else CONSTANT,
        lacks_scheduler=bool(had_one) and not baseline.lr,
    )


def _checked_task(stored: StoredRun, source: StudySource) -> str:
    """Refuse a task that is not the run's. Returns what identifies its test data."""
    searched = [name for name in stored.info.start if name.startswith(ROOT_PREFIX)]
    if searched and isinstance(source.data["task"], Task):
        raise InputError(
            f"{stored.folder} searched {searched[0]}, so pass the function that makes the task."
        )
    info = stored.info
    with open_stored(stored, source, "initial") as opened:
        check_same_data(stored, source, opened)
        now = settings_fingerprint(task := opened.job.task)
        batches = () if task.test_loader is None else opened.batch_source.split("test")
        sums = pass_fingerprint(batch for _, batch in batches)
    found = [
        line
        for key, value in now.items()
        if None not in (value, info.fingerprint.get(key))
        for line in differences(info.fingerprint[key], value, key, _TOLERANCE)
    ]
    if found:
        heading = f"{stored.folder} was searched with another task:"
        raise refusal(heading, found, "Give the task as it was; name any change as the baseline.")
    return " ".join(f"{each:.6g}" for each in sums.values())


def _rival(source: StudySource, stored: StoredRun, variant: Values, recipe: Schedule) -> Rival:
    maker = TaskMaker.of(source.validate(), source.base, stored.info.fold, stored.info)
    original = maker.original(variant)
    attached = tuple(schedulers_on(original.optimizer))
    task, initial = replace(maker.copy_of(original), notes=(), about={}), None
    if isinstance(maker.factory, Task):  # its objects may have been trained since, or made anew
        initial, own = stored.export("initial"), task.optimizer.state_dict()
        if len(initial["optimizer"].get("param_groups", ())) != len(task.optimizer.param_groups):
            # `space: auto` had split the groups, so their saved state does not fit.
            initial["optimizer"] = own if initial["optimizer"].get("state") else own | {"state": {}}
    return Rival(source, maker, variant, task, recipe, initial, attached)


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
