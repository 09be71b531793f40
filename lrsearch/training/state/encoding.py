"""Any attribute's value as plain data that a checkpoint can hold, and back.

An encoded value is a number, text or None, or a tuple whose first item says what it stands for.
Decoding changes lists, dicts and objects in place, so whatever else refers to them stays right.
What cannot be encoded, such as a function or an open file, is "opaque" and is left as it is. So is
an object that all branches share, because it cannot be copied.
"""

import copy
import pkgutil
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cached_property
from types import SimpleNamespace
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor, nn

from lrsearch.config.secrets import holds_secret
from lrsearch.core.errors import InputError
from lrsearch.training.nested import is_plain
from lrsearch.training.randomness import GENERATORS, generator_state, set_generator_state
from lrsearch.training.state.optimizer_state import refill
from lrsearch.training.state.user_code import STATEFUL, has_attributes

OPAQUE = ("opaque",)
_ATOMS = frozenset({bool, int, float, str, type(None)})
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "deque": deque}
_DICTS = (dict, OrderedDict, defaultdict, Counter)
_IN_PLACE = ("opaque", "object", "generator", "plain entries")
_DEEPEST = 12
_TRIED = {True: WeakValueDictionary[int, Any](), False: WeakValueDictionary[int, Any]()}
"""The objects that could be copied and those that could not, by id. A tokenizer is slow to try."""
_CLASSES = WeakValueDictionary[str, type]()
"""The classes of the objects encoded so far. One defined in a function has no other way to it."""


def _is_branchs_own(value: Any, known: Collection[Any] = ()) -> bool:
    """Whether each branch has its own copy of this object, which makes its attributes state.

    The `known` objects that it may refer to are not copied in the attempt.
    """
    if isinstance(value, STATEFUL) or id(value) in _TRIED[True]:
        return True
    if id(value) in _TRIED[False] or not has_attributes(value):
        return False
    try:
        is_own = copy.deepcopy(value, {id(each): each for each in known}) is not value
    except RuntimeError:  # it holds a tensor of the last forward pass
        is_own = True
    except Exception:  # it holds a lock, a file or a connection
        is_own = False
    with suppress(TypeError):  # it takes no weak reference
        _TRIED[is_own][id(value)] = value
    return is_own


class Encoder:
    """`known` are objects that are saved elsewhere; they are encoded by name."""

    def __init__(self, known: Mapping[str, Any], device: torch.device) -> None:
        self._names, self._device = {id(value): name for name, value in known.items()}, device
        self._known, self._open = known, list[int]()
        self._objects: dict[int, tuple[Any, Any]] = {}
        self._lists: dict[int, list[Any]] = {}

    def __call__(self, value: Any) -> Any:
        if type(value) is str and holds_secret(value):
            return OPAQUE
        if type(value) in _ATOMS:
            return ("id", self._names[value]) if value in self._names else value
        if id(value) in self._names:
            return "known", self._names[id(value)]
        if id(value) in self._open or len(self._open) > _DEEPEST:
            return OPAQUE
        self._open.append(id(value))
        try:
            return self._compound(value)
        finally:
            self._open.pop()

    @cached_property
    def _parameters(self) -> dict[Any, str]:
        """The names of the known parameters that train, by their memory."""
        own = ((name, each) for name, each in self._known.items() if type(each) is nn.Parameter)
        return {_memory_of(each): name for name, each in own if each.requires_grad}

    def _compound(self, value: Any) -> Any:
        kind = type(value)
        if kind is nn.Parameter and (name := self._parameters.get(_memory_of(value))):
            return "tied", name  # as `one.data = other.data` leaves them
        if kind in (Tensor, nn.Parameter):
            return "tensor", value, value.is_cpu and self._device.type != "cpu"
        if kind is list and id(value) in self._lists:
            return "list again", [self(item) for item in value]
        if kind is list:
            self._lists[id(value)] = value
        if kind in _SEQUENCES.values():
            return kind.__name__, [self(item) for item in value], getattr(value, "maxlen", None)
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return "named", kind.__name__, list(value._fields), [self(item) for item in value]
        if kind is torch.Size:
            return "size", list(value)
        if kind in _DICTS:
            pairs = [(self(key), self(item)) for key, item in value.items()]
            return OPAQUE if any(_needs_object(key) for key, _ in pairs) else ("dict", pairs)
        if isinstance(value, dict) and kind.__setitem__ is dict.__setitem__:  # Lightning's hparams
            return "plain entries", self({k: v for k, v in value.items() if is_plain((k, v))})
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufc":
            raw = torch.from_numpy(np.array(value).reshape(-1).view(np.uint8))
            return "numpy", raw, value.dtype.str, list(value.shape), kind is np.ndarray
        if isinstance(value, GENERATORS) and kind is not random.SystemRandom:
            return "generator", self(generator_state(value))
        if id(value) not in self._objects:  # each layer of a transformer holds the one config
            is_own = _is_branchs_own(value, self._known.values())
            _CLASSES[name := f"{kind.__module__}:{kind.__qualname__}"] = kind
            encoded = ("object", self.attributes(value), name) if is_own else OPAQUE
            self._objects[id(value)] = value, encoded
        return self._objects[id(value)][1]

    def attributes(self, holder: Any, without: Collection[str] = ()) -> dict[str, Any]:
        items = vars(holder).items()
        return {n: self(v) for n, v in items if not (n in without or n.endswith("_hooks"))}


class Decoder:
    """Where a `name` is given, an object that was made later than `current` is made again.

    Only classes that are loaded already are used for that, and none of their code is run.
    """

    def __init__(self, known: Mapping[str, Any], device: torch.device) -> None:
        self._known, self._device = known, device
        self._tensors: dict[int, Tensor] = {}
        self._reused: dict[int, Any] = {}

    def __call__(self, saved: Any, current: Any = None, name: str | None = None) -> Any:
        """The value to put in the place of `current`, which is reused where it can be."""
        if not isinstance(saved, tuple):
            return saved
        match saved:
            case "known", key:
                return self._known.get(key, current)
            case "id", key:
                return id(self._known[key])
            case "tied", key if isinstance(current, Tensor):
                current.data = self._known[key].data
            case "tied", key:
                return nn.Parameter(self._known[key].data)
            case "tensor", tensor, is_on_host:
                if id(tensor) not in self._tensors:
                    self._tensors[id(tensor)] = self._tensor(tensor, is_on_host, current)
                return self._tensors[id(tensor)]
            case "named", title, fields, items:
                is_alike = list(getattr(current, "_fields", ())) == fields
                make: Any = type(current) if is_alike else namedtuple(title, fields)
                return make(*map(self, items, current if is_alike else [None] * len(items)))
            case "size", sizes:
                return torch.Size(sizes)
            case "dict", pairs:
                target = current if type(current) in _DICTS else {}
                entries = {self(key): item for key, item in pairs}
                return refill(target, self._entries(entries, target, name))
            case "plain entries", entries if isinstance(current, dict):
                current.update(self(entries, dict(current)))
            case "list again", items:
                return self._sequence(list, items, None, current, name)
            case "numpy", raw, dtype, shape, is_array:
                array = raw.numpy().view(dtype).reshape(shape)
                if type(current) is np.ndarray and np.array_equal(current, array):
                    return current
                return array.copy() if is_array else array[()]
            case "generator", state if isinstance(current, GENERATORS):
                set_generator_state(current, self(state, generator_state(current)))
            case "generator", _ if name:
                raise _made_too_late(name)
            case "object", attributes, *_ if has_attributes(current):
                self.attributes(current, attributes, name)
            case "object", attributes, path if name:
                self.attributes(current := _empty_object(path, name), attributes, name)
            case kind, items, longest if kind in _SEQUENCES:
                if type(current) is list and not self._is_first_use(current):
                    current = list(current)
                return self._sequence(_SEQUENCES[kind], items, longest, current, name)
        return current

    def attributes(self, holder: Any, saved: Mapping[str, Any], name: str | None = None) -> None:
        vars(holder).update(self._entries(saved, vars(holder), name))

    def _entries(
        self, saved: Mapping[Any, Any], current: Mapping[Any, Any], name: str | None
    ) -> dict[Any, Any]:
        """An entry that could be neither reused nor made again is left out."""
        entries = {}
        for key, value in saved.items():
            decoded = self(value, current.get(key), name and f"{name}.{key}")
            if decoded is not None or key in current or not _needs_object(value):
                entries[key] = decoded
        return entries

    def _is_first_use(self, current: Any) -> bool:
        """Values that were apart when saved must part again, as a MetricCollection's states do."""
        is_first = id(current) not in self._reused
        self._reused[id(current)] = current
        return is_first

    def _tensor(self, saved: Tensor, is_on_host: bool, current: Any) -> Tensor:
        if not isinstance(current, Tensor):
            return saved.detach().to("cpu" if is_on_host else self._device, copy=True)
        saved = saved.detach().to(current.device)
        is_alike = (current.shape, current.dtype) == (saved.shape, saved.dtype)
        is_dense = current.layout == saved.layout == torch.strided and current.is_leaf
        if is_alike and is_dense and self._is_first_use(current):
            if torch.equal(current, saved):  # it may be a view of a parameter, and must stay one
                return current
            if isinstance(current, nn.Parameter):
                current.data = saved.clone()  # it may have come to be tied to another
                return current
        return saved.clone()

    def _sequence(
        self, kind: Any, saved: list[Any], longest: int | None, current: Any, name: str | None
    ) -> Any:
        old = list(current) if type(current) is kind else []
        if kind is set and any(map(_needs_object, saved)):
            return current
        items = [self(x, old[i] if i < len(old) else None, name) for i, x in enumerate(saved)]
        if type(current) is not kind or kind is tuple:
            return deque(items, longest) if kind is deque else kind(items)
        current.clear()
        (current.update if kind is set else current.extend)(items)
        return current


def _memory_of(tensor: Tensor) -> Any:
    is_dense = tensor.layout == torch.strided
    return (tensor.data_ptr(), tensor.shape, tensor.stride()) if is_dense else id(tensor)


def _empty_object(path: str, name: str) -> Any:
    kind = _CLASSES.get(path)
    if kind is None and path.partition(":")[0] in sys.modules:
        with suppress(AttributeError, ValueError):
            kind = pkgutil.resolve_name(path)
    if isinstance(kind, type) and not issubclass(kind, STATEFUL):
        with suppress(TypeError):  # it is built in, so its attributes may not be all that it holds
            return SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
    raise _made_too_late(name)


def _made_too_late(name: str) -> InputError:
    return InputError(
        f"{name} was created in mid-run, so a fork or a resume cannot make it again. Create it in "
        "__init__ or in a hook at the start of training, such as on_run_start, or give the "
        "callback state_dict and load_state_dict methods."
    )


def _needs_object(saved: Any) -> bool:
    """Whether this can be decoded only into an object that exists already."""
    return isinstance(saved, tuple) and saved[0] in _IN_PLACE
