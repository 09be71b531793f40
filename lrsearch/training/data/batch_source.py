"""A task's batches, addressed by step, and loaded once for all the branches that share them."""

import itertools
import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

import torch

from lrsearch.core.errors import InputError
from lrsearch.core.seeds import derive_seed
from lrsearch.task import Task
from lrsearch.training.data.loaders import has_exact_length, is_indexed, length_of, passes_over
from lrsearch.training.data.subset import representative_batches
from lrsearch.training.nested import SEQUENCES, cloned, size_in_bytes, to_device
from lrsearch.training.randomness import generator_state, own_generators, set_generator_state

log = logging.getLogger(__name__)

_CACHE_BYTES = 512 * 2**20
"""How much validation data is kept in memory after its first pass."""
_MOST_AHEAD, _AHEAD_BYTES = 31, 2**19
"""At most so many batches and bytes of training data are loaded before they are needed."""
_COUNT_LIMIT, _COUNT_SECONDS = 50_000, 120
"""A pass that goes on for so many batches or seconds beyond its `len` is taken to have no end."""


class BatchSource:
    """Batches on `device`. They are shared, so whoever may change one must copy it first.

    Attributes:
        train_length: The batches in the first pass over the training loader, where that is known.
        passes_are_even: Whether every pass is as long, so that a step tells which pass it is in.
    """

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
        self._odd_length: int | None = None
        self._valid_length: int | None = None
        self._subsets: dict[float, list[int] | None] = {}
        loaders = (task.train_loader, task.valid_loader, task.test_loader)
        self._generators = [(g, generator_state(g)) for x in loaders for g in own_generators(x)]

    @property
    def undivided(self) -> "BatchSource":
        """The source of whole batches. That of a rank gives only its share of each."""
        return self

    def count_training(self, epochs: int) -> int:
        """The batches in the first pass over the training loader, whatever its length says."""
        claimed = length_of(self._task.train_loader)
        if self.passes_are_even:
            return claimed or 0
        self._cursor = None
        first = _count(self._skim(0), claimed, "train_loader")
        self.passes_are_even = first is None  # each is cut off at the claimed length
        self.train_length = self._pass_lengths[0] = first or claimed or 0
        if first and epochs > 1 and self._train.may_change:
            last = itertools.islice(self._skim(epochs - 1), first + _COUNT_LIMIT)
            if _differ_much(first, later := sum(1 for _ in last)):
                raise _changed_length(first, later)
        return self.train_length

    def check_passes_are_epochs(self) -> None:
        """Refuse a training loader whose passes have turned out to differ much in length."""
        if self.train_length and self._odd_length:
            raise _changed_length(self.train_length, self._odd_length)

    @property
    def valid_length(self) -> int:
        if self._valid_length is None:
            loader, count = self._task.valid_loader, None
            if not has_exact_length(loader):
                self._cursor = None if loader is self._task.train_loader else self._cursor
                batches = self._valid.skim(derive_seed(self._seed, "valid"), 0)
                batches = itertools.islice(batches, self._valid_steps)
                count = _count(batches, length_of(loader), "valid_loader")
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

    def subset(self, share: float) -> list[int] | None:
        """The validation batches that can stand for all. None if no such `share` of them can."""
        if share not in self._subsets:
            batches = (batch for _, batch in self.validation())
            self._subsets[share] = representative_batches(batches, self.valid_length, share)
        return self._subsets[share]

    def validation(self, share: float = 1.0) -> Iterator[tuple[int, Any]]:
        """(index, batch) pairs: the `subset` of this `share` if there is one, or else all."""
        wanted = set((self.subset(share) if share < 1 else None) or range(self.valid_length))
        is_cached = wanted <= self._cache.keys()
        batches = sorted(self._cache.items()) if is_cached else self._load_validation()
        return ((i, to_device(batch, self._device)) for i, batch in batches if i in wanted)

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
        most = (length_of(loader) or 0) + _COUNT_LIMIT
        with closing(passes):
            for index, batch in enumerate(passes(derive_seed(self._seed, name), 0, 0)):
                if index > most:
                    raise InputError(
                        f"{name}_loader has no end after {index:,} batches. To evaluate on it, "
                        "give it an end, or a __len__ if it is longer than that."
                    )
                yield index, to_device(batch, self._device)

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
        self._train.close()
        self._valid.close()
        for generator, state in self._generators:
            set_generator_state(generator, state)

    def _pass(self, number: int, start: int) -> Iterator[Any]:
        return self._train(derive_seed(self._seed, "data", number), number, start)

    def _skim(self, number: int) -> Iterator[Any]:
        return self._train.skim(derive_seed(self._seed, "data", number), number)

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
                batches = self._pass(number, start)
                if (now := length_of(self._task.train_loader)) != length:
                    raise _changed_length(length, now or 0)
                yield from self._read_ahead(itertools.islice(batches, length - start))
                start = 0
        for number in itertools.count():
            start = self._skippable(number, step)
            if start == self._pass_lengths.get(number):
                step -= start
                continue
            taken = start
            for taken, batch in enumerate(self._read_ahead(self._pass(number, start)), start + 1):
                if taken > step:
                    yield batch
            self._note_length(number, taken)
            step = max(0, step - taken)

    def _read_ahead(self, batches: Iterator[Any]) -> Iterator[Any]:
        """The same batches. On the CPU, small ones are loaded several at a time.

        That is a few times quicker than between steps, which push the loader's code out of the
        processor's caches. It is not done beside code that might change the data set in a step.
        """
        task, count = self._task, 0
        is_safe = not (task.callbacks or task.step or isinstance(task.train_loader, SEQUENCES))
        for batch in batches:
            if not (is_safe and self._device.type == "cpu" and (size := size_in_bytes(batch))):
                yield batch
                continue
            more = itertools.islice(batches, min(count, _AHEAD_BYTES // size))
            # A loader may write each batch into the same tensor.
            yield from [cloned(batch), *map(cloned, more)] if size < _AHEAD_BYTES else [batch]
            count = min(2 * count + 1, _MOST_AHEAD)

    def _skippable(self, number: int, count: int) -> int:
        """How many of a pass's first `count` batches are known to exist without loading them."""
        if count and number not in self._pass_lengths and is_indexed(self._task.train_loader):
            found = sum(1 for _ in itertools.islice(self._skim(number), count + 1))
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
        if self.train_length and _differ_much(self.train_length, length):
            self._odd_length = length

    def _load_validation(self) -> Iterator[tuple[int, Any]]:
        index = None
        for index, batch in enumerate(itertools.islice(self._validation_pass(), self.valid_length)):
            size = size_in_bytes(batch)
            if index not in self._cache and size and self._cached_bytes + size <= _CACHE_BYTES:
                self._cache[index] = cloned(batch)
                self._cached_bytes += size
            yield index, batch
        if index is None:
            raise _empty("valid_loader")


def _count(batches: Iterable[Any], claimed: int | None, name: str) -> int | None:
    """The batches in a pass. None if it has no end, and so stops at the length that it claims."""
    key = "steps_per_epoch" if name == "train_loader" else "valid_steps"
    began = last_within = time.monotonic()
    count, is_told = 0, False
    for count, _ in enumerate(batches, start=1):
        now = time.monotonic()
        if not is_told and now - began > 10:
            is_told = True
            log.warning("Reading %s once to count its batches. To skip this, set %s.", name, key)
        if count <= (claimed or 0):
            last_within = now
        elif count > (claimed or 0) + _COUNT_LIMIT or now - last_within > _COUNT_SECONDS:
            if not claimed or count < 20 * claimed:
                raise InputError(f"{name} seems endless, after {count:,} batches: set {key}.")
            log.warning(
                "%s has the length %d but no end after %d batches, so each pass stops at %d. To "
                "use more, set %s.",
                *(name, claimed, count, claimed, key),
            )
            return None
    if not count:
        raise _empty(name)
    return count


def _differ_much(first: int, later: int) -> bool:
    """Whether by more than a sampler that fills its batches at random does by chance."""
    return abs(later - first) > max(2, first / 5)


def _changed_length(first: int, later: int) -> InputError:
    return InputError(
        f"train_loader's length changes from {first:,} batches in its first pass to {later:,}, but "
        "all epochs of a search are equally long. Set steps_per_epoch, such as to the mean length; "
        "each pass is then used whole."
    )


def _empty(name: str) -> InputError:
    return InputError(
        f"{name} gave no batch. It is empty, or it wraps a one-shot generator; "
        "it must be possible to iterate over it more than once."
    )
