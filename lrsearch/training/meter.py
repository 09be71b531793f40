"""Running sums of a loss, its components and metrics. They stay on the device until read."""

import math
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from lrsearch.core.records import Scores
from lrsearch.training.forward import components, main_output
from lrsearch.training.metrics import arranged, flattened, is_stateful
from lrsearch.training.nested import cloned, map_tensors

Postprocess = Callable[[Any, Any], tuple[Any, Any]]


def for_metrics(output: Mapping[str, Any], post: Postprocess | None) -> tuple[Any, Any] | None:
    """The predictions and targets that metrics see, if a step's output has any."""
    if output.get("predictions") is None or output.get("targets") is None:
        return None
    predictions = map_tensors(_in_full_precision, output["predictions"])
    targets = output["targets"]
    return post(predictions, targets) if post else (main_output(predictions), targets)


def _in_full_precision(tensor: Tensor) -> Tensor:
    is_half = tensor.dtype in (torch.float16, torch.bfloat16)
    return tensor.detach().float() if is_half else tensor.detach()


class Meter:
    """Weighted means over batches, so that a short last batch counts only for its samples."""

    def __init__(
        self, metrics: Mapping[str, Any], postprocess: Postprocess | None, device: torch.device
    ) -> None:
        self.metrics = {n: deepcopy(m).to(device) for n, m in metrics.items() if is_stateful(m)}
        self._updates = dict.fromkeys(self.metrics, 0)
        self._functions = {name: m for name, m in metrics.items() if not is_stateful(m)}
        self.has_metrics = bool(metrics)
        self._postprocess, self._device = postprocess, device
        self._dtype = torch.float32 if device.type == "mps" else torch.float64
        self.sums: dict[str, Tensor] = {}
        self.weights: dict[str, Any] = {}

    def add(self, output: Mapping[str, Any], is_sum: bool = False) -> None:
        weight = output["weight"]
        for name, value in components(output).items():
            self.add_value(name, value / weight if is_sum else value, weight)
        if self.has_metrics:
            self.add_predictions(output)

    def add_predictions(self, output: Mapping[str, Any]) -> None:
        if not (pair := for_metrics(output, self._postprocess)):
            return
        for name, metric in self.metrics.items():
            metric.update(*arranged(metric, *pair))
            self._updates[name] += 1
        for name, function in self._functions.items():
            for column, value in flattened(name, function(*pair)).items():
                self.add_value(column, value, output["weight"])

    def add_value(self, name: str, value: Any, weight: Any) -> None:
        if name not in self.sums:
            self.sums[name] = torch.zeros((), dtype=self._dtype, device=self._device)
        if isinstance(value, Tensor):
            value = value.detach().reshape(()) if value.dim() else value.detach()
        if isinstance(weight, Tensor):
            self.sums[name].add_(torch.where(weight > 0, value * weight.to(self._dtype), 0))
        elif weight:
            self.sums[name].add_(value, alpha=weight)
        self.weights[name] = self.weights.get(name, 0) + weight

    def mean(self, name: str) -> float | None:
        """The weighted mean, or None if nothing was added. This waits for the device."""
        if name not in self.sums:
            return None
        return float(self.sums[name]) / weight if (weight := float(self.weights[name])) else None

    def read(self) -> Scores:
        values: dict[str, Any] = {name: self.mean(name) for name in self.sums}
        for name, metric in self.metrics.items():
            if self._updates[name]:
                values |= flattened(name, _computed(metric))
        numbers = {k: float(v) for k, v in components(values).items()}
        return {name: value for name, value in numbers.items() if math.isfinite(value)}

    def reset(self) -> None:
        self.sums, self.weights = {}, {}
        for name, metric in self.metrics.items():
            if self._updates[name]:
                metric.reset()
                self._updates[name] = 0

    def state_dict(self) -> dict[str, Any]:
        metrics = {n: (self._updates[n], m.metric_state) for n, m in self.metrics.items()}
        return {"sums": self.sums, "weights": self.weights, "metrics": metrics}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.reset()
        sums, self.weights, metrics = cloned((state["sums"], state["weights"], state["metrics"]))
        self.sums = {name: total.to(self._device, self._dtype) for name, total in sums.items()}
        self.weights, metrics = map_tensors(lambda t: t.to(self._device), (self.weights, metrics))
        for name, (count, values) in metrics.items():
            self._updates[name] = count
            for attribute, value in values.items():
                setattr(self.metrics[name], attribute, value)


def _computed(metric: Any) -> Any:
    try:
        # The instance's `compute` would also gather from other ranks, which is the executor's job.
        return type(metric).compute(metric)
    except ValueError:
        if not hasattr(metric, "lrsearch_layout"):
            raise
        return None  # R² of a single sample, say
