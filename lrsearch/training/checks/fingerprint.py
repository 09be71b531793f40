"""A few numbers that tell one task from another: its settings, its data and what it computes.

They are measured by running the task, so no code is read. They are sums, not hashes, since another
processor rounds differently and is still training the same task.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from lrsearch.config.resolved import plain
from lrsearch.task import PreparedTask, Task
from lrsearch.training.branches.evaluation import evaluate, evaluation_mode
from lrsearch.training.branches.scratch import scratch_replica, simplified
from lrsearch.training.checks.rehearsal import undoing_trials
from lrsearch.training.data.batch_source import BatchSource
from lrsearch.training.job import Job
from lrsearch.training.nested import cloned, tensors_in
from lrsearch.training.optimizers.hyperparameters import optimizer_settings, own_rates
from lrsearch.training.randomness import seed_globals

_IMPLEMENTATION_FLAGS = ("foreach", "fused", "capturable", "differentiable")
_MOST_BATCHES, _MOST_VALUES = 1000, 2**21
"""So much of a loader's first pass is read. That is all of a small data set, and takes about a
second of a large one."""
_SCORED_BATCHES = 4


def settings_fingerprint(task: Task) -> dict[str, Any]:
    """What snapshots are laid out by, and so cannot change while a run goes on."""
    settings, loss = optimizer_settings(task.optimizer), type(task.loss)
    state = task.model.state_dict()
    optimizer = {"class": type(task.optimizer).__name__, "lr": own_rates(task.optimizer)}
    return plain(
        {
            "model": {n: str(list(t.shape)) for n, t in state.items() if isinstance(t, Tensor)},
            "frozen": [n for n, p in task.model.named_parameters() if not p.requires_grad],
            "optimizer": optimizer
            | {k: v for k, v in settings.items() if k not in _IMPLEMENTATION_FLAGS},
            "loss": loss.__name__ if loss.__module__.startswith("torch.nn") else None,
            "callbacks": [type(callback).__name__ for callback in task.callbacks],
        }
    )


def data_fingerprint(task: PreparedTask, source: BatchSource, steps: int) -> dict[str, Any]:
    """Of the validation data, and of the training batches in an epoch of so many `steps`."""
    return {
        "validation batches": source.valid_length,
        "checksum": task.data_digest,
        "first training batch": batch_fingerprint(source.opening(1)[0]),
        "first validation batch": batch_fingerprint(source.first_validation()),
        "training data": pass_fingerprint(map(source.training, range(steps))),
        "validation data": pass_fingerprint(batch for _, batch in source.validation()),
    }


def batch_fingerprint(batch: Any) -> dict[str, Any]:
    profile: dict[str, Any] = {}
    for number, tensor in enumerate(_dense_tensors(batch)):
        values = tensor.flatten()
        sizes = (values if tensor.dtype == torch.bool else values.abs()).double()
        slope = torch.linspace(0, 2, len(sizes), dtype=torch.float64, device="cpu")
        profile[f"shape {number}"] = str(list(tensor.shape))
        profile[f"weighted sum {number}"] = float(sizes.nan_to_num(0, 0, 0) @ slope)
    return profile


def pass_fingerprint(batches: Iterable[Any]) -> dict[str, float]:
    """A sum for each type of value, so that large inputs do not drown a change of the labels.

    Each value gets a weight of its own between -1 and 1, so its sign and its place count too.
    """
    parts, count = defaultdict[str, list[Tensor]](list), 0
    for batch in itertools.islice(batches, _MOST_BATCHES):
        for tensor in _dense_tensors(batch):
            values = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).flatten()
            name = f"{tensor.dim()}-dimensional {str(tensor.dtype).removeprefix('torch.')}"
            parts[name].append(values[:_MOST_VALUES].to(torch.float64, copy=True))
            count += len(values)
        if count >= _MOST_VALUES:
            break
    sums = {}
    for name, tensors in parts.items():
        values = torch.cat(tensors).nan_to_num(0, 0, 0)
        weights = torch.arange(len(values), dtype=torch.float64, device="cpu").mul_(2.4).cos_()
        # The norm keeps the sum away from 0, where any rounding would be a large relative change.
        sums[name] = float(4 * values.norm() + values @ weights)
    return sums


def _dense_tensors(batch: Any) -> list[Tensor]:
    dense = (t for t in tensors_in(batch) if t.layout == torch.strided and not t.is_nested)
    return [tensor.detach().cpu() for tensor in dense]


def callback_settings(task: Task) -> dict[str, float]:
    """The numbers that the callbacks start with. A callback may write files, so none is run."""
    return {
        f"{type(callback).__name__}.{name}": float(value)
        for callback in task.callbacks
        for name, value in callback.state_dict().items()
        if isinstance(value, int | float) and math.isfinite(value)
    }


def runners_first_step(job: Job, source: BatchSource) -> dict[str, float]:
    """What the task computes from its starting weights: a few scores, and one training step."""
    job, found = simplified(job), dict[str, float]()
    # Training itself will show an error. It may also be only for want of the callbacks.
    with undoing_trials(job.task), suppress(Exception):
        replica = scratch_replica(job)
        replica.valid_meter.is_lenient = True
        with evaluation_mode([replica], "raw", job, source):
            batches = itertools.islice(source.validation(), _SCORED_BATCHES)
            [(scores, _)] = evaluate([replica], batches, "valid", job)
        found |= {f"the starting weights' valid_{name}": value for name, value in scores.items()}

        trained = {n: p for n, p in replica.state.model.named_parameters() if p.requires_grad}
        gradients: list[Tensor] = []
        for parameter in trained.values():
            parameter.register_hook(lambda gradient: gradients.append(_norm(gradient)))
        batch = cloned(source.opening(1)[0])  # first, since loading it seeds the generators too
        seed_globals(job.study.seed, job.runtime.device)
        replica.train_step(batch, None)
        start: Mapping[str, Tensor] = dict(job.task.model.named_parameters())
        moves = [_norm(p.detach().cpu() - start[n].detach()) for n, p in trained.items()]
        found["the first step's loss"] = replica.meter.mean("loss") or 0.0
        found["the size of the first gradient"] = math.hypot(*map(float, gradients))
        found["the size of the first step"] = math.hypot(*map(float, moves))
    return {name: value for name, value in found.items() if math.isfinite(value)}


def _norm(tensor: Tensor) -> Tensor:
    values = tensor.coalesce().values() if tensor.is_sparse else tensor
    return values.detach().abs().float().norm()
