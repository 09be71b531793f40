"""Writing the searched rate into an optimizer's groups, while honouring what callbacks set."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.optim import Optimizer


class GroupRates:
    """A group whose rate the user's code has set keeps that rate, until the search changes its own.

    It then changes by the same factor. So does a group that was added in mid-run.
    """

    def __init__(self, optimizer: Optimizer, own_rate: float, warn: Callable[[str], None]) -> None:
        self._optimizer, self._own_rate, self._warn = optimizer, own_rate, warn
        # By group: the rate that was set, the search's rate then, and if the envelope applies.
        self._overrides: dict[int, tuple[float, float, bool]] = {}
        self.lr, self.searched = own_rate, [group["lr"] for group in optimizer.param_groups]
        self.note_written()

    @property
    def are_set(self) -> bool:
        """Whether the user's code has set a rate, so that no schedule describes this lineage."""
        return not all(is_shaped for _, _, is_shaped in self._overrides.values())

    def use(self, lr: float, searched: Sequence[float]) -> None:
        """Take a branch's rate, and the rates that follow from it for the task's own groups."""
        self.lr, self.searched = lr, list(searched)

    def write(self, factor: float) -> None:
        """Set each group's rate for one step. `factor` is the envelope's."""
        self._note_changes()
        for index, group in enumerate(self._optimizer.param_groups):
            if index in self._overrides:
                rate, then, is_shaped = self._overrides[index]
                rate = rate * (self._base(index) / then) * (factor if is_shaped else 1)
            else:
                rate = self.searched[index] * factor
            group["lr"] = self._written[index] = rate

    def note_written(self) -> None:
        self._written = [group["lr"] for group in self._optimizer.param_groups]

    def state_dict(self) -> dict[int, tuple[float, float, bool]]:
        self._note_changes()
        return dict(self._overrides)

    def load_state_dict(self, overrides: Any) -> None:
        self._overrides = dict(overrides)
        self.note_written()

    def _base(self, index: int) -> float:
        return (self.searched[index] if index < len(self.searched) else 0) or self.lr

    def _note_changes(self) -> None:
        now = [group["lr"] for group in self._optimizer.param_groups]
        if now == self._written:
            return
        for index, rate in enumerate(now):
            if index >= len(self._written):
                is_default = rate == getattr(self._optimizer, "defaults", {}).get("lr")
                then = self._own_rate if is_default else self.lr
                self._overrides[index] = float(rate), then, True
            elif rate != self._written[index]:
                self._overrides[index] = float(rate), self._base(index), False
                self._warn(
                    "A callback, or other code of yours, sets the learning rate. That rate is used "
                    "in place of the envelope, and the search only scales it at each fork. "
                    "optimizer_lr in the history shows it."
                )
        self._written = now
