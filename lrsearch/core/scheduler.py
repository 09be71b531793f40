"""A found schedule as a torch scheduler. This is the one module here that imports torch."""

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
        groups = enumerate(zip(self.base_lrs, self.optimizer.param_groups, strict=True))
        return [
            rate
            * (base / reference)
            * values.get(f"lr.{group.get('name')}", values.get(f"lr.{i}", 1))
            for i, (base, group) in groups
        ]

    def state_dict(self) -> dict[str, Any]:
        return {key: value for key, value in super().state_dict().items() if key != "_schedule"}
