"""Which samples of a training batch are a rank's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from lrsearch.training.nested import sample_count


class Share(NamedTuple):
    """A rank's part of a batch. One that `is_whole` is run by all ranks, and counts once."""

    batch: Any
    is_whole: bool = False


class _IndivisibleError(Exception):
    pass


@dataclass(frozen=True)
class Seat:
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
            try:
                return Share(_cut(batch, part, count, is_top=True))
            except _IndivisibleError:
                pass
        return Share(batch, is_whole=True)


def _cut(tree: Any, part: slice, count: int, is_top: bool = False) -> Any:
    if isinstance(tree, str | bytes | int | float | None) or getattr(tree, "ndim", None) == 0:
        return tree
    if isinstance(tree, Mapping):
        items = {key: _cut(item, part, count) for key, item in tree.items()}
        return items if type(tree) is dict else type(tree)(items)  # type: ignore[call-arg]
    if isinstance(tree, list | tuple) and (is_top or not _holds_samples(tree, count)):
        cuts = [_cut(item, part, count) for item in tree]
        return type(tree)(*cuts) if hasattr(tree, "_fields") else type(tree)(cuts)
    is_array = hasattr(tree, "ndim") and not getattr(tree, "is_sparse", False)
    if (is_array or isinstance(tree, list | tuple)) and len(tree) == count:
        return tree[part]
    raise _IndivisibleError  # a graph's edges, say: only the loader knows how to divide them


def _holds_samples(items: list[Any] | tuple[Any, ...], count: int) -> bool:
    """Whether a list has an item for each sample, rather than several fields of all of them."""
    are_fields = all(isinstance(i, Tensor) and i.shape[:1] == (count,) for i in items)
    return len(items) == count and not are_fields and not hasattr(items, "_fields")
