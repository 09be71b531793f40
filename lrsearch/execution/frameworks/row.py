"""What a branch has measured in training since its last row of the history."""

import math
from dataclasses import dataclass, field
from typing import Any

from lrsearch.core.records import Scores


@dataclass
class Row:
    """Weighted means by name. Adding to them makes no device wait.

    A loss that is not finite is left out, since that of a batch without labels is harmless.
    """

    sums: dict[str, tuple[float, float]] = field(default_factory=dict)
    bad_losses: int = 0
    has_diverged: bool = False
    wants_stop: bool = False
    unread: list[tuple[str, Any, float]] = field(default_factory=list)

    def add(self, name: str, value: Any, weight: float) -> None:
        self.unread.append((name, value, weight))

    def means(self) -> Scores:
        for name, value, weight in self.unread:
            if math.isfinite(number := float(value)):
                total, count = self.sums.get(name, (0.0, 0.0))
                self.sums[name] = total + number * weight, count + weight
            else:
                self.bad_losses += name == "loss"
        self.unread = []
        return {name: total / count for name, (total, count) in self.sums.items() if count}

    def has_bad_loss(self) -> bool:
        self.means()
        return self.bad_losses > 0

    def close(self) -> None:
        self.sums, self.bad_losses, self.unread = {}, 0, []
