"""A task's batches, addressed by step, and loaded once for all the branches that share them."""

import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from lrsearch.core.errors import InputError
from lrsearch.core.seeds import derive_seed
from lrsearch.task import Task
from lrsearch.training.loaders import close_passes, length_of, passes_over
from lrsearch.training.nested import cloned, size_in_bytes, to_device

CACHE_BYTES = 512 * 2**20
"""How much validation data is kept in memory after its first pass."""
_FEWEST_RUNG_BATCHES = 8
_COUNT_LIMIT, _COUNT_SECONDS = 1_000_000, 120


class BatchSource:
    """Batches on `device`. They are shared, so whoever may change one must copy it first."""

    def __init__(
        self, task: Task, seed: int, device: torch.device, valid_steps: int | None
    ) -> None:
        self._task, self._seed, self._device = task, seed, device
        self._train = passes_over(task.train_loader, "train_loader", device)
        self._valid = passes_over(task.valid_loader, "valid_loader", device)
        self._valid_steps = valid_steps
        self._cursor: tuple[int, Iterator[Any]] | None = None
        self._cache: dict[int, Any] = {}
        self._cached_bytes = 0
        self._opening: list[Any] = []
        self.train_length = length_of(task.train_loader)
        self._valid_length = length_of(task.valid_loader)

    def count_training(self) -> int:
        """The batches in a pass over the training loader, counted if it does not say."""
        if self.train_length is None:
            self.train_length = _count(self._pass(0, 0), "train_loader", "steps_per_epoch")
        return self.train_length

    @property
    def valid_length(self) -> int:
        if self._valid_length is None:
            batches = itertools.islice(self._validation_pass(), self._valid_steps)
            self._valid_length = _count(batches, "valid_loader", "valid_steps")
        return min(self._valid_length, self._valid_steps or self._valid_length)

    def training(self, step: int) -> Any:
        """The batch of a training step. Consecutive steps are read without reopening the loader."""
        at, batches = self._cursor or (None, iter(()))
        self._cursor = None
        if at != step:
            batches = self._stream(step)
        batch = next(batches)
        self._cursor = (step + 1, batches)
        return to_device(batch, self._device)

    def opening(self, count: int) -> list[Any]:
        """The run's first training batches, on which BatchNorm statistics are computed afresh."""
        count = min(count, self.train_length or count)
        if len(self._opening) < count:
            self._cursor = None
            self._opening = [cloned(batch) for batch in itertools.islice(self._stream(0), count)]
        return [to_device(batch, self._device) for batch in self._opening[:count]]

    def validation(self, share: float = 1.0) -> Iterator[tuple[int, Any]]:
        """(index, batch) pairs. A `share` of them is spread evenly, in case the data is sorted."""
        length = self.valid_length
        count = min(length, max(_FEWEST_RUNG_BATCHES, round(length * share)))
        wanted = {number * length // count for number in range(count)}
        if wanted <= self._cache.keys():
            batches: Iterable[Any] = ((index, self._cache[index]) for index in sorted(wanted))
        else:
            batches = self._load_validation(wanted)
        return ((index, to_device(batch, self._device)) for index, batch in batches)

    def first_validation(self) -> Any:
        for batch in self._validation_pass():
            return to_device(batch, self._device)
        raise _empty("valid_loader")

    def split(self, name: str) -> Iterator[tuple[int, Any]]:
        """(index, batch) pairs for one pass over the "train", "valid" or "test" data."""
        if name == "valid":
            yield from self.validation()
            return
        loader = self._task.train_loader if name == "train" else self._task.test_loader
        if loader is None:
            raise InputError("The task has no test data: give it a test_loader or a test split.")
        passes = passes_over(loader, f"{name}_loader", self._device)
        self._cursor = None
        try:
            for index, batch in enumerate(passes(derive_seed(self._seed, name), 0, 0)):
                yield index, to_device(batch, self._device)
        finally:
            close_passes(passes)

    def close(self) -> None:
        self._cursor = None
        close_passes(self._train)
        close_passes(self._valid)

    def _pass(self, number: int, start: int) -> Iterator[Any]:
        return self._train(derive_seed(self._seed, "data", number), number, start)

    def _validation_pass(self) -> Iterator[Any]:
        if self._task.valid_loader is self._task.train_loader:
            self._cursor = None
        return self._valid(derive_seed(self._seed, "valid"), 0, 0)

    def _stream(self, step: int) -> Iterator[Any]:
        """Training batches without end. A loader of unknown length is read from its beginning."""
        if self.train_length is None:
            passes = (self._nonempty(number) for number in itertools.count())
            yield from itertools.islice(itertools.chain.from_iterable(passes), step, None)
        length = self.train_length or 0
        if not length:
            raise _empty("train_loader")
        first, start = divmod(step, length)
        for number in itertools.count(first):
            taken = start
            for batch in itertools.islice(self._pass(number, start), length - start):
                taken += 1
                yield batch
            if taken < length:  # as with a bucketing sampler: fill the epoch from its beginning
                again = itertools.chain.from_iterable(map(self._nonempty, itertools.repeat(number)))
                yield from itertools.islice(again, length - taken)
            start = 0

    def _nonempty(self, number: int) -> Iterator[Any]:
        batches = self._pass(number, 0)
        for first in batches:
            return itertools.chain([first], batches)
        raise _empty("train_loader")

    def _load_validation(self, wanted: set[int]) -> Iterator[tuple[int, Any]]:
        index = None
        for index, batch in enumerate(itertools.islice(self._validation_pass(), self.valid_length)):
            size = size_in_bytes(batch)
            if index not in self._cache and size and self._cached_bytes + size <= CACHE_BYTES:
                self._cache[index] = cloned(batch)
                self._cached_bytes += size
            if index in wanted:
                yield index, batch
        if index is None:
            raise _empty("valid_loader")


def _count(batches: Iterator[Any], name: str, key: str) -> int:
    deadline, count = time.monotonic() + _COUNT_SECONDS, 0
    for count, _ in enumerate(batches, start=1):
        if count > _COUNT_LIMIT or time.monotonic() > deadline:
            raise InputError(f"{name} has no length and no end after {count:,} batches: set {key}.")
    if not count:
        raise _empty(name)
    return count


def _empty(name: str) -> InputError:
    return InputError(
        f"{name} gave no batch. It is empty, or it wraps a one-shot generator; "
        "it must be possible to iterate over it more than once."
    )
