"""Steering an optimizer inside a training loop that somebody else owns.

This module also runs in a script's own interpreter, which may not have lrsearch. So it imports
only torch and the standard library, and keeps to Python 3.8 and torch 2.0.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from types import FrameType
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

    So schedulers and other code of the owner see nothing, and cannot compound a factor. A step
    that calls another step, as `super().step()` and wrappers do, counts once.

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
        self._outer_call: FrameType | None = None
        self.steps = 0
        self.rates: tuple[float, ...] = ()

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.callback(self._end_call)
            undo.enter_context(register_optimizer_step_pre_hook(uncompiled(self._enter)))
            undo.enter_context(register_optimizer_step_post_hook(uncompiled(self._leave)))
            yield

    def _enter(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        calls = _step_calls()
        if self._outer_call in calls:
            self._steer_inner(optimizer)
            return None
        self._end_call()  # a step that raised an error never left
        if self._rates_for(optimizer) is None:
            return None
        self._outer_call = calls[0]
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
            return args, {**kwargs, "closure": owners_closure}
        return (args[0], owners_closure, *args[2:]), kwargs

    def _leave(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._outer_call and self._outer_call not in _step_calls()[1:]:
            self._end_call()
            self.steps += 1
            self._after()

    def _steer_inner(self, optimizer: Optimizer) -> None:
        """An inner optimizer that neither shares nor copies the outer one's rates gets its own."""
        if not any(group["lr"] is rate for group in optimizer.param_groups for rate in self.rates):
            outer_rates = self.rates
            self._set_rates(optimizer)
            self.rates = (*outer_rates, *self.rates)

    def _set_rates(self, optimizer: Optimizer) -> None:
        self.rates = tuple(self._rates_for(optimizer) or ())
        for index, rate in enumerate(self.rates):
            group = optimizer.param_groups[index]
            self._owners_rates.append((group, group["lr"]))
            group["lr"] = rate

    def _put_back(self) -> None:
        while self._owners_rates:
            group, rate = self._owners_rates.pop()
            group["lr"] = rate

    def _end_call(self) -> None:
        self._put_back()
        self._outer_call = None


def uncompiled(hook: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps `torch.compile` from tracing a hook, as it would in a compiled step."""
    disable = getattr(torch, "_disable_dynamo", None)
    # It needs a plain function, and a hook may be a method.
    return disable(lambda *args, **kwargs: hook(*args, **kwargs)) if disable else hook


_TORCH_OPTIMIZER_FILE = inspect.getfile(Optimizer)


def _step_calls() -> list[FrameType]:
    """The calls of an optimizer's `step` that are under way, the innermost first."""
    calls, frame = [], inspect.currentframe()
    while frame:
        code = frame.f_code
        if code.co_filename == _TORCH_OPTIMIZER_FILE and "wrapper" in code.co_name:
            calls.append(frame)
        frame = frame.f_back
    return calls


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
