"""A trial, as its own process sees it: note the losses, stop at a step, and take the next order."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from itertools import zip_longest
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...step_hook import WeightAverage, uncompiled
from . import forecast, same_seeds
from .link import SETTINGS, ask
from .patching import wrap
from .scaling import ScalingHook


class TrialHook(ScalingHook):
    """An order names some of the public methods to call, and the step to stop at next.

    A step's loss is the sum of all that the script has passed to `backward` for it. Copies of the
    weights stay on the host, so that a trial fits on the device if the script does.

    Attributes:
        peaks: For each optimizer that has stepped, the highest own rate of each group.
    """

    def __init__(self) -> None:
        super().__init__()
        self.optimizers: WeakValueDictionary[int, Optimizer] = WeakValueDictionary()
        self.peaks: dict[int, list[float]] = {}
        self._until = 1
        self._parts: list[Tensor] = []
        self._steps_parts: list[list[Tensor]] = []
        self._is_in_backward = self._has_gradients = self._has_warmed_up = False
        self._loss_scale: Tensor | None = None
        self._built_with = self._told_at = 0.0
        self._mean = WeightAverage()
        self._trained: dict[str, Tensor] = {}

    def install(self) -> None:
        super().install()
        wrap("torch.autograd:backward", uncompiled(self._backward))  # `Tensor.backward` calls it
        wrap("torch.optim:Optimizer.add_param_group", self._add_group)
        scaler = "torch.amp:" if hasattr(torch.amp, "GradScaler") else "torch.cuda.amp:"
        wrap(f"{scaler}GradScaler.scale", self._scale)
        wrap(f"{scaler}GradScaler.step", self._step_or_skip)

    def add_to_mean(self) -> None:
        self._mean.add(self._copy_of_weights())

    def freeze(self) -> None:
        """Put the mean in the weights' place, and keep it there."""
        self._trained = self._copy_of_weights()
        self._load(self._mean.values)

    def thaw(self) -> None:
        self._load(self._trained)
        self._mean, self._trained = WeightAverage(), {}

    def describe(self) -> None:
        """Tell what can be learned here of the script, and of the rest of its run."""
        optimizers = list(self.optimizers.values())
        ask(
            "description",
            seeds={same_seeds.process_name(): same_seeds.given},
            built_with=self._built_with,
            is_on_cpu=all(weight.is_cpu for weight in self._weights().values()),
            framework=forecast.framework_steps(),
            schedule=forecast.schedule(optimizers),
            sources=forecast.source_files(),
        )

    def _add_group(self, add: Callable[..., None], optimizer: Optimizer, param_group: Any) -> None:
        add(optimizer, param_group)
        if (rate := optimizer.param_groups[-1].get("lr")) is None:
            ask("refusal", reason=f"The script's {type(optimizer).__name__} has no rate to tune.")
        self._built_with = max(self._built_with, float(rate or 0))

    def _own_rates(self, optimizer: Optimizer) -> list[Any]:
        """A warm-up that is too long for the trial is replaced by a short one."""
        rates, self.optimizers[self._stepping] = super()._own_rates(optimizer), optimizer
        peaks = self.peaks.setdefault(self._stepping, [])
        peaks[:] = (max(float(rate), peak) for rate, peak in zip_longest(rates, peaks, fillvalue=0))
        index, known = list(self.peaks).index(self._stepping), SETTINGS["peaks"]
        if self._has_warmed_up or index >= len(known) or len(known[index]) != len(rates):
            return rates
        self._has_warmed_up = max(peaks) >= 0.999 * max(map(max, known))
        share = min(1.0, (self.step + 1) / SETTINGS["warm_up"])
        return [max(rate, share * known[index][group]) for group, rate in enumerate(rates)]

    def _backward(self, backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._is_in_backward:  # checkpointed layers call it again
            return backward(*args, **kwargs)
        if not self._has_gradients:  # LBFGS goes on to evaluate other weights
            self._note_loss(*args, **kwargs)
        self._is_in_backward = True
        try:
            return backward(*args, **kwargs)
        finally:
            self._is_in_backward, self._loss_scale = False, None

    def _note_loss(self, tensors: Any, grad_tensors: Any = None, *_: Any, **__: Any) -> None:
        weights = [grad_tensors] if isinstance(grad_tensors, Tensor) else list(grad_tensors or ())
        for index, tensor in enumerate([tensors] if isinstance(tensors, Tensor) else tensors):
            loss = tensor.detach().float()
            if index < len(weights) and weights[index] is not None:
                loss = loss * weights[index].detach()
            self._parts.append(loss.sum() / (1 if self._loss_scale is None else self._loss_scale))

    def _scale(self, scale: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        scaled = scale(scaler, outputs)
        self._loss_scale = scaler._scale.clone() if scaler.is_enabled() else None
        return scaled

    def _step_or_skip(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A step that is skipped for an overflow counts, so that trials keep the same batches."""
        before = self._hook.steps
        result = step(*args, **kwargs)
        if self._hook.steps == before and self._stepping:
            self._stepped_once()
        elif not self.step:  # until the weights first move, all trials skip alike
            self._parts = []
        return result

    def _gradients_are_there(self) -> None:
        self._has_gradients = True

    def _stepped_once(self) -> None:
        self._has_gradients = False
        if self._trained:
            self._load(self._mean.values)
        super()._stepped_once()

    def _step_ended(self) -> None:
        self._steps_parts.append(self._parts)
        self._parts = []
        if self.step < self._until:
            if time.monotonic() - self._told_at > 1:
                self._told_at = time.monotonic()
                ask("alive")
            return
        losses = [sum(map(float, parts)) if parts else None for parts in self._steps_parts]
        self._steps_parts = []
        groups = [group for each in self.optimizers.values() for group in each.param_groups]
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        ranks = torch.distributed.get_world_size() if is_distributed else 1
        if ranks > int(os.environ.get("LOCAL_WORLD_SIZE", ranks)):
            ask("refusal", reason="The script runs on several machines; tune works on one.")
        order = ask(
            "stop",
            step=self.step,
            losses=losses,
            own_rate=max(float(group["lr"]) for group in groups),
            peaks=list(self.peaks.values()),
            optimizers=[type(each).__name__ for each in self.optimizers.values()],
            ticks=forecast.ticks(),
            ranks=ranks,
        )
        self._until = order["until"]
        for action in order["actions"]:
            getattr(self, action)()

    def _weights(self) -> dict[str, Tensor]:
        """The trained weights, as `data`, so that a live graph notices no change."""
        groups = (group for each in self.optimizers.values() for group in each.param_groups)
        weights = {str(id(weight)): weight for group in groups for weight in group["params"]}
        return {
            name: _local(weight.data)
            for name, weight in weights.items()
            if weight.requires_grad or weight.grad is not None or name in self._mean.values
        }

    def _copy_of_weights(self) -> dict[str, Tensor]:
        return {name: weight.to("cpu", copy=True) for name, weight in self._weights().items()}

    def _load(self, values: dict[str, Tensor]) -> None:
        for name, weight in self._weights().items():
            if name in values:
                weight.copy_(values[name])


def _local(weight: Any) -> Tensor:
    """This rank's part of a sharded tensor."""
    return weight.to_local() if hasattr(weight, "to_local") else weight
