"""What `verify` compares with beside the task's own settings: a baseline, or a user's scheduler."""

import copy
import gc
import inspect
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ConfigDict, ValidationError, model_validator
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lrsearch.config import imports
from lrsearch.config.envelope_settings import EnvelopeSettings
from lrsearch.config.settings import Code, Positive, Settings, faults_of
from lrsearch.core.envelope import Clock
from lrsearch.core.errors import Fault, StudyError
from lrsearch.task import Scheduler


class Baseline(Settings):
    """A recipe that the user names. Any other key is a value, under its name in a space."""

    model_config = ConfigDict(extra="allow")

    lr: Positive | None = None
    envelope: EnvelopeSettings | None = None
    scheduler: Code | None = None
    """`scheduler(optimizer)` or `scheduler(optimizer, total)`: a torch LRScheduler."""
    interval: Literal["step", "epoch"] | None = None
    monitor: str | None = None
    """The history column that a scheduler for plateaus is given."""

    @model_validator(mode="after")
    def _has_one_shape(self) -> Self:
        if self.scheduler and self.envelope:
            raise ValueError("takes an envelope or a scheduler, not both")
        if bool(self.scheduler) != bool(self.interval) or (self.monitor and not self.scheduler):
            raise ValueError("a scheduler goes with the interval that steps it: step or epoch")
        return self

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            faults = (Fault(("baseline", *each.key), each.message) for each in faults_of(error))
            raise StudyError(*faults) from None

    def named_scheduler(self, base: Path, epochs: int) -> Scheduler:
        factory = imports.resolve(self.scheduler, base, ("baseline", "scheduler"))
        parameters = inspect.signature(factory).parameters.values()
        takes_total = sum(each.default is each.empty for each in parameters) > 1

        def make(optimizer: Optimizer, updates: int) -> Any:
            for group in optimizer.param_groups:  # not what an earlier scheduler left there
                group["initial_lr"] = group["lr"]
            total = epochs if self.interval == "epoch" else updates
            scheduler = factory(optimizer, total) if takes_total else factory(optimizer)
            if isinstance(scheduler, ReduceLROnPlateau) != bool(self.monitor):
                message = "is for a ReduceLROnPlateau, which needs it: give one such as valid_loss"
                raise StudyError.at(("baseline", "monitor"), message)
            return scheduler

        description = f"your scheduler, after each {self.interval}"
        return Scheduler(description, make, self.interval or "step", monitor=self.monitor)


def schedulers_on(optimizer: Optimizer) -> list[LRScheduler]:
    """The schedulers that were made for it and still exist. An optimizer does not know them."""
    holders = gc.get_referrers(optimizer)
    if attributes := [each for each in holders if type(each) is dict and "last_epoch" in each]:
        holders += gc.get_referrers(*attributes)
    found = {id(each): each for each in holders if issubclass(type(each), LRScheduler)}
    return [each for each in found.values() if getattr(each, "optimizer", None) is optimizer]


def as_in_its_loop(
    attached: Sequence[LRScheduler], clock: Clock, accumulate: int
) -> Scheduler | None:
    """An unused scheduler whose own length says whether it is stepped by step or by epoch."""
    if len(attached) != 1 or (scheduler := attached[0]).last_epoch != 0:
        return None
    length = getattr(scheduler, "total_steps", getattr(scheduler, "T_max", None))
    if length not in (updates_in(clock, accumulate), clock.epochs):
        return None

    def make(optimizer: Optimizer, _: int) -> LRScheduler:
        for group, rate in zip(optimizer.param_groups, scheduler.get_last_lr(), strict=True):
            group["lr"] = rate
        return copy.deepcopy(scheduler, {id(scheduler.optimizer): optimizer})

    interval: Literal["step", "epoch"] = "epoch" if length == clock.epochs else "step"
    return Scheduler(f"your {type(scheduler).__name__}, after each {interval}", make, interval)


def updates_in(clock: Clock, accumulate: int) -> int:
    """The steps of the optimizer in a whole run."""
    return clock.epochs * math.ceil(clock.steps_per_epoch / accumulate)
