"""The state that a loader keeps for itself, such as a list that it shuffles or a count of passes.

A search enters the same pass many times, where a plain loop runs each once. So a pass runs on a
copy of the loader as the pass before left it, and the user's own loader stays as it was.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, Sampler

Pass = Callable[[Any], Iterator[Any]]
"""Starts one particular pass on the loader that it is given."""

_KEPT = 4
_ARRAY_BYTES = 64 * 2**20
"""A loader with more in NumPy arrays holds its data in them, and copies share those."""
_SEQUENCES = (list, tuple, deque)


class LoaderStates:
    """The loader as it is at the start of each pass. Copying stops if a pass changes nothing."""

    def __init__(self, loader: Any, is_stateless: bool = False) -> None:
        self._loader, self.is_stateless = loader, is_stateless
        self._recent: dict[int, Any] = {}
        self._finished: list[Pass] = []

    def run(self, number: int, start_pass: Pass) -> Iterator[Any]:
        """The items of a pass. One whose predecessors never ended starts from the last that did."""
        if self.is_stateless:
            return start_pass(self._loader)
        if number and not self._finished:
            return start_pass(self._loader)  # it has no end, so it can only go on where it is
        loader = self._at(min(number, len(self._finished)))
        return self._watched(start_pass(loader), loader, number, start_pass)

    def _at(self, number: int) -> Any:
        known = max((each for each in self._recent if each <= number), default=0)
        loader = _copy_of(self._recent.get(known, self._loader))
        for start_pass in self._finished[known:number]:
            deque(start_pass(loader), maxlen=0)
        return loader

    def _watched(
        self, items: Iterator[Any], loader: Any, number: int, start_pass: Pass
    ) -> Iterator[Any]:
        yield from items
        if number == 0:
            self.is_stateless = _is_same(self._loader, loader, set())
        if number == len(self._finished):
            self._finished.append(start_pass)
        if number < len(self._finished) and not self.is_stateless:
            self._recent[number + 1] = loader
            self._recent = dict([*self._recent.items()][-_KEPT:])


def _copy_of(loader: Any) -> Any:
    """A copy with its own samplers, streams and containers. It shares everything else."""
    sizes: list[int] = []

    def measured(array: np.ndarray) -> np.ndarray:
        sizes.append(array.nbytes)
        return array

    shared = _copied(loader, {}, measured, is_part=True)
    if not sizes or sum(sizes) > _ARRAY_BYTES:
        return shared
    return _copied(loader, {}, np.copy, is_part=True)


def _copied(value: Any, done: dict[int, Any], array: Callable[..., Any], is_part: bool) -> Any:
    if type(value) in (int, float, str):
        return value
    if id(value) in done:
        return done[id(value)]
    copy = value
    if type(value) is np.ndarray:
        copy = array(value)
    elif type(value) is set or (type(value) is deque and value.maxlen):
        copy = value.copy()
    elif type(value) in _SEQUENCES:
        copy = type(value)(_copied(item, done, array, False) for item in value)
    elif isinstance(value, dict) and type(value).__module__ in ("builtins", "collections"):
        copy = done[id(value)] = value.copy()
        for key, item in value.items():
            copy[key] = _copied(item, done, array, False)
    elif (is_part or isinstance(value, DataLoader | Sampler | IterableDataset)) and (
        (blank := _blank(value)) is not None
    ):
        copy = done[id(value)] = blank
        if isinstance(value, DataLoader) and not isinstance(value.dataset, IterableDataset):
            done[id(value.dataset)] = value.dataset
        for name, item in vars(value).items():
            vars(copy)[name] = _copied(item, done, array, name in ("sampler", "batch_sampler"))
    done[id(value)] = copy
    return copy


def _blank(value: Any) -> Any:
    """An object of the same class without attributes. None if its attributes are not all it has."""
    has_slots = any(vars(kind).get("__slots__") for kind in type(value).__mro__)
    # A copy's `__del__` would close the files that it shares.
    if hasattr(value, "__dict__") and not has_slots and not hasattr(type(value), "__del__"):
        with suppress(TypeError):  # its base is built in
            return object.__new__(type(value))
    return None


def _is_same(original: Any, copy: Any, seen: set[int]) -> bool:
    """Whether what `_copy_of` made is still like its original."""
    if original is copy or id(copy) in seen:
        return True
    if type(original) is not type(copy):
        return False
    if isinstance(copy, int | float | str | set):
        return bool(original == copy)
    if type(copy) is np.ndarray:
        return original.shape == copy.shape and original.tobytes() == copy.tobytes()
    if isinstance(copy, dict):
        keys = list(copy)
        return list(original) == keys and all(_is_same(original[k], copy[k], seen) for k in keys)
    if isinstance(copy, _SEQUENCES):
        pairs = zip(original, copy, strict=False)
        return len(original) == len(copy) and all(_is_same(*pair, seen) for pair in pairs)
    seen.add(id(copy))
    return bool(getattr(copy, "__dict__", None)) and _is_same(vars(original), vars(copy), seen)
