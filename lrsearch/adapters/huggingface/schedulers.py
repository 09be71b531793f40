"""The Trainer's scheduler, which a search sets aside and `verify` trains with."""

import copy
from functools import partial
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from lrsearch.adapters.huggingface.template import TrainerTemplate
from lrsearch.task import Scheduler

_WATCH_A_METRIC = ("reduce_lr_on_plateau", "greedy")


def scheduler_of(trainer: Any, template: TrainerTemplate, updates: int, monitor: str) -> Scheduler:
    args, given = template.args, trainer.lr_scheduler
    if given is None or vars(trainer).get("_created_lr_scheduler"):
        description = str(getattr(args.lr_scheduler_type, "value", args.lr_scheduler_type))
        watches, make = description in _WATCH_A_METRIC, partial(_created, template)
        if warmup := args.get_warmup_steps(updates):
            description += f" after {warmup:,} warm-up steps"
    else:
        description, watches = type(given).__name__, isinstance(given, ReduceLROnPlateau)
        groups = [
            {key: value for key, value in group.items() if key != "params"}
            for group in given.optimizer.param_groups
        ]
        make = partial(_moved, _on(given, object()), groups)
    if watches:
        return Scheduler(description, make, "epoch", monitor=monitor)
    return Scheduler(description, make)


def _created(template: TrainerTemplate, optimizer: Optimizer, updates: int) -> Any:
    trainer = template.make(optimizer=optimizer)
    trainer.create_scheduler(num_training_steps=updates)
    return trainer.lr_scheduler


def _moved(scheduler: Any, groups: list[Any], optimizer: Optimizer, updates: int) -> Any:
    """The user's own scheduler, as it was when given, with what it had set in the `groups`."""
    LambdaLR(optimizer, lambda _: 1)  # any scheduler's constructor prepares its optimizer
    for group, settings in zip(optimizer.param_groups, groups, strict=True):
        group.update(settings)
    return _on(scheduler, optimizer)


def _on(scheduler: Any, optimizer: Any) -> Any:
    return copy.deepcopy(scheduler, {id(scheduler.optimizer): optimizer})
