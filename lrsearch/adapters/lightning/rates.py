"""Learning rates that a module writes by itself, as for a warm-up in `optimizer_step`."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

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

    @contextmanager
    def shown(self) -> Iterator[None]:
        """For the module's hooks."""
        self._searched = [group["lr"] for group in self._groups[: len(self._own)]]
        with self._set_to([own * f for own, f in zip(self._own, self.factors, strict=True)]):
            yield
            self._note_factors()

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """For lrsearch's callbacks, within `shown`."""
        self._note_factors()
        with self._set_to(self._searched):
            yield

    def applied(self) -> AbstractContextManager[None]:
        """For the optimizer's step, within `hidden`."""
        pairs = zip(self._groups, self.factors, strict=False)
        return self._set_to([group["lr"] * factor for group, factor in pairs])

    @contextmanager
    def _set_to(self, rates: Sequence[float]) -> Iterator[None]:
        groups = self._groups[: len(rates)]
        before = [group["lr"] for group in groups]
        try:
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate
            yield
        finally:
            for group, rate in zip(groups, before, strict=True):
                group["lr"] = rate

    def _note_factors(self) -> None:
        pairs = zip(self._groups, self._own, strict=False)
        self.factors = [float(group["lr"] / own) if own else 1.0 for group, own in pairs]
