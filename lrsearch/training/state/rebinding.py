"""Making a copy's functions refer to the copy.

`deepcopy` leaves functions as they are. So a hook, a replaced `forward`, a loss or a callback that
uses the model by name would go on using the caller's model. Here such a function is made anew, with
the same code and with those variables pointing at the copies.
"""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from types import CellType, FunctionType, MethodType
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from lrsearch.core.errors import InputError
from lrsearch.training.state.user_code import closure_cells, global_names

_LONGEST = 2000
"""Longer lists and dicts are taken for data, and are not searched."""


class _CallersScheduler:
    """Stands in for a scheduler that would go on setting the rates of the caller's optimizer."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # copying and pickling look for such names
            raise AttributeError(name)
        raise InputError(
            "Each branch trains its own copy of the optimizer, but your code uses a scheduler of "
            "the original. Give it as the envelope, or keep it as an attribute of a callback."
        )


class Rebinder:
    """`copies` is the memo of a `deepcopy`. What refers to none of them is returned as it is."""

    def __init__(self, copies: dict[int, Any]) -> None:
        self._copies = copies
        self._done: dict[int, tuple[Any, Any]] = {}

    def __call__(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, LRScheduler) and id(vars(value).get("optimizer")) in self._copies:
            return _CallersScheduler()
        if not isinstance(value, FunctionType | MethodType | partial | list | tuple | dict):
            return value
        if id(value) not in self._done:
            self._done[id(value)] = value, value  # what a recursive function gets for itself
            self._done[id(value)] = value, self._rebuilt(value)
        return self._done[id(value)][1]

    def in_place(self, container: dict[Any, Any] | list[Any], depth: int = 2) -> None:
        """Rebind the functions among a copy's attributes, and in their lists and dicts."""
        entries = container.items() if isinstance(container, dict) else enumerate(container)
        for key, value in list(entries):
            if isinstance(value, FunctionType | MethodType | partial | tuple):
                if (rebound := self(value)) is not value:
                    container[key] = rebound
            elif isinstance(value, dict | list) and 0 < len(value) <= _LONGEST and depth:
                self.in_place(value, depth - 1)

    def methods(self, copy: Any) -> None:
        """Give an object its own version of each method that names one of the originals."""
        for name, method in inspect.getmembers_static(type(copy), inspect.isfunction):
            is_free = not name.startswith("__") and name not in vars(copy)
            if is_free and (rebound := self(method)) is not method:
                vars(copy)[name] = MethodType(rebound, copy)

    def _rebuilt(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, MethodType):
            parts = self(old := (value.__func__, value.__self__))
            return value if parts is old else MethodType(*parts)
        if isinstance(value, partial):
            parts = self(before := (value.func, value.args, value.keywords))
            return value if parts is before else partial(parts[0], *parts[1], **parts[2])
        if type(value) not in (list, tuple, dict) or len(value) > _LONGEST:
            return value
        if isinstance(value, dict):
            return value | changed if (changed := self._changed(value)) else value
        changed = self._changed(dict(enumerate(value)))
        return type(value)(changed.get(i, x) for i, x in enumerate(value)) if changed else value

    def _changed(self, variables: dict[Any, Any]) -> dict[Any, Any]:
        return {name: new for name, old in variables.items() if (new := self(old)) is not old}

    def _function(self, function: FunctionType) -> Callable[..., Any]:
        code, module, made = function.__code__, function.__globals__, function
        cells = self._changed({name: cell.cell_contents for name, cell in closure_cells(function)})
        defaults = self(before := (function.__defaults__, function.__kwdefaults__))
        if cells or defaults is not before:
            pairs = zip(code.co_freevars, function.__closure__ or (), strict=True)
            closure = tuple(CellType(cells[n]) if n in cells else cell for n, cell in pairs)
            made = FunctionType(code, module, function.__name__, defaults[0], closure)
            made.__kwdefaults__, made.__qualname__ = defaults[1], function.__qualname__
            vars(made).update(self(vars(function)))
        own = self._changed({name: module[name] for name in global_names(function)})
        return _with_globals(made, own) if own else made


def _with_globals(function: FunctionType, own: dict[str, Any]) -> Callable[..., Any]:
    """The function, with `own` in the place of these global variables for as long as it runs.

    It keeps its real module, so that what it assigns to other global variables arrives there.
    """

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        module = function.__globals__
        callers = {name: module[name] for name in own if name in module}
        module.update(own)
        try:
            return function(*arguments, **keywords)
        finally:
            module.update(callers)

    return call
