"""Reproducible passes over any loader: a pass gives the same batches wherever it is entered."""

import copy
import inspect
import itertools
import signal
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeGuard

import numpy as np
import torch
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
    get_worker_info,
)

from lrsearch.core.errors import InputError
from lrsearch.core.protocols import SeekableLoader
from lrsearch.core.seeds import derive_seed
from lrsearch.training.data.loader_states import LoaderStates
from lrsearch.training.nested import sample_count, to_device
from lrsearch.training.randomness import own_generators, seed_generators, seed_globals

Passes = Callable[[int, int, int], Iterator[Any]]
"""`passes(seed, number, start)`: the batches of pass `number` (from 0), from batch `start` on."""
LOADER_SETTINGS = (
    *("batch_size", "drop_last", "collate_fn", "generator", "pin_memory", "timeout"),
    *("num_workers", "worker_init_fn", "multiprocessing_context", "prefetch_factor"),
    "persistent_workers",
)
"""The arguments of a DataLoader that do not say which samples it gives."""


def passes_over(loader: Iterable[Any], name: str, device: torch.device) -> Passes:
    if inspect.isgenerator(loader) or (
        isinstance(loader, Iterator) and type(loader).__module__ in ("builtins", "itertools")
    ):
        raise InputError(
            f"{name} is a one-shot iterator or generator, which would be empty from the second "
            "epoch on. Give a DataLoader, a list, or an object whose __iter__ starts afresh."
        )
    if not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
        raise InputError(f"{name} should be a loader of batches, not {type(loader).__name__}.")
    if isinstance(loader, SeekableLoader):
        return partial(_sought, loader, device)
    if isinstance(loader, list | tuple):
        return lambda _, __, start: itertools.islice(loader, start, None)
    if is_indexed(loader):
        return _IndexedPasses(loader, device)
    return _StreamedPasses(LoaderStates(loader), device)


def close_passes(passes: Passes) -> None:
    if isinstance(passes, _IndexedPasses) and passes.iterator is not None:
        _stop_workers(passes.iterator)


def _stop_workers(iterator: Any) -> None:
    """torch has no public way: it stops workers only once nothing refers to their iterator."""
    iterator._shutdown_workers()
    for process in iterator._workers:  # one that hangs would ignore torch's SIGTERM too
        process.kill()


def is_indexed(loader: Any) -> TypeGuard[DataLoader[Any]]:
    """Whether this is an ordinary DataLoader, which loads batches by their rows' indices."""
    is_ordinary = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    is_stream = is_ordinary and isinstance(loader.dataset, IterableDataset)
    return is_ordinary and not is_stream and loader.batch_sampler is not None


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def rows_of(loader: Any) -> int | None:
    """The samples in a pass, where the loader tells."""
    if isinstance(loader, list | tuple):
        return sum(map(sample_count, loader))
    if is_indexed(loader) and loader.batch_size:
        return length_of(loader.sampler)
    return length_of(getattr(loader, "rows", None))


def with_batch_size(loader: Any, size: int) -> DataLoader[Any] | None:
    """A loader that differs in its batch size alone. None unless it is a plain DataLoader."""
    if type(loader) is not DataLoader or not loader.batch_size:
        return None
    settings = {name: getattr(loader, name) for name in LOADER_SETTINGS}
    settings["batch_size"] = size
    is_stream = isinstance(loader.dataset, IterableDataset)
    return DataLoader(loader.dataset, sampler=None if is_stream else loader.sampler, **settings)


def has_exact_length(loader: Any) -> bool:
    """Whether `len` can be believed. That of a stream or of a custom sampler is often a guess."""
    if isinstance(loader, list | tuple | SeekableLoader):
        return True
    if not is_indexed(loader) or type(loader).__len__ is not DataLoader.__len__:
        return False
    if hasattr(loader.dataset, "set_epoch"):  # which may change its length
        return False
    samplers = loader.batch_sampler, getattr(loader.batch_sampler, "sampler", ())
    return all(
        isinstance(each, list | tuple | range) or type(each).__module__.startswith("torch.")
        for each in samplers
    )


def may_change(loader: Any, passes: Passes) -> bool:
    """Whether later passes may differ by design: by `set_epoch`, or the loader's own state."""
    states = getattr(passes, "states", None)
    return bool(_with_set_epoch(loader) or (states and not states.is_stateless))


def skim(passes: Passes, seed: int, number: int) -> Iterator[Any]:
    """An item for each batch of a pass, without loading the batches where that can be avoided."""
    if isinstance(passes, _IndexedPasses):
        return passes.requests(seed, number)
    return passes(seed, number, 0)


def _begin_pass(loader: Any, device: torch.device, seed: int, number: int) -> None:
    seed_globals(seed, device)
    seed_generators(own_generators(loader), seed)
    for part in _with_set_epoch(loader):
        part.set_epoch(number)


def _with_set_epoch(loader: Any) -> list[Any]:
    batch_sampler = getattr(loader, "batch_sampler", None)
    parts: list[Any] = [getattr(loader, name, None) for name in ("dataset", "sampler")]
    parts += [loader, batch_sampler, getattr(batch_sampler, "sampler", None)]
    return list({id(part): part for part in parts if hasattr(part, "set_epoch")}.values())


def _seeded(items: Iterable[Any], device: torch.device, seed: int) -> Iterator[Any]:
    """Draw each item under its own seed, so that training's random numbers cannot affect it."""
    iterator = iter(items)
    for index in itertools.count():
        seed_globals(derive_seed(seed, index), device)
        try:
            yield next(iterator)
        except StopIteration:
            return


def _sought(
    loader: SeekableLoader, device: torch.device, seed: int, number: int, start: int
) -> Iterator[Any]:
    getattr(loader, "set_epoch", lambda _: None)(number)
    return loader.iterate(seed, start, device)


@dataclass(frozen=True)
class _StreamedPasses:
    """Any other loader. Batches before `start` are loaded, and thrown away."""

    states: LoaderStates
    device: torch.device

    def __call__(self, seed: int, number: int, start: int) -> Iterator[Any]:
        def batches(loader: Any) -> Iterator[Any]:
            _begin_pass(loader, self.device, seed, number)
            if isinstance(loader, DataLoader) and loader.persistent_workers:
                loader = copy.copy(loader)  # the same workers would keep their old seeds
                vars(loader)["persistent_workers"] = False
            return _seeded(loader, self.device, seed)

        return itertools.islice(self.states.run(number, batches), start, None)


@dataclass(frozen=True)
class _BatchRequest:
    seed: int
    number: int
    indices: Any


class _Fetcher(Dataset[Any]):
    """Loads a whole batch under its request's seed, so it is the same in any process."""

    def __init__(self, loader: DataLoader[Any], device: torch.device) -> None:
        self.dataset, self._collate = loader.dataset, loader.collate_fn
        self._device = None if loader.num_workers else device  # a forked worker cannot use a GPU
        self._worker_init = loader.worker_init_fn
        self._generators = own_generators(loader.dataset)
        self._number: int | None = None

    def __getitem__(self, request: Any) -> Any:
        dataset: Any = self.dataset
        if self._collate is default_collate and (found := _rows(dataset, request.indices)):
            return found
        if request.number != self._number and hasattr(dataset, "set_epoch"):
            dataset.set_epoch(request.number)
        self._number = request.number
        seed_globals(request.seed, self._device)
        seed_generators(self._generators, request.seed)
        if getattr(dataset, "__getitems__", None):
            return self._collate(dataset.__getitems__(request.indices))
        return self._collate([dataset[index] for index in request.indices])

    def start_worker(self, worker: int) -> None:
        for name in ("SIGINT", "SIGTERM", "SIGUSR1"):  # the main process decides when to stop
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), signal.SIG_IGN)
        object.__setattr__(get_worker_info(), "dataset", self.dataset)
        if self._worker_init:
            self._worker_init(worker)


def _rows(dataset: Any, indices: Any) -> list[torch.Tensor] | None:
    """A batch of a TensorDataset in one indexing, rather than row by row."""
    if type(dataset) is Subset:
        return _rows(dataset.dataset, [dataset.indices[index] for index in indices])
    if type(dataset) is not TensorDataset:
        return None
    index = torch.from_numpy(np.array(indices, dtype=np.int64) % len(dataset))
    return [tensor.index_select(0, to_device(index, tensor.device)) for tensor in dataset.tensors]


def _unchanged(batch: Any) -> Any:
    return batch


class _IndexedPasses:
    """A DataLoader over an indexable data set. Batches before `start` are never loaded."""

    def __init__(self, loader: DataLoader[Any], device: torch.device) -> None:
        self._device, self._fetcher = device, _Fetcher(loader, device)
        self.states = LoaderStates(loader, is_stateless=has_exact_length(loader))
        self._requests: Iterator[_BatchRequest] = iter(())
        self._workers = None
        self.iterator: Iterator[Any] | None = None
        if loader.num_workers:
            self._workers = DataLoader(
                self._fetcher,
                sampler=self,
                batch_size=None,
                collate_fn=_unchanged,
                num_workers=loader.num_workers,
                worker_init_fn=self._fetcher.start_worker,
                multiprocessing_context=loader.multiprocessing_context,
                prefetch_factor=loader.prefetch_factor,
                timeout=loader.timeout,
                persistent_workers=True,
                pin_memory=loader.pin_memory and device.type == "cuda",
            )

    def __iter__(self) -> Iterator[_BatchRequest]:
        return self._requests

    def requests(self, seed: int, number: int) -> Iterator[_BatchRequest]:
        def index_lists(loader: Any) -> Iterator[Any]:
            _begin_pass(loader, self._device, seed, number)
            return _seeded(loader.batch_sampler, self._device, seed)

        return (
            _BatchRequest(derive_seed(seed, "load", index), number, indices)
            for index, indices in enumerate(self.states.run(number, index_lists))
        )

    def __call__(self, seed: int, number: int, start: int) -> Iterator[Any]:
        self._requests = itertools.islice(self.requests(seed, number), start, None)
        if self._workers is None:
            return map(self._fetcher.__getitem__, self._requests)
        self.iterator = iter(self._workers)
        return self.iterator
