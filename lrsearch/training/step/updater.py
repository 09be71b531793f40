"""From losses to optimizer steps: accumulation, loss scaling, clipping and closures."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lrsearch.core.errors import InputError, StudyError
from lrsearch.training.job import Job
from lrsearch.training.nested import cloned, map_tensors
from lrsearch.training.state.optimizer_state import (
    group_members,
    laid_out_like,
    load_optimizer,
    regroup,
)


class Updater:
    """Owns a branch's optimizer. Accumulated gradients are part of its state.

    Attributes:
        held: The batches whose gradients wait for the optimizer's step.
        recomputed: How often the optimizer has asked for a loss to be computed again.
    """

    def __init__(
        self, optimizer: Optimizer, parameters: Mapping[str, nn.Parameter], job: Job
    ) -> None:
        self.optimizer, self._study, self._needs_closure = optimizer, job.study, job.needs.closure
        self._named, self._device = parameters, job.runtime.device
        self.is_scaled = _needs_scaler(job, self._parameters)
        self.scaler = torch.amp.GradScaler(self._device.type, enabled=self.is_scaled)
        self._clears_itself = type(optimizer).zero_grad is not Optimizer.zero_grad
        self._is_fused_sgd = type(optimizer) is torch.optim.SGD and any(
            group.get("fused") for group in optimizer.param_groups
        )
        self._moves_before_asking = False
        self.held = self.recomputed = 0
        self._divisor: Any = 1
        self._weight: Any = None

    @property
    def _parameters(self) -> list[Tensor]:
        return [p for group in self.optimizer.param_groups for p in group["params"]]

    def backward(self, loss: Tensor, weight: Any, accumulate: int) -> None:
        """Accumulate gradients by each batch's weight, as if the batches were one large batch."""
        if not self.held:
            self._weight = 0 if accumulate > 1 else None
            self._divisor = _or_one(weight) * accumulate if accumulate > 1 else 1
        if self.held or accumulate > 1:
            loss = loss * (weight / self._divisor)
            self._weight = self._weight + weight
        self.held += 1
        (self.scaler.scale(loss) if self.is_scaled else loss).backward()

    def prepare(self) -> None:
        """Make the gradients what the optimizer should see: unscaled first, then clipped."""
        self.unscale()
        if self._weight is not None:
            correction = self._divisor / _or_one(self._weight)
            for parameter in self._parameters:
                if parameter.grad is not None:
                    parameter.grad.mul_(correction)
        self._clip()

    def unscale(self) -> None:
        if self.is_scaled:
            self.scaler.unscale_(self.optimizer)

    def _clip(self) -> None:
        if self._study.clip_norm:
            nn.utils.clip_grad_norm_(self._parameters, self._study.clip_norm)
        if self._study.clip_value:
            nn.utils.clip_grad_value_(self._parameters, self._study.clip_value)

    def step(self, loss: Tensor, recompute: Callable[[], Tensor]) -> None:
        """Move the weights, and clear the gradients. `recompute` gives the batch's loss again."""
        if self._is_fused_sgd:
            self._start_momentum()
        if self.is_scaled:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        elif self._needs_closure:
            self.optimizer.step(self._closure(loss, recompute))
        else:
            self.optimizer.step()
        if self._clears_itself:
            self.optimizer.zero_grad()
        self.clear()

    def _start_momentum(self) -> None:
        """Start each momentum at zero, which without dampening gives the usual first step.

        Fused SGD itself crashes on a parameter whose first gradient comes late, and keeps
        uninitialised memory if a gradient scaler skips its first step.
        """
        state = self.optimizer.state
        for group in self.optimizer.param_groups:
            for p in group["params"] if group["momentum"] and not group["dampening"] else ():
                if p.grad is not None and state[p].get("momentum_buffer") is None:
                    state[p]["momentum_buffer"] = torch.zeros_like(p)

    def _closure(self, loss: Tensor, recompute: Callable[[], Tensor]) -> Callable[[], Any]:
        """LBFGS first asks for what is known already. SAM moves the weights before it asks."""
        parameters, batches = self._parameters, self.held
        current = [(p.detach(), p.grad) for p in parameters]
        known = [] if self._moves_before_asking else [cloned(current)]

        @torch.enable_grad()
        def closure() -> Tensor:
            pairs = list(zip(parameters, known.pop(), strict=True)) if known else []
            if pairs and all(torch.equal(p, before) for p, (before, _) in pairs):
                for parameter, (_, gradient) in pairs:
                    parameter.grad = gradient
                return loss
            # Comparing makes a GPU wait, so there the answer is remembered.
            self._moves_before_asking |= bool(pairs) and self._device.type != "cpu"
            if batches > 1:
                raise InputError(
                    f"{type(self.optimizer).__name__} computes the loss again within a step, which "
                    "does not go with accumulate. Use larger batches instead."
                )
            self.clear()
            (again := recompute()).backward()
            self._clip()
            self.recomputed += 1
            return again

        return closure

    def clear(self) -> None:
        self.held = 0
        for parameter in self._named.values():
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        gradients = [parameter.grad for parameter in self._parameters]
        return {
            "optimizer": self.optimizer.state_dict(),
            "groups": group_members(self.optimizer, self._named),
            "scaler": self.scaler.state_dict(),
            "waiting": (self.held, self._divisor, self._weight, gradients) if self.held else None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["groups"]:  # otherwise they are the task's own
            regroup(self.optimizer, state["groups"], self._named)
        load_optimizer(self.optimizer, state["optimizer"])
        if self.is_scaled:
            self.scaler = torch.amp.GradScaler(self._device.type)
            self.scaler.load_state_dict(state["scaler"] or self.scaler.state_dict())
        self.clear()
        if state["waiting"]:
            waiting = map_tensors(lambda t: t.to(self._device, copy=True), state["waiting"])
            self.held, self._divisor, self._weight, gradients = waiting
            for parameter, saved in zip(self._parameters, gradients, strict=True):
                parameter.grad = saved if saved is None else laid_out_like(parameter, saved)


def _needs_scaler(job: Job, parameters: list[Tensor]) -> bool:
    """Small gradients vanish in fp16, which autocast gives to cuDNN's RNNs even under bf16."""
    types = {parameter.dtype for parameter in parameters if parameter.requires_grad}
    if job.runtime.precision == "fp16" and torch.float16 in types:
        raise StudyError.at(
            ("precision",),
            "a gradient scaler cannot train weights that are in float16: call model.float(), or "
            "set fp32 to compute in the weights' own type",
        )
    if job.runtime.precision == "bf16" and job.runtime.device.type == "cuda":
        is_recurrent = any(isinstance(module, nn.RNNBase) for module in job.task.model.modules())
        return is_recurrent and types == {torch.float32} and not job.needs.closure
    return job.runtime.precision == "fp16"


def _or_one(weight: Any) -> Any:
    """A batch without labels has the weight 0, which nothing can be divided by."""
    return weight + (weight == 0)
