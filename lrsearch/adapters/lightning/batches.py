"""The training loaders of a fit, so that a pass gives the same batches wherever it is entered."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from lrsearch.core.seeds import derive_seed
from lrsearch.training.data import passes_over


class ResumableLoader:
    """One of the loaders that Lightning combines. `index` counts them, and `place` is the loop's.

    Attributes:
        start: The batch at which its next pass is entered.
    """

    def __init__(
        self, loader: Any, index: int, seed: int, device: torch.device, place: Mapping[str, Any]
    ) -> None:
        self._loader, self._index, self._seed, self._place = loader, index, seed, place
        self._passes, self.start = passes_over(loader, "train_loader", device), 0

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        number, start, self.start = self._place["pass"], self.start, 0
        seed = derive_seed(self._seed, "data", number)
        # A shorter loader starts again within the pass, in another order.
        if self._index or self._place["batch"] != start:
            seed = derive_seed(seed, self._index, self._place["batch"] - start)
        yield from self._passes(seed, number, start)

    def close(self) -> None:
        self._passes.close()
