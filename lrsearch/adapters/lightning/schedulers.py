"""A module's schedulers, which a search sets aside, made anew for `verify`."""

import copy
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lrsearch.adapters.lightning.columns import column_of
from lrsearch.adapters.lightning.optimizers import unpacked
from lrsearch.adapters.lightning.preparation import copy_module
from lrsearch.adapters.lightning.stand_in import Plan, StandInTrainer, attach
from lrsearch.task import Scheduler
from lrsearch.training.randomness import preserved_randomness


def set_aside(module: Any, plan: Plan, number: int, config: Mapping[str, Any]) -> Scheduler:
    """`config` is the module's scheduler with this number."""
    is_plateau = config.get("reduce_on_plateau", isinstance(config["scheduler"], ReduceLROnPlateau))
    monitor = column_of(config["monitor"]) if is_plateau and config.get("monitor") else None
    # Under `max_steps`, the run's epochs may not be Lightning's.
    by_epoch = config.get("interval") != "step" and bool(monitor or plan.options.max_steps < 0)
    make = partial(_made, module, plan, number, by_epoch)
    if by_epoch:
        return Scheduler(
            plan.schedulers[number], make, "epoch", config.get("frequency", 1), monitor
        )
    return Scheduler(plan.schedulers[number], make, monitor=monitor)


def _made(
    module: Any, plan: Plan, number: int, by_epoch: bool, optimizer: Optimizer, updates: int
) -> "_SteppedByModule":
    if updates != (length := plan.length).estimated_stepping_batches:
        epochs = math.ceil(updates / length.updates_per_epoch) or length.max_epochs
        length = replace(length, estimated_stepping_batches=updates, max_epochs=epochs)
    own = copy_module(module)
    attach(own, trainer := StandInTrainer(own, replace(plan, length=length), own.device))
    with preserved_randomness():
        [first], configs = unpacked(trainer.call("configure_optimizers"))
    for group, made in zip(optimizer.param_groups, first.param_groups, strict=False):
        group.update({key: value for key, value in made.items() if key != "params"})
    config = copy.deepcopy(configs[number], {id(first): optimizer, id(own): own})
    return _SteppedByModule(config, trainer, by_epoch)


class _SteppedByModule:
    """Steps a scheduler when Lightning would, and through the module's `lr_scheduler_step`.

    Args:
        by_epoch: Whether `step` is called only when it is due, rather than after each update.
    """

    def __init__(self, config: Mapping[str, Any], trainer: StandInTrainer, by_epoch: bool) -> None:
        self._config, self._trainer, self._by_epoch, self._calls = config, trainer, by_epoch, 0

    def step(self, metric: float | None = None) -> None:
        trainer, length, self._calls = self._trainer, self._trainer.length, self._calls + 1
        every = self._config.get("frequency", 1)
        if is_due := self._by_epoch:
            epoch = self._calls * every - 1
            updates = min((epoch + 1) * length.updates_per_epoch, length.estimated_stepping_batches)
        else:
            epoch, within = divmod((updates := self._calls) - 1, length.updates_per_epoch)
            batches = min(
                (within + 1) * length.accumulate_grad_batches, length.num_training_batches
            )
            if self._config.get("interval") == "step":
                is_due = batches % every == 0
            else:
                is_due = batches == length.num_training_batches and (epoch + 1) % every == 0
        if is_due:
            trainer.current_epoch, trainer.global_step = int(epoch), int(updates)
            trainer.call("lr_scheduler_step", self._config["scheduler"], metric)
