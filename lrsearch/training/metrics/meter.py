"""Running means of a loss, its components and metrics. Adding to them makes no device wait."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lrsearch.core.errors import InputError
from lrsearch.core.records import Scores
from lrsearch.training.device.memory import wait_for
from lrsearch.training.job import Job
from lrsearch.training.metrics import functions as collected
from lrsearch.training.metrics.building import is_stateful
from lrsearch.training.metrics.feed import MetricFeed
from lrsearch.training.nested import is_plain, map_tensors
from lrsearch.training.state.encoding import Decoder, Encoder
from lrsearch.training.step.forward import ROWS, TERMS, WEIGHTS, components, main_output

Postprocess = Callable[[Any, Any], tuple[Any, Any]]

_HOST = torch.device("cpu")
_BAD_STEPS_KEPT = 8
_TERM = "(term)"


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
    """Weighted means over batches, so that each batch counts for what its loss is a mean over.

    Attributes:
        undefined: The names that were NaN for some batch. They have no mean until this is cleared.
        bad_steps: The latest steps at which the loss turned NaN or infinite.
        is_lenient: Whether a function metric may raise ValueError, for want of enough data.
    """

    def __init__(
        self, metrics: Mapping[str, Any], post: Postprocess | None, job: Job, is_training: bool
    ) -> None:
        self._device, self._warn = job.runtime.device, job.warn
        self.metrics = {
            n: deepcopy(m).to(self._device) for n, m in metrics.items() if is_stateful(m)
        }
        self._feeds = {name: MetricFeed(metric) for name, metric in self.metrics.items()}
        self._functions = {name: m for name, m in metrics.items() if not is_stateful(m)}
        self.has_metrics, self._postprocess = bool(metrics), post
        self.is_lenient = self._is_training = is_training
        self._limit = collected.TRAINING_BYTES if is_training else collected.VALIDATION_BYTES
        self.bad_steps: list[int] = []
        self._was_finite = True
        self.reset()

    def reset(self) -> None:
        self.sums: dict[str, float] = {}
        self.weights: dict[str, float] = {}
        self.undefined: set[str] = set()
        self._unread: list[tuple[str, Any, Any, int]] = []
        self._batches: list[collected.Batch] | None = []  # None once they could not be kept
        self._bytes = 0
        for feed in self._feeds.values():
            feed.reset()

    def add(self, output: Mapping[str, Any], is_sum: bool = False, step: int = 0) -> None:
        """Count a step's output. If its loss `is_sum`, it is divided by its weight."""
        weights = output.get(WEIGHTS, {})
        for name, value in components(output).items():
            weight = weights.get(name, output["weight"])
            if isinstance(value, Tensor):  # a component may be a parameter, which will change
                value = value.detach() if name == "loss" else value.detach().clone()
            self._unread.append((name, value / weight if is_sum else value, weight, step))
        terms = output.get(TERMS, ())
        for place, (value, count) in enumerate(terms):
            weight = output[ROWS] if count is None else count
            self._unread.append((f"{_TERM} {place} of {len(terms)}", value, weight, step))
        if self.has_metrics:
            self.add_predictions(output)

    def add_predictions(self, output: Mapping[str, Any]) -> None:
        if not (pair := for_metrics(output, self._postprocess)):
            return
        for feed in self._feeds.values():
            feed.add(*pair)
        if self._functions and self._batches is not None:
            self._batches.append(batch := (collected.on_host(pair), output[ROWS]))
            self._bytes += collected.size_of(batch)
            if self._is_training and not _can_be_saved(pair):
                self._cannot_see_all("a checkpoint cannot hold its inputs")
                self._batches = None
            elif self._bytes > self._limit:
                self._cannot_see_all(f"its inputs take more than {self._limit >> 20} MiB")
                self._batches = None

    def mean(self, name: str) -> float | None:
        """The weighted mean, or None if nothing was added. This waits for the device."""
        self._catch_up()
        if name in self.undefined:
            return math.nan
        return self.sums[name] / self.weights[name] if self.weights.get(name) else None

    def read(self) -> Scores:
        self._catch_up()
        values: dict[str, Any] = {name: self.mean(name) for name in self.sums}
        _add_up_terms(values)
        batches = self._batches or ()
        for name, function in self._functions.items() if batches else ():
            try:
                values |= collected.apply(name, function, batches, self._device, self.is_lenient)
            except collected.UnevenError:
                self._cannot_see_all("the batches differ in shape", name)
        for name, feed in self._feeds.items():
            if feed.batches:
                feed.flush()
                values |= collected.flattened(name, _computed(feed.metric))
        numbers = {k: float(v) for k, v in components(values).items()}
        return {name: value for name, value in numbers.items() if math.isfinite(value)}

    def _catch_up(self) -> None:
        """Bring the batches' values from the device, all at once, and add them up in order."""
        unread, self._unread = self._unread, []
        numbers = iter(_as_floats((x for entry in unread for x in entry[1:3]), self._device))
        for (name, _, _, step), value, weight in zip(unread, numbers, numbers, strict=True):
            self.sums.setdefault(name, 0.0)
            if math.isnan(value) and weight != 0:
                self.undefined.add(name)
            elif weight > 0:
                self.sums[name] += value * weight
                self.weights[name] = self.weights.get(name, 0.0) + weight
            if name == "loss":
                if self._was_finite and not math.isfinite(value):
                    self.bad_steps = [*self.bad_steps, step][-_BAD_STEPS_KEPT:]
                self._was_finite = math.isfinite(value)

    def _cannot_see_all(self, why: str, name: str | None = None) -> None:
        """Refuse a function metric, or in training leave it out. A mean of parts is wrong."""
        problem = (
            f"The metric {name or ', '.join(self._functions)} is a function, which must see all "
            f"the data at once, but {why}"
        )
        way_out = "Use postprocess to shrink or pad what it gets, or give a torchmetrics metric."
        if not self._is_training:
            raise InputError(f"{problem}. {way_out}")
        self._warn(f"{problem} in training, so it has no value there. {way_out}")

    def state_dict(self) -> dict[str, Any]:
        self._catch_up()
        for feed in self._feeds.values():
            feed.flush()
        batches: Any = self._batches
        if batches:
            wait_for(self._device)
            batches = list(map(Encoder({}, _HOST), batches)) if self._is_training else batches
        return {
            "sums": self.sums,
            "weights": self.weights,
            "undefined": sorted(self.undefined),
            "metrics": {n: (f.batches, f.metric.metric_state) for n, f in self._feeds.items()},
            "batches": batches,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.reset()
        self.sums = {name: float(total) for name, total in state["sums"].items()}
        self.weights = {name: float(weight) for name, weight in state["weights"].items()}
        self.undefined, batches = set(state["undefined"]), state["batches"]
        if batches is not None:
            batches = list(map(Decoder({}, _HOST), batches) if self._is_training else batches)
        self._batches, self._bytes = batches, sum(map(collected.size_of, batches or ()))
        metrics = map_tensors(lambda t: t.to(self._device, copy=True), state["metrics"])
        for name, (count, values) in metrics.items():
            self._feeds[name].batches = count
            for attribute, value in values.items():
                setattr(self.metrics[name], attribute, value)


def _add_up_terms(means: dict[str, Any]) -> None:
    """Where a loss's terms have different denominators, its mean is the sum of their means."""
    terms = {name: means.pop(name) for name in list(means) if name.startswith(_TERM)}
    is_regular = len({name.rpartition(" of ")[2] for name in terms}) == 1
    if is_regular and len(terms) > 1 and None not in terms.values():
        total = sum(terms.values())
        if means["loss"] is None or not math.isclose(total, means["loss"], rel_tol=1e-6):
            means["loss"] = total


def _can_be_saved(pair: Any) -> bool:
    def without_arrays(leaf: Any) -> Any:
        return None if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf" else leaf

    return is_plain(
        map_tensors(lambda t: None if type(t) is Tensor else object(), pair, without_arrays)
    )


def _as_floats(values: Iterable[Any], device: torch.device) -> list[float]:
    """Numbers and single-valued tensors as floats, with one read from the device."""
    numbers, alike = list(values), defaultdict[Any, list[int]](list)
    for place, value in enumerate(numbers):
        if isinstance(value, Tensor):
            alike[value.dtype, value.device, value.shape].append(place)
    dtype = torch.float32 if device.type == "mps" else torch.float64
    stacks = [torch.stack([numbers[place] for place in places]) for places in alike.values()]
    read = torch.cat([s.flatten().to(device, dtype) for s in stacks]).tolist() if stacks else []
    for place, number in zip(itertools.chain(*alike.values()), read, strict=True):
        numbers[place] = number
    return [float(number) for number in numbers]


def _computed(metric: Any) -> Any:
    try:
        # The instance's `compute` would also gather from other ranks, which is the executor's job.
        return type(metric).compute(metric)
    except ValueError:
        if not hasattr(metric, "lrsearch_layout"):
            raise
        return None  # R² of a single sample, say
