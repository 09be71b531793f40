"""What a `*_dataloader` method returns, as one loader that gives what Lightning's loops would."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from lrsearch.adapters.lightning.library import import_from, lightning_bases
from lrsearch.core.errors import InputError
from lrsearch.training.joining import joined
from lrsearch.training.loaders import length_of


class Numbered(NamedTuple):
    """A batch from one of several validation loaders, with its place."""

    batch: Any
    batch_idx: int
    dataloader_idx: int


@dataclass
class FirstBatches:
    """The start of each pass over a loader, as under `limit_train_batches`."""

    loader: Any
    count: int

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.loader, self.count)

    def set_epoch(self, epoch: int) -> None:
        _set_epoch(self.loader, epoch)

    def joined_with(self, valid_loader: Any) -> "FirstBatches":
        is_limited = isinstance(valid_loader, FirstBatches)
        loader = joined(self.loader, valid_loader.loader if is_limited else valid_loader)
        return FirstBatches(loader, self.count)


@dataclass
class Combined:
    """Several loaders as one, in the way of Lightning's `CombinedLoader` for this `mode`."""

    package: str
    iterables: Any
    mode: str

    def __len__(self) -> int:
        lengths = [len(loader) for loader in self.flattened]
        if self.mode == "sequential":
            return sum(lengths)
        return min(lengths) if self.mode == "min_size" else max(lengths)

    def __iter__(self) -> Iterator[Any]:
        for item in self._combined():
            yield Numbered(*item) if self.mode == "sequential" else item[0]

    def set_epoch(self, epoch: int) -> None:
        for loader in self.flattened:
            _set_epoch(loader, epoch)

    @property
    def flattened(self) -> list[Any]:
        return self._combined().flattened

    def _combined(self) -> Any:
        """A new one each time, since it holds the iterators of its pass."""
        return import_from(self.package, "utilities").CombinedLoader(self.iterables, self.mode)


def one_loader(package: str, given: Any, limit: float, split: str) -> Any:
    """`limit` is the Trainer's for this split: a number of batches, or a share of them."""
    mode = "max_size_cycle" if split == "train" else "sequential"
    if "CombinedLoader" in lightning_bases(given):
        given, mode = given.iterables, given._mode  # it has no public name
    if not isinstance(given, list | tuple | Mapping) or _holds_tensors(given):
        return _limited(given, limit, split)
    combined = Combined(package, given, mode)
    if mode != "sequential" and not isinstance(limit, int) and limit == 1:
        return combined
    limited = [_limited(loader, limit, split) for loader in combined.flattened]
    if mode == "sequential":
        return limited[0] if len(limited) == 1 else replace(combined, iterables=limited)
    whole = import_from(package, "utilities").CombinedLoader(given, mode)
    whole.flattened = limited  # this keeps the nesting, which the batches have too
    return replace(combined, iterables=whole.iterables)


def _holds_tensors(value: Any) -> bool:
    """Whether this is a list of batches, rather than of loaders."""
    if isinstance(value, list | tuple | Mapping):
        return any(map(_holds_tensors, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, Tensor)


def _limited(loader: Any, limit: float, split: str) -> Any:
    length = length_of(loader)
    if isinstance(limit, int):
        return loader if length and length <= limit else FirstBatches(loader, limit)
    if limit == 1:
        return loader
    if not (count := int((length or 0) * limit)):
        name = f"limit_{split.removesuffix('id')}_batches"
        raise InputError(f"{name}={limit} leaves no batch. Give a whole number of batches.")
    return FirstBatches(loader, count)


def _set_epoch(loader: Any, epoch: int) -> None:
    batch_sampler = getattr(loader, "batch_sampler", None)
    for part in (loader, getattr(loader, "sampler", None), getattr(batch_sampler, "sampler", None)):
        getattr(part, "set_epoch", lambda _: None)(epoch)


def pass_length(loader: Any, most: int) -> int | None:
    """The batches in a pass. A stream is counted only if there is a `most` that will be used."""
    if length := length_of(loader):
        return length
    return sum(1 for _ in itertools.islice(loader, most)) if most > 0 else None
