"""A rank's batches: its share of each training batch, and whole validation batches in turn.

Validation goes by whole batches because then any loss or metric is exact, also one that is no mean
over samples.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    Subset,
    TensorDataset,
    get_worker_info,
)

from lrsearch.core.protocols import SeekableLoader
from lrsearch.core.seeds import derive_seed
from lrsearch.execution.ranks.group import ProcessGroup
from lrsearch.execution.ranks.shares import Shard, Share
from lrsearch.training.data import BatchSource, is_indexed
from lrsearch.training.job import Job
from lrsearch.training.nested import sample_count, to_device, to_host
from lrsearch.training.randomness import seed_globals

log = logging.getLogger(__name__)


class RankBatchSource(BatchSource):
    """`whole` is this process's source of undivided batches."""

    def __init__(self, job: Job, whole: BatchSource, group: ProcessGroup) -> None:
        task, self._shard = job.task, Shard(group.rank, group.size)
        train = _training_loader(task.train_loader, self._shard)
        valid = _validation_loader(task.valid_loader, self._shard)
        has_whole_validation = not is_sharded(task.valid_loader)
        task = replace(task, train_loader=train, valid_loader=valid)
        super().__init__(task, job.study.seed, job.runtime.device, job.study.valid_steps)
        self.train_length, self.passes_are_even = whole.train_length, whole.passes_are_even
        self._whole, self._group, self._is_sharded = whole, group, is_sharded(train)
        self._is_warned, self._has_whole_validation = not group.leads, has_whole_validation
        self.validated: list[int] = []
        self.after_validation: Callable[[], None] = lambda: None

    @property
    def undivided(self) -> BatchSource:
        return self._whole

    def training(self, step: int) -> Share:
        batch = super().training(step)
        if isinstance(batch, Share):
            return batch
        share = Share(batch) if self._is_sharded else self._shard.share(batch)
        if share.is_whole and not self._is_warned and self._shard.part(sample_count(batch)):
            self._is_warned = True
            log.warning(
                "These batches cannot be divided by their first dimension, so every rank runs all "
                "of each. Give the training loader a DistributedSampler."
            )
        return share

    def opening(self, count: int) -> list[Any]:
        batches = self._whole.opening(count)
        if not self._is_sharded:
            return batches
        self._group.check()
        return to_device(self._group.broadcast(to_host(batches)), self._device)

    def subset(self, share: float) -> list[int] | None:
        """All ranks must find the same one, so they need all the data to choose from."""
        return self._whole.subset(share) if self._has_whole_validation else None

    def validation(self, share: float = 1.0) -> Iterator[tuple[int, Any]]:
        self.validated = []
        for index, batch in super().validation(share):
            if index % self._shard.size == self._shard.rank:
                self.validated.append(index)
                yield index, batch
        self.after_validation()


def is_sharded(loader: Any) -> bool:
    """Whether the user has divided the data among the ranks already."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = [getattr(owner, "sampler", None) for owner in (loader, batch_sampler)]
    return any(
        isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1
        for sampler in (*samplers, batch_sampler)
    )


def _training_loader(loader: Any, shard: Shard) -> Iterable[Any]:
    """A loader that loads only this rank's share, where that is possible and saves work."""
    if is_indexed(loader) and not is_sharded(loader) and not _is_tensors(loader.dataset):
        shares = _ShareDataset(loader, shard)
        own = {"collate_fn": _unchanged, "worker_init_fn": shares.start_worker}
        return _loader_like(loader, shares, loader.batch_sampler, **own)
    if _reads_files(loader):
        return replace(loader, source=_ShareSource(loader.source, shard))
    return loader


def _validation_loader(loader: Any, shard: Shard) -> Iterable[Any]:
    """A loader that cuts other ranks' batches to one sample: cheap, and the numbering stays."""
    if is_indexed(loader):
        batches: Any = loader.batch_sampler
        dataset: Any = loader.dataset
        if is_sharded(loader):  # its padding would count some samples twice
            size = len(next(iter(batches)))
            batches = BatchSampler(range(len(dataset)), size, drop_last=False)
        return _loader_like(loader, dataset, _RoundRobinSampler(batches, shard))
    if _reads_files(loader) and not loader.shuffle:
        firsts = loader.rows[:: loader.batch_size][shard.rank :: shard.size]
        return replace(loader, source=_RoundRobinSource(loader.source, frozenset(firsts.tolist())))
    return loader


def _is_tensors(dataset: Any) -> bool:
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return type(dataset) is TensorDataset


def _reads_files(loader: Any) -> bool:
    """Whether this is a built-in loader that reads files in background threads."""
    return isinstance(loader, SeekableLoader) and all(
        getattr(loader, name, None) for name in ("source", "workers", "batch_size")
    )


def _loader_like(loader: Any, dataset: Any, batch_sampler: Any, **changes: Any) -> DataLoader[Any]:
    names = ("num_workers", "collate_fn", "timeout", "worker_init_fn", "multiprocessing_context")
    settings = {name: getattr(loader, name) for name in (*names, "generator", "prefetch_factor")}
    return DataLoader(dataset, batch_sampler=batch_sampler, **settings | changes)


def _unchanged(batch: Any) -> Any:
    return batch


class _ShareDataset(Dataset[Any]):
    """Given the indices of a whole batch, loads and collates this rank's share."""

    def __init__(self, loader: DataLoader[Any], shard: Shard) -> None:
        self.dataset: Any = loader.dataset
        self._collate, self._worker_init = loader.collate_fn, loader.worker_init_fn
        self._shard = shard

    def __getitems__(self, indices: list[Any]) -> Share:
        if part := self._shard.part(len(indices)):
            indices = indices[part]
            seed_globals(derive_seed(torch.initial_seed(), self._shard.rank))  # other augmentations
        if getattr(self.dataset, "__getitems__", None):
            return Share(self._collate(self.dataset.__getitems__(indices)), part is None)
        return Share(self._collate([self.dataset[index] for index in indices]), part is None)

    def set_epoch(self, number: int) -> None:
        getattr(self.dataset, "set_epoch", lambda _: None)(number)

    def start_worker(self, worker: int) -> None:
        object.__setattr__(get_worker_info(), "dataset", self.dataset)
        if self._worker_init:
            self._worker_init(worker)


@dataclass
class _RoundRobinSampler:
    batch_sampler: Any
    shard: Shard

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        for number, indices in enumerate(self.batch_sampler):
            yield indices if number % self.shard.size == self.shard.rank else indices[:1]


@dataclass(frozen=True)
class _ShareSource:
    source: Any
    shard: Shard

    def fetch(self, rows: Any, seed: int) -> tuple[Any, int, bool]:
        if part := self.shard.part(len(rows)):
            rows, seed = rows[part], derive_seed(seed, self.shard.rank)
        return self.source.fetch(rows, seed), seed, part is None

    def finish(self, fetched: tuple[Any, int, bool], _: int, device: torch.device) -> Share:
        inner, seed, is_whole = fetched
        return Share(self.source.finish(inner, seed, device), is_whole)


@dataclass(frozen=True)
class _RoundRobinSource:
    source: Any
    first_rows: frozenset[int]

    def fetch(self, rows: Any, seed: int) -> Any:
        return self.source.fetch(rows if rows[0] in self.first_rows else rows[:1], seed)

    def finish(self, fetched: Any, seed: int, device: torch.device) -> Any:
        return self.source.finish(fetched, seed, device)
