"""Undoing whatever a trial run of the user's code changed, in its objects and its variables."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass
from functools import partial
from operator import length_hint
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor

from lrsearch.training.state.backup import Backup, Named, is_same
from lrsearch.training.state.user_code import closure_cells, global_names, is_known

_ITERATORS = tuple(type(iter(items)) for items in (range(1), [0], (0,)))
_OTHER_BYTES = 64 * 2**20
"""How much is kept of tensors and arrays that are not `essential`."""


@dataclass(frozen=True)
class _Variable:
    """A global, enclosed or class variable. An iterator cannot be rewound, so a copy is saved."""

    name: str
    read: Callable[[], Any]
    write: Callable[[Any], Any]
    saved: Any

    def has_changed(self) -> bool:
        if type(self.saved) in _ITERATORS:
            return length_hint(self.read()) != length_hint(self.saved)
        return not is_same(self.read(), self.saved)


class Rollback(Backup):
    """A backup that also follows functions and classes to the variables that they use."""

    def __init__(self, roots: Mapping[str, Any], essential: list[Tensor]) -> None:
        self._variables: list[_Variable] = []
        self._classes: dict[type, list[tuple[str, Any]]] = {}
        self._essential, self._room = {id(tensor) for tensor in essential}, _OTHER_BYTES
        super().__init__(roots)

    def changes(self) -> list[str]:
        return [each.name for each in self._variables if each.has_changed()] + super().changes()

    def counters(self) -> list[tuple[Callable[[int], Any], int]]:
        """The integers that have grown: how to set each one, and the value that it started at."""
        places = [(each.write, each.saved, each.read()) for each in self._variables]
        for _, table, entries in self._tables:
            places += [(partial(table.__setitem__, k), v, table.get(k)) for k, v in entries.items()]
        for _, own, items in self._sequences:
            if type(own) is list and len(own) == len(items) == 1:  # steps = [0]
                places.append((partial(own.__setitem__, 0), items[0], own[0]))
        return [
            (write, start)
            for write, start, now in places
            if type(start) is type(now) is int and now > start
        ]

    def restore(self, is_quick: bool = False) -> None:
        for each in self._variables:
            if each.has_changed():
                each.write(_kept(each.saved))
        super().restore(is_quick)

    def _has_room_for(self, array: Any) -> bool:
        needed = 0 if id(array) in self._essential else array.nbytes
        if needed > self._room:
            return False
        self._room -= needed
        return True

    def _remember(self, name: str, value: Any) -> Named:
        if isinstance(value, FunctionType):
            yield from self._remember_function(value)
        elif isinstance(value, MethodType):
            yield from ((name, value.__func__), (name, value.__self__))
        elif isinstance(value, partial):
            yield name, (value.func, value.args, value.keywords)
        elif isinstance(value, type):
            # The methods of a class that is only named would lead through a whole library.
            yield from (pair for pair in self._remember_class(value) if not callable(pair[1]))
        else:
            yield from super()._remember(name, value)
            for kind in type(value).__mro__ if self._is_open(value) else ():
                yield from self._remember_class(kind)

    def _remember_class(self, kind: type) -> Named:
        """Take note of a class's variables, and give them and its methods."""
        if kind not in self._classes and not is_known(kind):
            own = vars(kind)
            self._classes[kind] = [
                self._watch(
                    f"{kind.__name__}.{key}", partial(own.get, key), partial(setattr, kind, key)
                )
                for key in own
                if key == "__call__" or not key.startswith("__")
            ]
        return self._classes.get(kind, ())

    def _remember_function(self, function: FunctionType) -> Named:
        cells, scope = closure_cells(function), function.__globals__
        if is_known(function):  # one of torch's decorators may hold a function of the user's
            held = ((name, cell.cell_contents) for name, cell in cells)
            yield from (pair for pair in held if isinstance(pair[1], FunctionType))
            return
        for name, cell in cells:
            read = partial(getattr, cell, "cell_contents", None)
            yield self._watch(name, read, partial(setattr, cell, "cell_contents"))
        for name in global_names(function):
            yield self._watch(name, partial(scope.get, name), partial(scope.__setitem__, name))
        yield f"a default argument of {function.__name__}", function.__defaults__
        yield from self._remember_attributes(function.__name__, function)

    def _watch(self, name: str, read: Any, write: Any) -> tuple[str, Any]:
        self._variables.append(_Variable(name, read, write, _kept(read())))
        return name, read()


def _kept(value: Any) -> Any:
    return copy(value) if type(value) in _ITERATORS else value
