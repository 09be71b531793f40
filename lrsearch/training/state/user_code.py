"""What a task's objects and functions refer to: attributes, outside variables and hooks.

All code is treated alike, wherever it is installed. Only torch and lrsearch itself are known to
keep no training state outside their modules, optimizers and schedulers.
"""

from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from logging import Logger
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset

STATEFUL = (nn.Module, Optimizer, LRScheduler)
_CODE = (type, ModuleType, FunctionType, MethodType, Enum)
_WITHOUT_STATE = (*_CODE, Logger, Dataset, DataLoader, Tensor, np.ndarray)


def module_of(code: Any) -> str:
    """Where a class or function was defined. `functools.wraps` makes `__module__` untrue."""
    is_function = isinstance(code, FunctionType)
    return str(code.__globals__.get("__name__") if is_function else getattr(code, "__module__", ""))


def is_known(code: FunctionType | type) -> bool:
    """Whether a function or class is part of torch or of lrsearch."""
    return module_of(code).partition(".")[0] in ("torch", "lrsearch")


def has_attributes(value: Any) -> bool:
    """Whether this is an object in whose attributes training could keep state."""
    if isinstance(value, STATEFUL):
        return True
    if isinstance(value, _WITHOUT_STATE) or is_known(type(value)):
        return False
    return isinstance(getattr(value, "__dict__", None), dict)


def closure_cells(function: FunctionType) -> Iterator[tuple[str, CellType]]:
    """The variables of enclosing functions that this one uses, and that have a value."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # an empty cell
            _ = cell.cell_contents
            yield name, cell


def global_names(function: FunctionType) -> list[str]:
    """The global variables that a function may use: all those whose name occurs in it.

    `self.model` names the global `model` too, so a caller must do no harm to one that is unused.
    """
    if is_known(function):
        return []
    return sorted(_names_in(function.__code__) & function.__globals__.keys())


def _names_in(code: CodeType) -> set[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*map(_names_in, inner))


def gradient_hooks(tensor: Tensor) -> tuple[list[Any], list[Any]]:
    """The hooks of `register_hook` and `register_post_accumulate_grad_hook`.

    Copying or pickling a tensor drops them, and torch has no public way to list them.
    """
    before, after = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return list((before or {}).values()), list((after or {}).values())


def register_gradient_hooks(tensor: Any, hooks: tuple[list[Any], list[Any]]) -> None:
    for hook in hooks[0]:
        tensor.register_hook(hook)
    for hook in hooks[1]:
        tensor.register_post_accumulate_grad_hook(hook)
