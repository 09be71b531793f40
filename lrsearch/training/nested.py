"""Walking nested tuples, lists, mappings and dataclasses, such as batches.

torch's pytrees are private, and enter only registered types. A batch may be any mapping or
dataclass of the user's, and registering those would change the caller's process.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

SEQUENCES = (list, tuple)
_ATOMS = (str, bytes, int, float, type(None))


def map_tensors(
    function: Callable[[Tensor], Any],
    tree: Any,
    other: Callable[[Any], Any] = lambda leaf: leaf,
    is_leaf: Callable[[Any], bool] | None = None,
) -> Any:
    """New containers, with `function` applied to each tensor and `other` to unknown objects.

    A list, tuple or dataclass for which `is_leaf` is true goes to `other` whole.
    """
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, SEQUENCES) and not (is_leaf and is_leaf(tree)):
        items = [map_tensors(function, item, other, is_leaf) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, _ATOMS):
        return tree
    if isinstance(tree, Mapping):
        mapped = {key: map_tensors(function, item, other, is_leaf) for key, item in tree.items()}
        if type(tree) is dict or not isinstance(tree, MutableMapping):
            return mapped
        same_kind = copy.copy(tree)
        for key, item in mapped.items():  # not `update`, which transformers' outputs refuse
            same_kind[key] = item
        return same_kind
    if _is_record(tree) and not (is_leaf and is_leaf(tree)):
        return _with_attributes(tree, map_tensors(function, _attributes(tree), other, is_leaf))
    return other(tree)


def _is_record(tree: Any) -> bool:
    return isinstance(tree, SimpleNamespace) or (is_dataclass(tree) and not isinstance(tree, type))


def _attributes(holder: Any) -> dict[str, Any]:
    slots = [name for kind in type(holder).__mro__ for name in vars(kind).get("__slots__", ())]
    names = [*getattr(holder, "__dict__", ()), *(s for s in slots if not s.startswith("__"))]
    return {name: getattr(holder, name) for name in names if hasattr(holder, name)}


def _with_attributes(holder: Any, attributes: Mapping[str, Any]) -> Any:
    """A copy with other attributes. Its class may be frozen, and `__init__` is not run again."""
    twin = copy.copy(holder)
    for name, value in attributes.items():
        object.__setattr__(twin, name, value)
    return twin


def tensors_in(tree: Any) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, (*SEQUENCES, Mapping)):
        for item in tree.values() if isinstance(tree, Mapping) else tree:
            yield from tensors_in(item)
    elif _is_record(tree):
        yield from tensors_in(_attributes(tree))


def leaves_by_path(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf with the indexing that reaches it. This also enters graphs."""
    if isinstance(tree, (*SEQUENCES, Mapping)):
        for key, item in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from leaves_by_path(item, f"{path}[{key!r}]")
    elif _is_record(tree) or hasattr(tree, "num_graphs"):
        for name, item in (_attributes(tree) if _is_record(tree) else tree.to_dict()).items():
            yield from leaves_by_path(item, f"{path}.{name}")
    else:
        yield path, tree


def is_equal(one: Any, other: Any) -> bool:
    """Whether two trees have the same shape and values, on whatever devices."""
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        is_alike = (one.shape, one.dtype) == (other.shape, other.dtype)
        return is_alike and torch.equal(one.to_dense().to(other.device), other.to_dense())
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return is_equal(list(one.items()), list(other.items()))
    if isinstance(one, SEQUENCES) and isinstance(other, SEQUENCES):
        return len(one) == len(other) and all(map(is_equal, one, other))
    return type(one) is type(other) and bool(one == other)


def cloned(tree: Any) -> Any:
    """A deep copy: changing it in place leaves the original alone."""
    return map_tensors(Tensor.clone, tree, copy.deepcopy)


def copied(tree: Any, device: str | None = None) -> Any:
    """A detached copy of the tensors. Those that are one object, as tied weights are, stay so."""
    copies: dict[int, Tensor] = {}

    def once(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = tensor.detach().to(device or tensor.device, copy=True)
        return copies[id(tensor)]

    # NumPy's scalars would keep a checkpoint from loading with `weights_only`.
    return map_tensors(once, tree, lambda x: x.item() if isinstance(x, np.generic) else x)


def to_host(tree: Any) -> Any:
    return copied(tree, "cpu")


def to_device(tree: Any, device: torch.device) -> Any:
    """A batch on `device`; to a GPU it goes from pinned memory, without blocking."""
    if device.type == "cpu":
        return tree

    def moved(tensor: Tensor) -> Tensor:
        if device.type == "mps" and tensor.dtype == torch.float64:
            tensor = tensor.float()
        if device.type == "cuda" and tensor.is_cpu and tensor.layout == torch.strided:
            return tensor.contiguous().pin_memory().to(device, non_blocking=True)
        return tensor.to(device)

    return _moved(tree, device, moved)


def copied_to(batch: Any, device: torch.device) -> Any:
    """A copy of a batch on any device, the CPU included."""
    return _moved(cloned(batch), device, lambda tensor: tensor.to(device))


def _moved(batch: Any, device: torch.device, move: Callable[[Tensor], Tensor]) -> Any:
    def move_object(leaf: Any) -> Any:
        if isinstance(leaf, PackedSequence):  # its batch_sizes must stay on the host
            data, *order = map_tensors(move, [leaf.data, *leaf[2:]])
            return type(leaf)(data, leaf.batch_sizes, *order)
        if _moves_itself(leaf):  # perhaps in place, and then it may return nothing
            moved = (twin := copy.copy(leaf)).to(device)
            return twin if moved is None else moved
        if isinstance(leaf, deque):
            return deque(_moved(list(leaf), device, move), leaf.maxlen)
        own = {name: v for name, v in _attributes(leaf).items() if list(tensors_in(v))}
        return _with_attributes(leaf, _moved(own, device, move)) if own else leaf

    return map_tensors(move, batch, move_object, _moves_itself)


def _moves_itself(batch: Any) -> bool:
    return callable(getattr(batch, "to", None))


def size_in_bytes(tree: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(tree))


def sample_count(batch: Any) -> int:
    """How many samples a batch holds. Unless it says otherwise, its first tensor tells."""
    first = batch[0] if isinstance(batch, SEQUENCES) and batch else batch
    if type(first) is Tensor and first is not batch and type(batch[-1]) is Tensor and first.dim():
        return first.shape[0]  # the usual batch; this runs in every step
    if hasattr(first, "num_graphs"):
        return first.num_graphs
    if isinstance(first, SEQUENCES) and isinstance(labels := batch[-1], Tensor) and labels.dim():
        return len(labels)
    if _is_detection_batch(batch):
        return len(batch[-1])
    return next((len(tensor) for tensor in tensors_in(batch) if tensor.dim()), 1)


def _is_detection_batch(batch: Any) -> bool:
    """Whether this is a list of images with a list of dicts, as torchvision's detectors take."""
    last = batch[-1] if isinstance(batch, SEQUENCES) and batch else None
    return isinstance(last, SEQUENCES) and bool(last) and isinstance(last[0], Mapping)


def holds_samples(items: list[Any] | tuple[Any, ...], count: int) -> bool:
    """Whether a list has an item for each sample, rather than several fields of all of them."""
    are_fields = all(isinstance(i, Tensor) and i.shape[:1] == (count,) for i in items)
    return len(items) == count and not are_fields and not hasattr(items, "_fields")


def is_plain(tree: Any) -> bool:
    """Whether a checkpoint that holds `tree` loads with `weights_only`."""
    if type(tree) in (*SEQUENCES, set):
        return all(map(is_plain, tree))
    if type(tree) is dict:
        return all(map(is_plain, tree.items()))
    return isinstance(tree, Tensor | np.number) or type(tree) in (*_ATOMS, bool)


def resized(batch: Any, size: int) -> Any:
    """A batch of `size` samples, made by repeating those of another."""
    count = sample_count(batch)

    def repeated(tensor: Tensor) -> Tensor:
        if not tensor.dim() or len(tensor) != count:
            return tensor
        return tensor.repeat(-(-size // count), *[1] * (tensor.dim() - 1))[:size]

    if _is_detection_batch(batch):
        return [[part[index % count] for index in range(size)] for part in batch]
    return map_tensors(repeated, batch)
