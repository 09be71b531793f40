"""Whether `precision: auto` may take half precision: only where it costs no accuracy.

A regression's gradient is the difference of prediction and target. As training closes that gap,
rounding takes it over, however well the first step agreed. A classifier's gradient stays as exact
as its scores are. So half precision is for classifiers whose inputs and gradients survive it.
"""

import textwrap
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lrsearch.training.branches.scratch import scratch_replica, simplified
from lrsearch.training.device.memory import is_out_of_memory
from lrsearch.training.device.runtime import HALF_TYPES, configured
from lrsearch.training.job import Job
from lrsearch.training.nested import cloned, tensors_in
from lrsearch.training.randomness import seed_globals
from lrsearch.training.state.attributes import named_parameters

_CLASS_LOSSES = (
    functional.cross_entropy,
    functional.nll_loss,
    functional.binary_cross_entropy_with_logits,
    functional.ctc_loss,
)
_GRADIENT_ERROR = 0.5
"""The share of a layer's gradient that rounding may change. Another batch changes it by more."""
_INPUT_ERROR = 0.1
"""The share of a feature's spread that rounding may change."""
_SCALER_TRIES = 8
"""A gradient scaler starts high, and halves its scale after each step that overflows."""
_NO_MEMORY = "out of memory"


@dataclass(frozen=True)
class _Step:
    """One step's gradients on the host, joined for each layer, or why there are none."""

    gradients: dict[str, Tensor]
    is_classifier: bool = False
    fault: str | None = None


def harm_of_half_precision(job: Job, batch: Any) -> str | None:
    """Why the job must not train in the half precision of its runtime, or None if it may."""
    name = job.runtime.precision
    full_job = replace(job, runtime=replace(job.runtime, precision="fp32", tf32=False))
    half, full = _try_step(job, batch), _try_step(full_job, batch)
    if half.fault:
        return None if full.fault else f"the task fails in {name}: {half.fault}"
    if full.fault and full.fault != _NO_MEMORY:  # weights in half precision with inputs in fp32
        return None
    if not half.is_classifier:
        return f"the loss is not cross-entropy alone, and {name} would limit how small it gets"
    if any(_is_blurred(tensor, HALF_TYPES[name]) for tensor in tensors_in(batch)):
        return f"the inputs differ in more digits than {name} has"
    layers = _differing_layers(half, full, full)
    if layers:
        # Allow for two harmless causes. A GPU draws other dropout masks in half precision, and any
        # nudge to the weights of an untrained ResNet-50 changes its gradient completely.
        nudged = _try_step(full_job, batch, seed=1, weights_as=HALF_TYPES[name])
        layers = _differing_layers(half, full, nudged)
    return f"{name} spoils the gradient of {layers[0] or 'the model'}" if layers else None


def _try_step(job: Job, batch: Any, seed: int = 0, weights_as: torch.dtype | None = None) -> _Step:
    with configured(job.runtime, job.study.deterministic):
        try:
            return _step(simplified(job), batch, seed, weights_as)
        except Exception as error:  # if the fault is the task's own, training will show it
            words = textwrap.shorten(str(error), 120) or type(error).__name__
            return _Step({}, fault=_NO_MEMORY if is_out_of_memory(error) else words)


def _step(job: Job, batch: Any, seed: int, weights_as: torch.dtype | None) -> _Step:
    """Compute gradients as training does, with its autocast and its gradient scaler."""
    replica = scratch_replica(job)
    updater, parameters = replica.updater, named_parameters(replica.state)
    for parameter in parameters.values():
        if weights_as and parameter.dtype == torch.float32:
            parameter.detach().copy_(parameter.detach().to(weights_as))
    for _ in range(_SCALER_TRIES if updater.scaler.is_enabled() else 1):
        seed_globals(seed, job.runtime.device)
        with _RoundingWatcher() as watcher:
            loss = replica.train_forward(cloned(batch))["loss"]
        if not loss.isfinite():
            return _Step({}, fault="the loss is not finite")
        is_classifier = watcher.rounds_only_class_scores(loss)
        updater.backward(loss, weight=1, accumulate=1)
        updater.unscale()
        gradients = _gradients_by_layer(parameters)
        if all(each.isfinite().all() for each in gradients.values()):
            return _Step(gradients, is_classifier)
        updater.scaler.update()
        updater.clear()
    return _Step({}, fault="the gradients are not finite")


def _gradients_by_layer(parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A bias is joined to its weight, since before a normalisation its own gradient is noise."""
    parts = defaultdict[str, list[Tensor]](list)
    for name, parameter in parameters.items():
        if parameter.grad is not None:
            parts[name.rpartition(".")[0]].append(parameter.grad.cpu().to_dense().flatten())
    return {layer: torch.cat(parts.pop(layer)) for layer in list(parts)}


def _differing_layers(half: _Step, full: _Step, nudged: _Step) -> list[str]:
    layers = []
    for layer, gradient in full.gradients.items():
        error, harmless = (_size(gradient - s.gradients.get(layer, 0)) for s in (half, nudged))
        if error > _GRADIENT_ERROR * _size(gradient) + 2 * harmless:
            layers.append(layer)
    return layers


def _size(tensor: Tensor) -> float:
    return float(tensor.abs().float().norm())


def _is_blurred(inputs: Tensor, half: torch.dtype) -> bool:
    """Whether rounding merges two samples, or drowns a feature, as it does a column of years."""
    if inputs.dtype != torch.float32 or inputs.layout != torch.strided:
        return False
    if inputs.dim() not in (2, 3) or len(inputs) < 2 or not inputs.numel():
        return False
    exact = inputs.detach().cpu().nan_to_num(0, 0, 0)
    rounded = exact.to(half).float()
    if len(rounded.unique(dim=0)) < len(exact.unique(dim=0)):
        return True
    spread, error = (each.flatten(0, -2).std(0) for each in (exact, rounded - exact))
    return bool((error > _INPUT_ERROR * spread).any())


class _RoundingWatcher(TorchFunctionMode):
    """Notes the nodes of the autograd graph that are in half precision, and the class losses."""

    def __init__(self) -> None:
        super().__init__()
        self._rounded, self._class_losses = set[Any](), set[Any]()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        for tensor in (each for each in tensors_in(result) if each.grad_fn):
            if function in _CLASS_LOSSES:
                self._class_losses.add(tensor.grad_fn)
            elif tensor.dtype in HALF_TYPES.values():
                self._rounded.add(tensor.grad_fn)
        return result

    def rounds_only_class_scores(self, loss: Tensor) -> bool:
        """Whether there is a class loss, and no rounded value reaches `loss` but through one."""
        waiting, seen = [loss.grad_fn], set[Any]()
        while waiting:
            if (node := waiting.pop()) is not None and node not in seen:
                seen.add(node)
                if node not in self._class_losses:
                    waiting += [earlier for earlier, _ in node.next_functions]
        return bool(seen & self._class_losses) and not seen & self._rounded
