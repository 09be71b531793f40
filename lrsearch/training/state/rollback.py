"""Undoing whatever a trial run of the user's code changed, in its objects and its variables."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from functools import partial
from itertools import filterfalse
from operator import length_hint
from threading import Lock, RLock
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from lrsearch.training.randomness import GENERATORS, generator_state, set_generator_state
from lrsearch.training.state.optimizer_state import refill
from lrsearch.training.state.user_code import closure_cells, global_names, has_attributes, is_known

_ATOMS = (bool, int, float, str, bytes, type(None))
_ITERATORS = tuple(type(iter(items)) for items in (range(1), [0], (0,)))
_LOCKS = {type(Lock()), type(RLock())}
_LONGEST = 2000
"""The items of longer lists and dicts are taken for data, which training does not change."""
_OTHER_BYTES = 64 * 2**20
"""How much is kept of tensors and arrays that are not `essential`."""


class Rollback:
    """Remembers all that can be reached from `roots`, through attributes and through functions.

    An object that holds a lock is left alone, since another thread may be using it.
    """

    def __init__(self, roots: Mapping[str, Any], essential: list[Tensor]) -> None:
        self._undo: list[tuple[Callable[[], list[str]], Callable[[], Any]]] = []
        self._generators: list[tuple[Any, Any]] = []
        self._integers: list[tuple[Any, Any, int]] = []
        self._classes: dict[type, list[tuple[str, Any]]] = {}
        self._essential, self._room = {id(tensor) for tensor in essential}, _OTHER_BYTES
        queue, seen = deque(roots.items()), dict[int, Any]()
        while queue:
            name, value = queue.popleft()
            if type(value) not in _ATOMS and id(value) not in seen:
                seen[id(value)] = value
                queue += self._remember(name, value)

    def changes(self) -> list[str]:
        """The names of what has changed, random generators apart."""
        return [name for find_changes, _ in self._undo for name in find_changes()]

    def counters(self) -> list[tuple[Callable[[int], Any], int]]:
        """The integers that have grown: how to set each one, and the value that it started at."""
        now = ((read(), write, saved) for read, write, saved in self._integers)
        return [(write, saved) for n, write, saved in now if type(n) is int and n > saved]

    def restore(self) -> None:
        for find_changes, undo in self._undo:
            if find_changes():
                undo()
        self.restore_generators()

    def restore_generators(self) -> None:
        for generator, state in self._generators:
            set_generator_state(generator, state)

    def _remember(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        """Take note of one object, and give those that it refers to."""
        if isinstance(value, Tensor | np.ndarray):
            self._array(name, value)
        elif isinstance(value, GENERATORS):
            self._generators.append((value, generator_state(value)))
        elif isinstance(value, dict) and type(value).__getitem__ is dict.__getitem__:  # not lazy
            yield from self._table(value, lambda key: _item_name(name, key))
        elif isinstance(value, list | set | deque | tuple):
            yield from self._sequence(name, value)
        elif isinstance(value, FunctionType):
            yield from self._function(value)
        elif isinstance(value, MethodType):
            yield from ((name, value.__func__), (name, value.__self__))
        elif isinstance(value, partial):
            yield name, (value.func, value.args, value.keywords)
        elif isinstance(value, type) and not is_known(value):
            # The methods of a class that is only named would lead through a whole library.
            yield from (pair for pair in self._class(value) if not callable(pair[1]))
        elif has_attributes(value) and _LOCKS.isdisjoint(map(type, vars(value).values())):
            yield from self._table(vars(value), lambda key: f"{name}.{key}")
            kinds = filterfalse(is_known, type(value).__mro__)
            yield from (pair for kind in kinds for pair in self._class(kind))

    def _class(self, kind: type) -> list[tuple[str, Any]]:
        """Take note of a class's variables, and give them and its methods."""
        if kind not in self._classes:
            keys = [key for key in vars(kind) if key == "__call__" or key[:2] != "__"]
            self._classes[kind] = [
                self._variable(
                    f"{kind.__name__}.{key}",
                    partial(vars(kind).get, key),
                    partial(setattr, kind, key),
                )
                for key in keys
            ]
        return self._classes[kind]

    def _array(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor) and (is_lazy(value) or value.layout != torch.strided):
            return
        if id(value) not in self._essential:
            if value.nbytes > self._room:
                return
            self._room -= value.nbytes
        if isinstance(value, np.ndarray):
            before = value.copy()
            self._note(name, lambda: value.tobytes() == before.tobytes(), np.copyto, value, before)
            return
        saved = value.detach().to("cpu", copy=True)
        self._note(name, lambda: _has_values(value, saved), lambda: value.data.copy_(saved))
        if value.is_leaf and value.requires_grad:
            self._variable(name, lambda: value.grad, partial(setattr, value, "grad"))

    def _table(self, table: dict[Any, Any], name_of: Any) -> Iterator[tuple[str, Any]]:
        saved = dict(table)

        def find_changes() -> list[str]:
            changed = [k for k in saved.keys() & table.keys() if not _is_same(table[k], saved[k])]
            return [name_of(key) for key in (*changed, *(saved.keys() ^ table.keys()))]

        self._undo.append((find_changes, partial(refill, table, saved)))
        if len(saved) <= _LONGEST:
            self._integers += [
                (partial(table.get, key), partial(table.__setitem__, key), item)
                for key, item in saved.items()
                if type(item) is int
            ]
            yield from ((name_of(key), item) for key, item in saved.items())

    def _sequence(self, name: str, items: Any) -> Iterator[tuple[str, Any]]:
        saved = list(items)

        def undo() -> None:
            items.clear()
            (items.update if isinstance(items, set) else items.extend)(saved)

        if not isinstance(items, tuple):
            self._note(
                name, lambda: len(items) == len(saved) and all(map(_is_same, items, saved)), undo
            )
        if type(items) is list and len(saved) == 1 and type(saved[0]) is int:  # steps = [0]
            write = partial(items.__setitem__, 0)
            self._integers.append((lambda: next(iter(items), None), write, saved[0]))
        if len(saved) <= _LONGEST:
            yield from ((f"{name}[{index}]", item) for index, item in enumerate(saved))

    def _function(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        for name, cell in closure_cells(function):
            if not is_known(function):
                read = partial(getattr, cell, "cell_contents", None)
                yield self._variable(name, read, partial(setattr, cell, "cell_contents"))
            elif isinstance(cell.cell_contents, FunctionType):  # torch's decorator
                yield name, cell.cell_contents
        scope = function.__globals__
        for name in global_names(function):
            yield self._variable(
                name, partial(scope.__getitem__, name), partial(scope.__setitem__, name)
            )
        if not is_known(function):
            yield f"a default argument of {function.__name__}", function.__defaults__
            yield from self._table(vars(function), lambda key: f"{function.__name__}.{key}")

    def _variable(self, name: str, read: Any, write: Any) -> tuple[str, Any]:
        saved = read()
        if type(saved) in _ITERATORS:  # one cannot be rewound, so a copy takes its place
            before = copy(saved)
            self._note(
                name,
                lambda: length_hint(read()) == length_hint(before),
                lambda: write(copy(before)),
            )
            return name, None
        if type(saved) is int:
            self._integers.append((read, write, saved))
        self._note(name, lambda: _is_same(read(), saved), write, saved)
        return name, saved

    def _note(self, name: str, is_same: Callable[[], bool], undo: Any, *arguments: Any) -> None:
        self._undo.append((lambda: [] if is_same() else [name], partial(undo, *arguments)))


def _item_name(name: str, key: Any) -> str:
    owner, _, field = name.rpartition(".")
    if field in ("_modules", "_parameters", "_buffers"):
        return f"{owner}.{key}"
    return f"{name}[{key!r}]" if type(key) in _ATOMS else name


def _has_values(tensor: Tensor, saved: Tensor) -> bool:
    now = tensor.detach().cpu()
    return torch.equal(now, saved) or torch.equal(now.nan_to_num(), saved.nan_to_num())


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and type(one) in _ATOMS and one == other)
