"""Making a copy's functions refer to the copy.

`deepcopy` leaves functions as they are. So a hook, a replaced `forward` or a loss that uses the
model by name would go on using the caller's model. Here such a function is made anew, with the
same code and with those variables pointing at the copies.
"""

from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

from lrsearch.training.user_code import assigns_globals, closure_cells, global_names

_LONGEST = 2000
"""Longer lists and dicts are taken for data, and are not searched."""


class _Globals(dict[str, Any]):
    """A few global variables of its own. All others are the module's, at their current value."""

    def __init__(self, module: dict[str, Any], own: dict[str, Any]) -> None:
        super().__init__({n: module[n] for n in ("__builtins__", "__name__") if n in module} | own)
        self._module = module

    def __missing__(self, name: str) -> Any:
        return self._module[name]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self._module


class Rebinder:
    """`copies` is the memo of a `deepcopy`. What refers to none of them is returned as it is."""

    def __init__(self, copies: dict[int, Any]) -> None:
        self._copies = copies
        self._done: dict[int, tuple[Any, Any]] = {}

    def __call__(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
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

    def _function(self, function: FunctionType) -> FunctionType:
        code, module = function.__code__, function.__globals__
        cells = self._changed({name: cell.cell_contents for name, cell in closure_cells(function)})
        own = self._changed({name: module[name] for name in global_names(function)})
        if own and assigns_globals(function):  # the module would not see its assignments
            own = {}
        defaults = self(before := (function.__defaults__, function.__kwdefaults__))
        if not (cells or own or defaults is not before):
            return function
        pairs = zip(code.co_freevars, function.__closure__ or (), strict=True)
        closure = tuple(CellType(cells[name]) if name in cells else cell for name, cell in pairs)
        scope = _Globals(module, own) if own else module
        made = FunctionType(code, scope, function.__name__, defaults[0], closure)
        made.__kwdefaults__, made.__qualname__ = defaults[1], function.__qualname__
        vars(made).update(self(vars(function)))
        return made
