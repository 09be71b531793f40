"""How often a run can afford to save itself."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

LARGE_BYTES = 16 * 2**20
"""Less than this is written in no time worth saving."""
_BRIEF_SECONDS = 0.06
"""A write this short is its share of the default `checkpoint_every`, so it need not wait."""
_SHARE = 0.03
"""Of the wall time, for writing. Copying the tensors to the host costs a little more."""


def size_of(*trees: Any) -> int:
    """The bytes of the tensors in nested containers, found without importing torch."""
    size = 0
    for tree in trees:
        if isinstance(tree, Mapping | list | tuple):
            size += size_of(*(tree.values() if isinstance(tree, Mapping) else tree))
        elif hasattr(tree, "element_size"):
            size += tree.numel() * tree.element_size()
    return size


class Pace:
    """Times the writes, and spaces them so that they take a small share of the run."""

    def __init__(self) -> None:
        self._seconds_per_byte, self._last_seconds = 1 / 200e6, 0.0
        self._ended: float | None = time.monotonic()

    def allows(self, size: int) -> bool:
        """Whether enough time has passed since the last write to pay for one of this many bytes."""
        expected = size * self._seconds_per_byte if size >= LARGE_BYTES else self._last_seconds
        if size < LARGE_BYTES and expected < _BRIEF_SECONDS:
            return True
        ended = self._ended  # the writing thread may change it
        return ended is not None and _SHARE * (time.monotonic() - ended) >= expected

    @contextmanager
    def writing(self, size: int) -> Iterator[None]:
        began, self._ended = time.monotonic(), None
        try:
            yield
        finally:
            self._ended = time.monotonic()
        if size >= LARGE_BYTES:
            self._seconds_per_byte = (self._ended - began) / size
        else:
            self._last_seconds = self._ended - began
