"""Copies of a task's objects that train exactly as the originals would."""

import copy
from collections.abc import Collection
from dataclasses import replace
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from lrsearch.task import Task

T = TypeVar("T", bound=Task)

_SET_BY_SCHEDULERS = ("step", "_opt_called")
_MODULE_FIELDS = frozenset(vars(nn.Module()))


def copy_task(task: T, shared: Collection[str] = ()) -> T:
    """Copy the model, optimizer, loss and callbacks. The `shared` parameters are not copied."""
    memo: dict[int, Any] = {id(p): p for name, p in task.model.named_parameters() if name in shared}
    modules = [task.model, *([task.loss] if isinstance(task.loss, nn.Module) else [])]
    for holder in [*(inner for module in modules for inner in module.modules()), *task.callbacks]:
        _allow_copying(holder, memo)
    model, loss, optimizer = copy.deepcopy((task.model, task.loss, task.optimizer), memo)
    vars(optimizer).update(copy.deepcopy(own_attributes(task.optimizer), memo))
    callbacks = copy.deepcopy(task.callbacks, memo)
    return replace(task, model=model, optimizer=optimizer, loss=loss, callbacks=callbacks)


def own_attributes(optimizer: Optimizer) -> dict[str, Any]:
    """What an optimizer's pickle leaves out: a subclass's attributes, and hooks."""
    left_out = vars(optimizer).keys() - optimizer.__getstate__().keys()
    return {name: vars(optimizer)[name] for name in left_out if name not in _SET_BY_SCHEDULERS}


def _allow_copying(holder: Any, memo: dict[int, Any]) -> None:
    """Tell `deepcopy`, through its memo, what to use for attributes that it cannot copy."""
    for name, value in getattr(holder, "__dict__", {}).items():
        if isinstance(value, Tensor) and not value.is_leaf:  # as legacy weight_norm leaves behind
            memo[id(value)] = value.detach().clone()
        elif name not in _MODULE_FIELDS and not isinstance(value, Tensor | nn.Module | Optimizer):
            try:
                copy.deepcopy(value, {id(holder): holder})
            except (TypeError, RuntimeError, copy.Error):  # a lock, a file, a connection
                memo[id(value)] = value
