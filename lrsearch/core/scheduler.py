"""A found schedule as a torch scheduler. This is the one module here that imports torch."""

from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

if TYPE_CHECKING:
    from lrsearch.core.schedule import Schedule


class FoundLR(LRScheduler):
    """Sets the found rates, whatever rate the optimizer was made with. Groups keep their ratios."""

    def __init__(self, optimizer: Optimizer, schedule: "Schedule") -> None:
        self._schedule = schedule
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        rate, values = (
            self._schedule.lr_at(self.last_epoch),
            self._schedule.values_at(self.last_epoch),
        )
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
