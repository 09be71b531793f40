"""A found schedule as a torch scheduler. This is the one module here that imports torch."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

RateAndValues = Callable[[int], tuple[float, Mapping[str, Any]]]


class FoundLR(LRScheduler):
    """Sets the found rates, whatever rate the optimizer was made with. Groups keep their ratios."""

    def __init__(self, optimizer: Optimizer, schedule: RateAndValues) -> None:
        self._schedule = schedule
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        rate, values = self._schedule(self.last_epoch)
        reference = next(base for base in self.base_lrs if base)
        known = {key for each in enumerate(self.optimizer.param_groups) for key in _keys(*each)}
        for name in (n for n in values.keys() - known if n.startswith("lr.") and values[n] != 1):
            message = f"The schedule sets {name}, but no parameter group has the name {name[3:]!r}."
            warnings.warn(message, stacklevel=2)
        groups = enumerate(zip(self.base_lrs, self.optimizer.param_groups, strict=True))
        return [
            rate * (base / reference) * math.prod(values.get(key, 1) for key in _keys(index, group))
            for index, (base, group) in groups
        ]

    def state_dict(self) -> dict[str, Any]:
        return {key: value for key, value in super().state_dict().items() if key != "_schedule"}


def _keys(index: int, group: Mapping[str, Any]) -> set[str]:
    """The values that multiply a group's rate: by its number, its name or its natural part."""
    return {f"lr.{label}" for label in (index, group.get("name"), group.get("part"))}
