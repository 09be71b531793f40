"""Lending the caller's own objects to a framework's loop, and putting them back as they were.

The loop trains the originals. So the model is on the device once, and code that reaches it through
a global variable or a closure reaches the branch that is being trained.
"""

import sys
from collections import deque
from collections.abc import Iterable, Mapping
from threading import Lock, RLock
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, Dataset

from lrsearch.core.errors import InputError
from lrsearch.training.framework_task import LARGE, host_copy
from lrsearch.training.state import has_attributes, refill

_LOCKS = {type(Lock()), type(RLock())}
_LONGEST = 10_000
"""The items of longer lists and dicts are taken for data, which training does not change."""
_STRIDE = 101


class Backup:
    """The contents of all containers, objects and tensors that can be reached from `roots`.

    Of `data`, and of data sets and loaders, only the attributes are kept. An object that holds a
    lock is left alone unless it is a root, since another thread may be using it.
    """

    def __init__(self, roots: Iterable[Any], data: Iterable[Any] = ()) -> None:
        self._containers: list[tuple[Any, Any]] = []
        self._tensors: list[tuple[Tensor, Tensor, Tensor, bool, Tensor | None]] = []
        self._arrays: list[tuple[Any, Any]] = []
        queue, self._data = deque(roots), {id(each) for each in data}
        self._roots, seen = {id(each) for each in queue}, dict[int, Any]()
        while queue:
            if id(value := queue.popleft()) not in seen:
                seen[id(value)] = value
                queue += self._remember(value)
        names = {type(each).__module__ for each in seen.values() if id(each) in self._roots}
        self._variables = {name: _numbers_in(name) for name in names & sys.modules.keys()}
        self._values = {id(entry[0]): entry[2] for entry in self._tensors}

    def is_unchanged(self, tensor: Tensor) -> bool:
        return id(tensor) in self._values and looks_equal(tensor, self._values[id(tensor)])

    def changed_variables(self) -> dict[str, dict[str, Any]]:
        """The global numbers of the roots' Python modules that have other values by now."""
        return {
            module: {k: v for k, v in _numbers_in(module).items() if k in own and v != own[k]}
            for module, own in self._variables.items()
        }

    def set_variables(self, changed: Mapping[str, Mapping[str, Any]]) -> None:
        for module, own in self._variables.items():
            wanted = {k: changed.get(module, {}).get(k, value) for k, value in own.items()}
            vars(sys.modules[module]).update(wanted)

    def restore(self, is_last: bool = True) -> None:
        """Large frozen tensors are compared in full only the last time."""
        self.set_variables({})
        for container, contents in self._containers:
            if isinstance(container, dict):
                refill(container, contents)
            else:
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(contents)
        for array, values in self._arrays:
            np.copyto(array, values)
        for tensor, data, values, requires_grad, grad in self._tensors:
            is_sampled = not (is_last or requires_grad)
            if not (looks_equal(data, values) if is_sampled else torch.equal(data.cpu(), values)):
                data.copy_(values)
            tensor.grad = None
            tensor.data, tensor.requires_grad, tensor.grad = data, requires_grad, grad

    def _remember(self, value: Any) -> list[Any]:
        """Take note of one object, and give those that it refers to."""
        if id(value) in self._data or isinstance(value, Dataset | DataLoader):
            if attributes := getattr(value, "__dict__", None):
                self._containers.append((attributes, dict(attributes)))
            return [value.dataset] if isinstance(value, DataLoader) else []
        if isinstance(value, Tensor):
            return self._remember_tensor(value)
        if type(value) is np.ndarray and value.flags.writeable and value.size < LARGE:
            self._arrays.append((value, value.copy()))
        inner: list[Any] = []
        if isinstance(value, dict) and type(value).__getitem__ is dict.__getitem__:  # not lazy
            self._containers.append((value, dict(value)))
            inner += value.values()
        elif type(value) in (list, set, deque, tuple):
            if type(value) is not tuple:
                self._containers.append((value, list(value)))
            inner += value
        if has_attributes(value) and (
            id(value) in self._roots or _LOCKS.isdisjoint(map(type, vars(value).values()))
        ):
            inner.append(vars(value))
        return inner if len(inner) <= _LONGEST else []

    def _remember_tensor(self, tensor: Tensor) -> list[Any]:
        if is_lazy(tensor):  # it becomes an ordinary parameter in place, which cannot be undone
            raise InputError(
                "The model has lazy layers without weights yet. Run one batch through it first."
            )
        if tensor.is_leaf and tensor.layout == torch.strided and not tensor.is_meta:
            state = tensor.data, host_copy(tensor), tensor.requires_grad, tensor.grad
            self._tensors.append((tensor, *state))
        return [vars(tensor)]


def _numbers_in(module: str) -> dict[str, Any]:
    variables = vars(sys.modules[module]).items()
    return {name: value for name, value in variables if type(value) in (int, float, bool)}


def looks_equal(one: Tensor, other: Tensor) -> bool:
    """Whether two tensors are equal. Of large ones, this reads only evenly spread samples."""
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    stride = _STRIDE if one.numel() >= LARGE else 1
    return torch.equal(*(each.data.reshape(-1)[::stride].cpu() for each in (one, other)))


@torch.no_grad()
def load_where_it_fits(own: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    """Frozen weights that are right already stay unwritten, and so keep sharing their memory."""
    for name in own.keys() & wanted.keys():
        tensor, value = own[name], wanted[name]
        fits = isinstance(tensor, Tensor) and tensor.shape == value.shape
        if fits and not looks_equal(tensor, value):
            tensor.copy_(value)
