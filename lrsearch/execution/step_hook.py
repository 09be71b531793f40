"""Steering an optimizer inside a training loop that somebody else owns.

This module imports only torch and the standard library, so that it also runs in an interpreter
that does not have lrsearch.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)


class StepHook:
    """Sets each group's rate for an optimizer's step, and then puts the owner's rate back.

    So schedulers and other code of the owner see nothing, and cannot compound a factor.

    Args:
        rates_for: The rates of an optimizer's next step, or None to leave that optimizer alone.
        before: Called once the step's gradients are there.
        after: Called once the weights have moved.

    Attributes:
        steps: How many steps it has steered.
        rates: Those of the last one.
    """

    def __init__(
        self,
        rates_for: Callable[[Optimizer], Sequence[float] | None],
        before: Callable[[], None] = lambda: None,
        after: Callable[[], None] = lambda: None,
    ) -> None:
        self._rates_for, self._before, self._after = rates_for, before, after
        self._owners_rates: list[tuple[dict[str, Any], Any]] = []
        self._depth = 0  # a step that calls `super().step()` fires the hooks again
        self.steps, self.rates = 0, tuple[float, ...]()

    @contextmanager
    def installed(self) -> Iterator[None]:
        try:
            with (
                register_optimizer_step_pre_hook(self._enter),
                register_optimizer_step_post_hook(self._leave),
            ):
                yield
        finally:
            self._put_back()
            self._depth = 0

    def _enter(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if self._depth:
            self._depth += 1
            return None
        if self._rates_for(optimizer) is None:
            return None
        self._depth = 1
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._before()
            self._set_rates(optimizer)
            return None

        def owners_closure() -> Any:
            """Lightning runs a whole training step in here, which may read or set the rates."""
            self._put_back()
            loss = closure()
            self._before()
            self._set_rates(optimizer)
            return loss

        self._set_rates(optimizer)  # LBFGS reads its rate before it calls the closure
        if "closure" in kwargs:
            return args, kwargs | {"closure": owners_closure}
        return (args[0], owners_closure, *args[2:]), kwargs

    def _leave(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        is_outermost = self._depth == 1
        self._depth = max(0, self._depth - 1)
        if is_outermost:
            self._put_back()
            self.steps += 1
            self._after()

    def _set_rates(self, optimizer: Optimizer) -> None:
        self.rates = tuple(self._rates_for(optimizer) or ())
        self._owners_rates = [(group, group["lr"]) for group in optimizer.param_groups]
        for group, rate in zip(optimizer.param_groups, self.rates, strict=True):
            group["lr"] = rate

    def _put_back(self) -> None:
        for group, rate in self._owners_rates:
            group["lr"] = rate
        self._owners_rates = []


class WeightAverage:
    """A running average of named tensors. It is kept in float32 at least, whatever they are in."""

    def __init__(self, values: Mapping[str, Tensor] | None = None, count: int = 0) -> None:
        self.values, self.count = dict(values or {}), count

    @torch.no_grad()
    def add(self, tensors: Mapping[str, Tensor], share: float | None = None) -> None:
        """Move by `share` of the way to the tensors. Without one, this keeps their plain mean."""
        self.count += 1
        for name, tensor in tensors.items():
            exact = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
            if name in self.values:
                self.values[name].lerp_(exact, share or 1 / self.count)
            else:
                self.values[name] = exact.detach().clone()
