"""A task's batches, addressed by step, and loaded once for all the branches that share them."""

import itertools
import logging
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from lrsearch.core.errors import InputError
from lrsearch.core.records import FEWEST_RUNG_BATCHES
from lrsearch.core.seeds import derive_seed
from lrsearch.task import Task
from lrsearch.training.loaders import (
    Passes,
    close_passes,
    has_exact_length,
    is_indexed,
    length_of,
    passes_over,
    skim,
)
from lrsearch.training.nested import cloned, size_in_bytes, to_device
from lrsearch.training.randomness import generator_state, own_generators, set_generator_state

log = logging.getLogger(__name__)

CACHE_BYTES = 512 * 2**20
"""How much validation data is kept in memory after its first pass."""
_COUNT_LIMIT, _COUNT_SECONDS = 1_000_000, 120
_LONGEST_RECOUNT = 2000
"""A training loader that claims more batches is believed, rather than read once more to count."""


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
        self.passes_are_even = has_exact_length(task.train_loader)
        self._pass_lengths: dict[int, int] = {}
        self._valid_length: int | None = None
        loaders = (task.train_loader, task.valid_loader, task.test_loader)
        self._generators = [(g, generator_state(g)) for x in loaders for g in own_generators(x)]

    @property
    def undivided(self) -> "BatchSource":
        """The source of whole batches. That of a rank gives only its share of each."""
        return self

    def count_training(self) -> int:
        """The batches in the first pass over the training loader, whatever its length says."""
        claimed = length_of(self._task.train_loader)
        if self.passes_are_even or (claimed or 0) > _LONGEST_RECOUNT:
            return claimed or 0
        self._cursor, seed = None, derive_seed(self._seed, "data", 0)
        count = _count(self._train, seed, claimed, None, "train_loader")
        self.passes_are_even = count is None  # each is cut off at the claimed length
        self.train_length = self._pass_lengths[0] = count or claimed or 0
        return self.train_length

    def keep_lengths(self, recorded: Mapping[str, Any], steps: int) -> int:
        """The steps per epoch of a stored run. One that believed a wrong `len` goes on doing so."""
        if (claimed := length_of(self._task.valid_loader)) == recorded.get("validation batches", 0):
            self._valid_length = claimed
        claimed = length_of(self._task.train_loader)
        return claimed if claimed and claimed == recorded.get("steps per epoch") else steps

    @property
    def valid_length(self) -> int:
        if self._valid_length is None:
            loader, count = self._task.valid_loader, None
            if not has_exact_length(loader):
                self._cursor = None if loader is self._task.train_loader else self._cursor
                seed = derive_seed(self._seed, "valid")
                count = _count(
                    self._valid, seed, length_of(loader), self._valid_steps, "valid_loader"
                )
            self._valid_length = count or length_of(loader) or 0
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
        count = min(length, max(FEWEST_RUNG_BATCHES, round(length * share)))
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

    def end_pass(self) -> None:
        """Let go of the open pass, before another source uses the same sampler or data set."""
        self._cursor = None

    def leave_device(self) -> None:
        """Free the batches and the built-in data that are kept on the device."""
        self._cursor, self._opening, self._cache, self._cached_bytes = None, [], {}, 0
        for loader in (self._task.train_loader, self._task.valid_loader):
            getattr(loader, "leave_device", lambda: None)()

    def close(self) -> None:
        self._cursor = None
        close_passes(self._train)
        close_passes(self._valid)
        for generator, state in self._generators:
            set_generator_state(generator, state)

    def _pass(self, number: int, start: int) -> Iterator[Any]:
        return self._train(derive_seed(self._seed, "data", number), number, start)

    def _validation_pass(self) -> Iterator[Any]:
        if self._task.valid_loader is self._task.train_loader:
            self._cursor = None
        return self._valid(derive_seed(self._seed, "valid"), 0, 0)

    def _stream(self, step: int) -> Iterator[Any]:
        """Training batches without end, from `step` on: one whole pass after another."""
        if self.passes_are_even:
            if not (length := self.train_length):
                raise _empty("train_loader")
            first, start = divmod(step, length)
            for number in itertools.count(first):
                yield from itertools.islice(self._pass(number, start), length - start)
                start = 0
        for number in itertools.count():
            start = self._skippable(number, step)
            if start == self._pass_lengths.get(number):
                step -= start
                continue
            taken = start
            for taken, batch in enumerate(self._pass(number, start), start + 1):
                if taken > step:
                    yield batch
            self._note_length(number, taken)
            step = max(0, step - taken)

    def _skippable(self, number: int, count: int) -> int:
        """How many of a pass's first `count` batches are known to exist without loading them."""
        if count and number not in self._pass_lengths and is_indexed(self._task.train_loader):
            seed = derive_seed(self._seed, "data", number)
            found = sum(1 for _ in itertools.islice(skim(self._train, seed, number), count + 1))
            if found > count:
                return count
            self._note_length(number, found)
        return min(count, self._pass_lengths.get(number, 0))

    def _note_length(self, number: int, length: int) -> None:
        if not length:
            raise _empty("train_loader")
        if {*self._pass_lengths.values()} == {self.train_length} != {length}:
            log.warning(
                "train_loader gave %d batches in pass %d and %d in its first. All are used, so an "
                "epoch, which stays as long, no longer ends where a pass does.",
                *(length, number + 1, self.train_length),
            )
        self._pass_lengths[number] = length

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


def _count(
    passes: Passes, seed: int, claimed: int | None, most: int | None, name: str
) -> int | None:
    """The batches in a pass, up to `most`. None if it claims a length but seems to have no end."""
    key = "steps_per_epoch" if name == "train_loader" else "valid_steps"
    deadline, count = time.monotonic() + _COUNT_SECONDS, 0
    for count, _ in enumerate(itertools.islice(skim(passes, seed, 0), most), start=1):
        if claimed and count > max(20 * claimed, 200):
            log.warning(
                "%s has the length %d but no end after %d batches, so each pass stops at %d. To "
                "use more, set %s.",
                *(name, claimed, count, claimed, key),
            )
            return None
        if not claimed and (count > _COUNT_LIMIT or time.monotonic() > deadline):
            raise InputError(f"{name} has no length and no end after {count:,} batches: set {key}.")
    if not count:
        raise _empty(name)
    return count


def _empty(name: str) -> InputError:
    return InputError(
        f"{name} gave no batch. It is empty, or it wraps a one-shot generator; "
        "it must be possible to iterate over it more than once."
    )
