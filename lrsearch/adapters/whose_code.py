"""Telling the user's code from libraries', and finding the outside variables of a function."""

import dis
import functools
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from types import CellType, CodeType, FunctionType, SimpleNamespace
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


def is_users(code: FunctionType | type) -> bool:
    """Whether a function or class was written by the user, rather than installed."""
    is_function = isinstance(code, FunctionType)
    return _is_users_module(code.__globals__.get("__name__") if is_function else code.__module__)  # type: ignore[union-attr]


@functools.cache
def _is_users_module(name: str | None) -> bool:
    if name in (None, "__main__") or name not in sys.modules:
        return True
    file = getattr(sys.modules[name], "__file__", None)
    if file is None or name.partition(".")[0] == "lrsearch":
        return False
    return not ("-packages" in file or file.startswith(sysconfig.get_path("stdlib")))


def holds_state(value: Any) -> bool:
    """Whether this object's attributes are training state, unlike those of a logger or a file."""
    if isinstance(value, nn.Module | Optimizer | LRScheduler | SimpleNamespace):
        return True
    is_data = hasattr(type(value), "__getitem__") or hasattr(type(value), "__iter__")
    return is_users(type(value)) and hasattr(value, "__dict__") and not is_data


def closure_cells(function: FunctionType) -> Iterator[tuple[str, CellType]]:
    """The variables of enclosing functions that this one uses, and that have a value."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # an empty cell
            _ = cell.cell_contents
            yield name, cell


def global_names(function: FunctionType) -> list[str]:
    """The global variables that one of the user's functions reads or assigns."""
    names = _globals_in(function.__code__) if is_users(function) else ()
    return sorted({name for _, name in names if name in function.__globals__})


def outside_variables(kind: type) -> dict[str, Any]:
    """The global and enclosed variables that a class's methods use, but for its constructor."""
    found: dict[str, Any] = {}
    for name, method in inspect.getmembers_static(kind, inspect.isfunction):
        if name != "__init__":
            found |= {variable: cell.cell_contents for variable, cell in closure_cells(method)}
            found |= {variable: method.__globals__[variable] for variable in global_names(method)}
    return found


def assigns_globals(function: FunctionType) -> bool:
    return any(operation != "LOAD_GLOBAL" for operation, _ in _globals_in(function.__code__))


@functools.lru_cache(1024)
def _globals_in(code: CodeType) -> frozenset[tuple[str, str]]:
    own = {(i.opname, i.argval) for i in dis.get_instructions(code) if i.opname.endswith("_GLOBAL")}
    return frozenset(own).union(*(_globals_in(c) for c in code.co_consts if type(c) is CodeType))
