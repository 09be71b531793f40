"""Copies of a task's objects that train exactly as the originals would."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from lrsearch.core.errors import InputError
from lrsearch.task import Task
from lrsearch.training.device.memory import is_out_of_memory
from lrsearch.training.framework_task import FrameworkTask
from lrsearch.training.state.attributes import MODULE_FIELDS, named_modules, named_parameters
from lrsearch.training.state.optimizer_state import optimizers_in, own_attributes, refill
from lrsearch.training.state.rebinding import Rebinder
from lrsearch.training.state.user_code import gradient_hooks, register_gradient_hooks
from lrsearch.training.state.weights import host_copy

T = TypeVar("T", bound=Task)


def copy_task(
    task: T,
    shared: Mapping[str, nn.Parameter] | None = None,
    replaced: Mapping[int, Any] | None = None,
) -> T:
    """Copy the model, optimizer, loss and callbacks, and point their functions at the copies.

    The model's parameters that are named in `shared` use the memory of those, and are not copied.
    `replaced` gives, by id, what the copy gets in place of some other objects.
    """
    named = dict(task.model.named_parameters(remove_duplicate=False))
    memo: dict[int, Any] = {
        id(named[name]): alias_of(other, named[name].requires_grad)
        for name, other in (shared or {}).items()
    }
    parameters = list(named_parameters(task).values())
    memo |= replaced or {}
    modules, optimizers = named_modules(task).values(), optimizers_in(task.optimizer)
    for parameter in (each for each in parameters if id(each) not in memo):
        _copy_parameter(parameter, memo, to_host=isinstance(task, FrameworkTask))
    for optimizer in optimizers:
        memo[id(optimizer)] = object.__new__(type(optimizer))
    for part in [*modules, *optimizers, *task.callbacks, task.loss]:
        _allow_copying(part, memo, modules)
    model, loss, callbacks = (
        _deep_copy(task, part, memo) for part in ("model", "loss", "callbacks")
    )
    for source, module in zip(task.model.modules(), model.modules(), strict=False):
        if isinstance(module, torch.jit.ScriptModule):  # its own copy's parameters cannot train
            for name, parameter in source.named_parameters(recurse=False):
                setattr(module, name, memo[id(parameter)])
    for optimizer in reversed(optimizers):
        _fill_optimizer(optimizer, memo)

    rebind = Rebinder(memo)
    for holder in [*modules, *optimizers, *task.callbacks]:
        if id(holder) in memo:
            rebind.in_place(vars(memo[id(holder)]))
    for callback in (each for each in task.callbacks if id(each) in memo):
        rebind.methods(memo[id(callback)])
    for parameter in parameters:
        if (own := memo.get(id(parameter))) is not None and type(own) is nn.Parameter:
            vars(own).update(rebind(vars(parameter)))
            if own.requires_grad:
                register_gradient_hooks(own, rebind(gradient_hooks(parameter)))
    functions = {name: rebind(getattr(task, name)) for name in ("step", "eval_step", "postprocess")}
    parts = {"optimizer": memo[id(task.optimizer)], "loss": rebind(loss), "callbacks": callbacks}
    return replace(task, model=model, **parts | functions)


def alias_of(parameter: nn.Parameter, requires_grad: bool = False) -> nn.Parameter:
    """Another parameter over the same memory. One of a special kind can only stand for itself."""
    if type(parameter) is nn.Parameter and parameter.layout == torch.strided:
        return nn.Parameter(parameter.data, requires_grad)
    return parameter


def _deep_copy(task: Task, part: str, memo: dict[int, Any]) -> Any:
    try:
        return copy.deepcopy(getattr(task, part), memo)
    except (TypeError, RuntimeError, copy.Error) as error:
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"Each branch needs its own copy of the {part}, but copy.deepcopy fails: {error}. Keep "
            "what cannot be copied outside of it, or define __deepcopy__."
        ) from error


def _copy_parameter(parameter: nn.Parameter, memo: dict[int, Any], to_host: bool) -> None:
    """A parameter's own `deepcopy` would untie it from other tensors that share its memory.

    A framework trains the original, so its copy only holds values, and takes no room on the device.
    """
    if type(parameter) is nn.Parameter and parameter.layout == torch.strided:
        data = host_copy(parameter) if to_host else copy.deepcopy(parameter.data, memo)
        memo[id(parameter)] = nn.Parameter(data, parameter.requires_grad)


def _fill_optimizer(optimizer: Optimizer, memo: dict[int, Any]) -> None:
    own = vars(memo[id(optimizer)])
    own.update(copy.deepcopy(own_attributes(optimizer), memo))
    for table in own.values():  # some keep their state by id(parameter)
        if isinstance(table, dict) and any(type(key) is int and key in memo for key in table):
            refill(table, {id(memo[k]) if k in memo else k: v for k, v in table.items()})
    inner = optimizers_in(optimizer)[1:2]
    if inner and not any(name.endswith("state_dict_pre_hooks") for name in own):
        # A wrapper that skipped Optimizer.__init__ cannot run torch's versions of these.
        for name in ("state_dict", "load_state_dict"):
            own[name] = getattr(memo[id(inner[0])], name)


def _allow_copying(holder: Any, memo: dict[int, Any], modules: Iterable[nn.Module]) -> None:
    """Tell `deepcopy`, through its memo, what to use for attributes that it cannot copy."""
    for name, value in getattr(holder, "__dict__", {}).items():
        is_torchs = name in MODULE_FIELDS or name in ("state", "param_groups")
        for item in _items(value) if name == "_buffers" or not is_torchs else ():
            if id(item) in memo:
                continue
            if isinstance(item, Dataset | DataLoader):  # no branch needs its own data
                memo[id(item)] = item
            elif isinstance(item, Tensor) and not item.is_leaf:  # as old weight_norm leaves
                memo[id(item)] = item.detach().clone()
            elif not isinstance(item, Tensor | nn.Module | Optimizer | int | float | str | None):
                try:  # it may be a method of the model, which this attempt must not copy
                    copy.deepcopy(item, {id(each): each for each in (holder, *modules)})
                except (TypeError, RuntimeError, copy.Error):  # a lock, a file, a connection
                    memo[id(item)] = item


def _items(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) else [value]
