"""Learning rates that a module writes by itself, as for a warm-up in `optimizer_step`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch.optim import Optimizer

from lrsearch.training.hyperparameters import own_rates


class ModuleRates:
    """The module sees the rates that it has set, and the optimizer steps at the searched ones.

    Where the module has halved its own rate, the searched rate is halved too.

    Attributes:
        factors: For each group, the rate that the module has set over the one it was made with.
    """

    def __init__(self, optimizer: Optimizer, is_needed: bool) -> None:
        self._groups = optimizer.param_groups if is_needed else []
        self._own = own_rates(optimizer) if is_needed else []
        self._searched: list[float] = []
        self.factors = [1.0] * len(self._own)
        self._note_factors()

    @contextmanager
    def shown(self) -> Iterator[None]:
        """For the module's hooks."""
        self._searched = [group["lr"] for group in self._groups[: len(self._own)]]
        self._write(self._own, self.factors)
        try:
            yield
        finally:
            self._note_factors()
            self._write(self._searched, [1.0] * len(self._own))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """For the optimizer's step, within `shown`."""
        self._note_factors()
        self._write(self._searched, self.factors)
        try:
            yield
        finally:
            self._write(self._own, self.factors)

    def _note_factors(self) -> None:
        pairs = zip(self._groups, self._own, strict=False)
        self.factors = [float(group["lr"] / own) if own else 1.0 for group, own in pairs]

    def _write(self, rates: Sequence[float], factors: Sequence[float]) -> None:
        for group, rate, factor in zip(self._groups, rates, factors, strict=False):
            group["lr"] = rate * factor
