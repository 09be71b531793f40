"""Dividing a training batch among the ranks."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from lrsearch.training.nested import holds_samples, map_tensors, sample_count


class Share(NamedTuple):
    """A rank's part of a batch. If it `is_whole`, every rank runs all of it, and it counts once."""

    batch: Any
    is_whole: bool = False


class _IndivisibleError(Exception):
    """Part of a batch has no row for each sample: a graph's edges, say."""


@dataclass(frozen=True)
class Shard:
    """One of `size` equal parts of every batch."""

    rank: int
    size: int

    def part(self, count: int) -> slice | None:
        """This rank's samples; None if some rank would have fewer than the two BatchNorm needs."""
        if count < 2 * self.size:
            return None
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def share(self, batch: Any) -> Share:
        """This rank's part of a batch that has been loaded whole."""
        count = sample_count(batch)
        if part := self.part(count):
            with suppress(_IndivisibleError):
                return Share(_cut(batch, part, count))
        return Share(batch, is_whole=True)


def _cut(batch: Any, part: slice, count: int) -> Any:
    def rows(leaf: Any) -> Any:
        if getattr(leaf, "ndim", None) == 0:
            return leaf
        is_array = hasattr(leaf, "ndim") and not getattr(leaf, "is_sparse", False)
        if (is_array or isinstance(leaf, list | tuple)) and len(leaf) == count:
            return leaf[part]
        raise _IndivisibleError

    return map_tensors(rows, batch, rows, lambda x: x is not batch and holds_samples(x, count))
