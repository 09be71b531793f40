"""The loader of all built-in data. It picks each batch's rows, and a source builds the batch."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lrsearch.core.seeds import derive_seed

Rows = NDArray[np.int64]


class DataSource:
    """Makes batches in two steps, so that the slow one can run ahead in another thread."""

    def fetch(self, rows: Rows, seed: int) -> Any:
        """The part that may run in any thread, and so must leave the global generators alone."""
        return rows

    def finish(self, fetched: Any, seed: int, device: torch.device) -> Any:
        """The batch. This runs in the thread that trains."""
        raise NotImplementedError

    def augmenting_all(self) -> "DataSource":
        """This training source, made to treat the rows of other splits as it does its own."""
        return self

    def check_readable(self) -> None:
        """Raise InputError if this machine lacks the files."""

    def leave_device(self) -> None:
        """Free what is kept on a GPU. It is sent there again when it is next needed."""


@dataclass(frozen=True, eq=False)
class Loader:
    """A `SeekableLoader` over some rows of a source. A batch depends on seed and position alone."""

    source: DataSource
    rows: Rows
    batch_size: int
    shuffle: bool = False
    workers: int = 0

    def __len__(self) -> int:
        full, rest = divmod(len(self.rows), self.batch_size)
        # BatchNorm cannot train on one sample, so a lone last one joins the batch before it.
        return full + (rest > 1 or (rest == 1 and not (self.shuffle and full)))

    def __iter__(self) -> Iterator[Any]:
        seed = int(torch.randint(2**31, (), device="cpu")) if self.shuffle else 0
        return self.iterate(seed, 0, "cpu")

    def iterate(self, seed: int, start: int, device: Any) -> Iterator[Any]:
        rows = np.random.default_rng(seed).permutation(self.rows) if self.shuffle else self.rows
        edges = [*range(0, len(self) * self.batch_size, self.batch_size), len(rows)]

        def fetch(index: int) -> tuple[Any, int]:
            batch_seed = derive_seed(seed, index)
            return self.source.fetch(rows[edges[index] : edges[index + 1]], batch_seed), batch_seed

        for fetched, batch_seed in prefetch(fetch, range(start, len(self)), self.workers):
            yield self.source.finish(fetched, batch_seed, torch.device(device))

    def joined_with(self, valid: "Loader") -> "Loader":
        rows = np.concatenate([self.rows, valid.rows])
        return replace(self, source=self.source.augmenting_all(), rows=rows)

    def check_readable(self) -> None:
        self.source.check_readable()

    def leave_device(self) -> None:
        self.source.leave_device()


def prefetch(work: Callable[[int], Any], items: range, threads: int) -> Iterator[Any]:
    """`map(work, items)`, with threads that stay a few items ahead of the reader.

    Threads, not processes: decoding releases the GIL, and threads start fast and share the cache.
    """
    if not threads:
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(threads, thread_name_prefix="lrsearch-loader")
    submitted = (pool.submit(work, item) for item in items)
    try:
        pending: deque[Future[Any]] = deque(itertools.islice(submitted, threads))
        while pending:
            pending.extend(itertools.islice(submitted, 1))
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
