"""From losses to optimizer steps: accumulation, loss scaling and clipping."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lrsearch.training.job import Job
from lrsearch.training.nested import cloned

_IMPLEMENTATION_FLAGS = ("fused", "foreach", "capturable")


class Updater:
    """Owns a branch's optimizer. Accumulated gradients are part of its state."""

    def __init__(self, optimizer: Optimizer, job: Job) -> None:
        self.optimizer, self._study = optimizer, job.study
        self._parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self._scaling = job.runtime.precision == "fp16"
        self._device_type = job.runtime.device.type
        self.scaler = torch.amp.GradScaler(self._device_type, enabled=self._scaling)
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is closure.empty
        self.held = 0
        self._divisor: Any = 1
        self._weight: Any = 0

    def set_rates(self, rates: Sequence[float], factor: float) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * factor

    def backward(self, loss: Tensor, weight: Any, accumulate: int) -> None:
        """Accumulate gradients by each batch's weight, as if the batches were one large batch."""
        if not self.held:
            self._divisor, self._weight = weight * accumulate, 0
        if self.held or accumulate > 1:
            loss = loss * (weight / self._divisor)
            self._weight = self._weight + weight
        else:
            self._weight = self._divisor
        self.held += 1
        (self.scaler.scale(loss) if self._scaling else loss).backward()

    def prepare(self) -> None:
        """Make the gradients what the optimizer should see: unscaled first, then clipped."""
        if self._scaling:
            self.scaler.unscale_(self.optimizer)
        if self._weight is not self._divisor:
            for parameter in self._parameters:
                if parameter.grad is not None:
                    parameter.grad.mul_(self._divisor / self._weight)
        if self._study.clip_norm:
            nn.utils.clip_grad_norm_(self._parameters, self._study.clip_norm)
        if self._study.clip_value:
            nn.utils.clip_grad_value_(self._parameters, self._study.clip_value)

    def step(self, loss: Tensor, recompute: Callable[[], Tensor]) -> None:
        if self._scaling:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        elif self.needs_closure:
            self.optimizer.step(self._closure(loss, recompute))
        else:
            self.optimizer.step()
        self._clear()

    def _closure(self, loss: Tensor, recompute: Callable[[], Tensor]) -> Callable[[], Any]:
        known = [loss]  # the first evaluation has been made already

        def closure() -> Tensor:
            if known:
                return known.pop()
            self._clear()
            (again := recompute()).backward()
            return again

        return closure

    def _clear(self) -> None:
        self.held = 0
        for parameter in self._parameters:
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        gradients = [parameter.grad for parameter in self._parameters]
        waiting = (self.held, self._divisor, self._weight, gradients) if self.held else None
        scaler = self.scaler.state_dict()
        return {"optimizer": self.optimizer.state_dict(), "scaler": scaler, "waiting": waiting}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        load_optimizer(self.optimizer, state["optimizer"])
        if self._scaling:
            self.scaler = torch.amp.GradScaler(self._device_type)
            self.scaler.load_state_dict(state["scaler"] or self.scaler.state_dict())
        self._clear()
        if state["waiting"]:
            self.held, self._divisor, self._weight, gradients = cloned(state["waiting"])
            for parameter, gradient in zip(self._parameters, gradients, strict=True):
                parameter.grad = gradient if gradient is None else _like(parameter, gradient)


def load_optimizer(optimizer: Optimizer, state: Mapping[str, Any]) -> None:
    """Load a copy of `state` (torch would share its tensors), keeping `fused` and `foreach`."""
    state = cloned(state)
    for saved, own in zip(state["param_groups"], optimizer.param_groups, strict=True):
        saved.update({flag: own[flag] for flag in _IMPLEMENTATION_FLAGS if flag in own})
    optimizer.load_state_dict(dict(state))
    for parameter, entries in optimizer.state.items():
        for name, value in entries.items() if isinstance(entries, dict) else ():
            if isinstance(value, Tensor) and value.dim() > 1 and value.shape == parameter.shape:
                entries[name] = _like(parameter, value)


def _like(parameter: Tensor, value: Tensor) -> Tensor:
    """Fused kernels take for granted that gradients and state are laid out like their parameter."""
    if value.is_sparse or value.stride() == parameter.stride():
        return value.to(parameter.device)
    return torch.empty_like(parameter, dtype=value.dtype).copy_(value)
