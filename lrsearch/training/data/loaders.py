"""Reproducible passes over any loader: a pass gives the same batches wherever it is entered."""

import copy
import inspect
import itertools
import signal
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeGuard

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import DataLoader

from lrsearch.core.errors import InputError
from lrsearch.core.protocols import SeekableLoader
from lrsearch.core.seeds import derive_seed
from lrsearch.training.data.loader_states import LoaderStates
from lrsearch.training.nested import SEQUENCES, sample_count, to_device
from lrsearch.training.randomness import own_generators, seed_generators, seed_globals

_WORKER_SETTINGS = ("num_workers", "multiprocessing_context", "prefetch_factor", "timeout")
LOADER_SETTINGS = (
    *("batch_size", "drop_last", "collate_fn", "generator", "pin_memory"),
    *(*_WORKER_SETTINGS, "worker_init_fn", "persistent_workers"),
)
"""The arguments of a DataLoader that do not say which samples it gives."""


def passes_over(loader: Iterable[Any], name: str, device: torch.device) -> "Passes":
    """`name` is what an error calls the loader."""
    if inspect.isgenerator(loader) or (
        isinstance(loader, Iterator) and type(loader).__module__ in ("builtins", "itertools")
    ):
        raise InputError(
            f"{name} is a one-shot iterator or generator, which would be empty from the second "
            "epoch on. Give a DataLoader, a list, or an object whose __iter__ starts afresh."
        )
    if not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
        raise InputError(f"{name} should be a loader of batches, not {type(loader).__name__}.")
    return _IndexedPasses(loader, device) if is_indexed(loader) else Passes(loader, device)


def is_indexed(loader: Any) -> TypeGuard[DataLoader[Any]]:
    """Whether this is an ordinary DataLoader, which loads batches by their rows' indices."""
    is_ordinary = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    is_stream = is_ordinary and isinstance(loader.dataset, data.IterableDataset)
    return is_ordinary and not is_stream and loader.batch_sampler is not None


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def rows_of(loader: Any) -> int | None:
    """The samples in a pass, where the loader tells."""
    if isinstance(loader, SEQUENCES):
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
    is_stream = isinstance(loader.dataset, data.IterableDataset)
    return DataLoader(loader.dataset, sampler=None if is_stream else loader.sampler, **settings)


def has_exact_length(loader: Any) -> bool:
    """Whether `len` can be believed. That of a stream or of a custom sampler is often a guess."""
    if isinstance(loader, (*SEQUENCES, SeekableLoader)):
        return True
    if not is_indexed(loader) or type(loader).__len__ is not DataLoader.__len__:
        return False
    if hasattr(loader.dataset, "set_epoch"):  # which may change its length
        return False
    samplers = loader.batch_sampler, getattr(loader.batch_sampler, "sampler", ())
    return all(
        isinstance(each, (*SEQUENCES, range)) or type(each).__module__.startswith("torch.")
        for each in samplers
    )


class Passes:
    """The passes over a loader, which are numbered from 0. Each has its own seed."""

    def __init__(self, loader: Any, device: torch.device) -> None:
        self._loader, self._device = loader, device
        self._states = LoaderStates(loader, is_stateless=has_exact_length(loader))

    def __call__(self, seed: int, number: int, start: int) -> Iterator[Any]:
        """A pass's batches from `start` on. A stream has to load those before, and drop them."""
        batches = loader = self._loader
        if isinstance(loader, SeekableLoader):
            getattr(loader, "set_epoch", lambda _: None)(number)
            return loader.iterate(seed, start, self._device)
        if not isinstance(loader, SEQUENCES):
            batches = self._run(seed, number, _with_new_workers)
        return itertools.islice(batches, start, None)

    def skim(self, seed: int, number: int) -> Iterator[Any]:
        """An item for each batch of a pass, without loading it where that can be avoided."""
        return self(seed, number, 0)

    @property
    def may_change(self) -> bool:
        """Whether later passes may differ by design: by `set_epoch`, or the loader's own state."""
        return bool(_with_set_epoch(self._loader)) or not self._states.is_stateless

    def close(self) -> None:
        """Stop any workers."""

    def _run(self, seed: int, number: int, items_of: Callable[[Any], Any]) -> Iterator[Any]:
        """Draw each item under its own seed, so that training's random numbers cannot affect it."""

        def start_pass(loader: Any) -> Iterator[Any]:
            seed_globals(seed, self._device)
            seed_generators(own_generators(loader), seed)
            for part in _with_set_epoch(loader):
                part.set_epoch(number)
            return _seeded(items_of(loader), self._device, seed)

        return self._states.run(number, start_pass)


def _with_set_epoch(loader: Any) -> list[Any]:
    batch_sampler = getattr(loader, "batch_sampler", None)
    parts: list[Any] = [getattr(loader, name, None) for name in ("dataset", "sampler")]
    parts += [loader, batch_sampler, getattr(batch_sampler, "sampler", None)]
    return list({id(part): part for part in parts if hasattr(part, "set_epoch")}.values())


def _with_new_workers(loader: Any) -> Any:
    """Persistent workers would keep the seeds of their first pass."""
    if isinstance(loader, DataLoader) and loader.persistent_workers:
        loader = copy.copy(loader)
        vars(loader)["persistent_workers"] = False
    return loader


def _seeded(items: Iterable[Any], device: torch.device, seed: int) -> Iterator[Any]:
    iterator = iter(items)
    for index in itertools.count():
        seed_globals(derive_seed(seed, index), device)
        try:
            yield next(iterator)
        except StopIteration:
            return


@dataclass(frozen=True)
class _BatchRequest:
    seed: int
    number: int
    indices: Any


class _IndexedPasses(Passes):
    """Those of a DataLoader over an indexable data set. Batches before `start` are never loaded.

    With workers, it is the sampler of a DataLoader of its own, whose samples are whole batches.
    """

    def __init__(self, loader: DataLoader[Any], device: torch.device) -> None:
        super().__init__(loader, device)
        self._fetcher = _Fetcher(loader, device)
        self._requests: Iterator[_BatchRequest] = iter(())
        self._batches: Any = None
        self._workers = loader.num_workers and DataLoader(
            self._fetcher,
            sampler=self,
            batch_size=None,
            collate_fn=_unchanged,
            worker_init_fn=self._fetcher.start_worker,
            persistent_workers=True,
            pin_memory=loader.pin_memory and device.type == "cuda",
            **{name: getattr(loader, name) for name in _WORKER_SETTINGS},
        )

    def __iter__(self) -> Iterator[_BatchRequest]:
        return self._requests

    def __call__(self, seed: int, number: int, start: int) -> Iterator[Any]:
        self._requests = itertools.islice(self.skim(seed, number), start, None)
        if not isinstance(self._workers, DataLoader):
            return map(self._fetcher.__getitem__, self._requests)
        self._batches = iter(self._workers)
        return self._batches

    def skim(self, seed: int, number: int) -> Iterator[_BatchRequest]:
        index_lists = self._run(seed, number, lambda loader: loader.batch_sampler)
        return (
            _BatchRequest(derive_seed(seed, "load", index), number, indices)
            for index, indices in enumerate(index_lists)
        )

    def close(self) -> None:
        """torch has no public way: it stops workers only once nothing refers to their iterator."""
        if self._batches is not None:
            self._batches._shutdown_workers()
            for process in self._batches._workers:  # one that hangs would ignore torch's SIGTERM
                process.kill()


class _Fetcher(data.Dataset[Any]):
    """Loads a whole batch under its request's seed, so it is the same in any process."""

    def __init__(self, loader: DataLoader[Any], device: torch.device) -> None:
        self.dataset, self._collate = loader.dataset, loader.collate_fn
        self._device = None if loader.num_workers else device  # a forked worker cannot use a GPU
        self._worker_init = loader.worker_init_fn
        self._generators = own_generators(loader.dataset)
        self._number: int | None = None

    def __getitem__(self, request: Any) -> Any:
        dataset: Any = self.dataset
        if self._collate is data.default_collate and (found := _rows(dataset, request.indices)):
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
        object.__setattr__(data.get_worker_info(), "dataset", self.dataset)
        if self._worker_init:
            self._worker_init(worker)


def _rows(dataset: Any, indices: Any) -> list[torch.Tensor] | None:
    """A batch of a TensorDataset in one indexing, rather than row by row."""
    if type(dataset) is data.Subset:
        return _rows(dataset.dataset, [dataset.indices[index] for index in indices])
    if type(dataset) is not data.TensorDataset:
        return None
    index = torch.from_numpy(np.array(indices, dtype=np.int64) % len(dataset))
    return [tensor.index_select(0, to_device(index, tensor.device)) for tensor in dataset.tensors]


def _unchanged(batch: Any) -> Any:
    return batch
