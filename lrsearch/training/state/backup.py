"""Remembering what the caller's objects hold, to put it back after code has run on them."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from threading import Lock, RLock
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from lrsearch.training.randomness import GENERATORS, generator_state, set_generator_state
from lrsearch.training.state.optimizer_state import refill
from lrsearch.training.state.user_code import has_attributes
from lrsearch.training.state.weights import host_copy, looks_equal

Named = Iterable[tuple[str, Any]]
"""Objects, each with the expression that reaches it, such as `model.layers[0]`."""

_ATOMS = (bool, int, float, str, bytes, type(None))
_LOCKS = {type(Lock()), type(RLock())}
_LONGEST = 10_000
"""The items of longer lists and dicts are taken for data, which training does not change."""


@dataclass(frozen=True)
class _SavedTensor:
    name: str
    tensor: Tensor
    memory: Tensor
    values: Tensor
    requires_grad: bool
    grad: Tensor | None

    def has_changed(self) -> bool:
        now, then = self.tensor.detach().cpu(), self.values
        is_equal = torch.equal(now, then) or torch.equal(now.nan_to_num(), then.nan_to_num())
        return not is_equal or (self.tensor.is_leaf and self.tensor.grad is not self.grad)

    def restore(self, is_quick: bool) -> None:
        tensor, memory = self.tensor, self.memory
        if is_quick and not self.requires_grad:
            is_intact = looks_equal(memory, self.values)
        else:
            is_intact = torch.equal(memory.cpu(), self.values)
        if not is_intact:
            memory.copy_(self.values)
        if tensor.is_leaf:
            tensor.grad = None  # it may be on another device
            tensor.data, tensor.requires_grad, tensor.grad = memory, self.requires_grad, self.grad


class Backup:
    """The contents of all objects, containers, tensors and generators that `roots` lead to.

    An object that holds a lock is left alone unless it is a root, since another thread may be
    using it.
    """

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._roots = {id(each) for each in roots.values()}
        self._tensors: dict[int, _SavedTensor] = {}
        self._arrays: list[tuple[str, Any, Any]] = []
        self._generators: list[tuple[Any, Any]] = []
        self._tables: list[tuple[Callable[[Any], str], dict[Any, Any], dict[Any, Any]]] = []
        self._sequences: list[tuple[str, Any, list[Any]]] = []
        queue, seen = deque(roots.items()), dict[int, Any]()
        while queue:
            name, value = queue.popleft()
            if type(value) not in _ATOMS and id(value) not in seen:
                seen[id(value)] = value
                queue += self._remember(name, value)

    def changes(self) -> list[str]:
        """The names of what has changed, random generators apart."""
        found = [name_of(key) for name_of, now, then in self._tables for key in _changed(now, then)]
        found += [name for name, now, then in self._sequences if not _has_items(now, then)]
        found += [name for name, now, then in self._arrays if now.tobytes() != then.tobytes()]
        return found + [saved.name for saved in self._tensors.values() if saved.has_changed()]

    def is_unchanged(self, tensor: Tensor) -> bool:
        saved = self._tensors.get(id(tensor))
        return saved is not None and looks_equal(tensor, saved.values)

    def restore(self, is_quick: bool = False) -> None:
        """Put it all back. If `is_quick`, large frozen tensors are judged by samples."""
        for _, table, entries in self._tables:
            if _changed(table, entries):
                refill(table, entries)
        for _, sequence, items in self._sequences:
            if not _has_items(sequence, items):
                sequence.clear()
                (sequence.update if isinstance(sequence, set) else sequence.extend)(items)
        for _, array, values in self._arrays:
            if array.tobytes() != values.tobytes():
                np.copyto(array, values)
        for saved in self._tensors.values():
            saved.restore(is_quick)
        self.restore_generators()

    def restore_generators(self) -> None:
        for generator, state in self._generators:
            set_generator_state(generator, state)

    def _has_room_for(self, array: Any) -> bool:
        """Whether to copy this tensor or NumPy array."""
        return True

    def _remember(self, name: str, value: Any) -> Named:
        """Take note of one object, and give those that it refers to."""
        if isinstance(value, GENERATORS):
            self._generators.append((value, generator_state(value)))
        elif isinstance(value, np.ndarray) and self._has_room_for(value):
            self._arrays.append((name, value, value.copy()))
        elif isinstance(value, Tensor):
            self._remember_tensor(name, value)
            yield from self._remember_attributes(name, value)
        elif isinstance(value, dict) and type(value).__getitem__ is dict.__getitem__:  # not lazy
            yield from self._remember_table(value, lambda key: _item_name(name, key))
        elif isinstance(value, list | set | deque | tuple):
            if not isinstance(value, tuple):
                self._sequences.append((name, value, list(value)))
            if len(value) <= _LONGEST:
                yield from ((f"{name}[{index}]", item) for index, item in enumerate(value))
        if self._is_open(value):
            yield from self._remember_attributes(name, value)

    def _is_open(self, value: Any) -> bool:
        if type(value) is OrderedDict or not has_attributes(value):  # each module has a dozen
            return False
        return id(value) in self._roots or _LOCKS.isdisjoint(map(type, vars(value).values()))

    def _remember_tensor(self, name: str, tensor: Tensor) -> None:
        has_values = not (is_lazy(tensor) or tensor.is_meta) and tensor.layout == torch.strided
        if has_values and self._has_room_for(tensor):
            grad = tensor.grad if tensor.is_leaf else None
            self._tensors[id(tensor)] = _SavedTensor(
                name, tensor, tensor.data, host_copy(tensor), tensor.requires_grad, grad
            )

    def _remember_attributes(self, name: str, holder: Any) -> Named:
        return self._remember_table(vars(holder), lambda key: f"{name}.{key}")

    def _remember_table(self, table: dict[Any, Any], name_of: Callable[[Any], str]) -> Named:
        entries = dict(table)
        self._tables.append((name_of, table, entries))
        if len(entries) > _LONGEST:
            return ()
        return ((name_of(key), item) for key, item in entries.items() if type(item) not in _ATOMS)


def is_same(one: Any, other: Any) -> bool:
    """Whether two values are one object, or equal numbers or texts."""
    return one is other or (type(one) is type(other) and type(one) in _ATOMS and one == other)


def _changed(now: Mapping[Any, Any], then: Mapping[Any, Any]) -> list[Any]:
    """The keys that were added, removed or given another value."""
    replaced = [key for key in then if key not in now or not is_same(now[key], then[key])]
    return replaced + [key for key in now if key not in then]


def _has_items(sequence: Any, items: list[Any]) -> bool:
    return len(sequence) == len(items) and all(map(is_same, sequence, items))


def _item_name(name: str, key: Any) -> str:
    owner, _, field = name.rpartition(".")
    if field in ("_modules", "_parameters", "_buffers"):
        return f"{owner}.{key}"
    return f"{name}[{key!r}]" if type(key) in _ATOMS else name
