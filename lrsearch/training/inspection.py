"""Checking and describing a task before training, with a batch or two."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lrsearch.config.resolved import plain
from lrsearch.core.errors import InputError
from lrsearch.core.records import Branch
from lrsearch.task import Callback, PreparedTask, Task
from lrsearch.training.batches import BatchSource
from lrsearch.training.forward import Forward
from lrsearch.training.hyperparameters import optimizer_settings, own_rates
from lrsearch.training.job import Job
from lrsearch.training.nested import cloned, tensors_in, to_host
from lrsearch.training.pool import ReplicaPool, on_device
from lrsearch.training.replica import Replica
from lrsearch.training.runtime import RuntimeOptions

_IMPLEMENTATION_FLAGS = ("fused", "foreach", "capturable", "differentiable")


def check_task(task: Any) -> Task:
    """Refuse a task whose parts are of the wrong type, or do not belong together."""
    if not isinstance(task, Task):
        raise InputError(f"The task function should return a lrsearch.Task, not {_kind(task)}.")
    if not isinstance(task.model, nn.Module):
        raise InputError(f"The model should be a torch.nn.Module, not {_kind(task.model)}.")
    if not isinstance(task.optimizer, Optimizer):
        raise InputError(f"The optimizer should be a torch Optimizer, not {_kind(task.optimizer)}.")
    if not (callable(task.loss) or callable(task.step)):
        raise InputError("Give a loss, or a step function: step=fn(model, batch).")
    for callback in task.callbacks:
        if not isinstance(callback, Callback):
            raise InputError(f"A callback should be a lrsearch.Callback, not {_kind(callback)}.")
    modules = [part for part in (task.model, task.loss) if isinstance(part, nn.Module)]
    known = {id(parameter) for module in modules for parameter in module.parameters()}
    if any(id(p) not in known for group in task.optimizer.param_groups for p in group["params"]):
        raise InputError(
            "The optimizer has parameters that belong to neither the model nor the loss, so "
            "branches could not have their own. Was it made for another model?"
        )
    own_rates(task.optimizer)
    return task


def _kind(value: Any) -> str:
    return f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__


def materialize(task: Task, batch: Any) -> None:
    """Give lazy layers their shapes, so that all branches start from the same weights."""
    if any(map(is_lazy, task.model.parameters())):
        with torch.no_grad():
            Forward(task)(task.model.eval(), to_host(batch))


def first_output(task: Task, runtime: RuntimeOptions, batch: Any) -> dict[str, Any]:
    """The step's output for one validation batch."""
    task = on_device(task, runtime)
    with torch.no_grad(), runtime.autocast():
        return Forward(task)(task.model.eval(), cloned(batch))


def scratch_replicas(job: Job, count: int) -> list[Replica]:
    """Throwaway replicas in the initial state, without the user's callbacks."""
    pool = ReplicaPool(replace(job.task, callbacks=()), job)
    replicas = [pool.take() for _ in range(count)]
    for replica in replicas:
        replica.load_branch(Branch(0, None, {"lr": pool.setter.own_value("lr")}), pool.initial)
    return replicas


def dry_run(job: Job, batch: Any, steps: int = 2) -> Replica:
    """A throwaway replica, after a few training steps on one batch."""
    [replica] = scratch_replicas(job, 1)
    for _ in range(steps):
        replica.train_step(cloned(batch), None)
    return replica


def frozen_parameters(job: Job, batch_source: BatchSource, is_varied: bool) -> frozenset[str]:
    """The parameters that branches can share.

    A parameter without gradients may still change. A dry run shows whether the step changes it, as
    a momentum encoder's does. Callbacks could unfreeze it at any time, so with them none is shared.
    """
    model = job.task.model
    fixed = {n: p for n, p in model.named_parameters(remove_duplicate=False) if not p.requires_grad}
    if not fixed or job.task.callbacks or job.applies or is_varied:
        return frozenset()
    after = dry_run(job, batch_source.opening(1)[0]).state.model
    return frozenset(
        n for n, p in fixed.items() if torch.equal(p.cpu(), after.get_parameter(n).cpu())
    )


def fingerprint(
    task: PreparedTask, lengths: Mapping[str, Any], batches: Mapping[str, Any]
) -> dict[str, Any]:
    """What must stay the same for a run to resume. Data is judged by its first batches."""
    weights = {n: t for n, t in task.model.state_dict().items() if isinstance(t, torch.Tensor)}
    settings = optimizer_settings(task.optimizer)
    optimizer = {"class": type(task.optimizer).__name__, "lr": own_rates(task.optimizer)}
    loss = type(task.loss)
    return plain(
        {
            "model": {name: str(list(tensor.shape)) for name, tensor in weights.items()},
            "optimizer": optimizer
            | {k: v for k, v in settings.items() if k not in _IMPLEMENTATION_FLAGS},
            "loss": loss.__name__ if loss.__module__.startswith("torch.nn") else None,
            "callbacks": [type(callback).__name__ for callback in task.callbacks],
            "data": {
                **lengths,
                "checksum": task.data_digest,
                **{f"first {name} batch": _signature(batch) for name, batch in batches.items()},
            },
        }
    )


def _signature(batch: Any) -> dict[str, Any]:
    """A few numbers that differ between data sets, but hardly between devices."""
    profile: dict[str, Any] = {}
    for number, tensor in enumerate(t for t in tensors_in(batch) if not t.is_sparse):
        values = tensor.detach().cpu().flatten()
        sizes = (values if tensor.dtype == torch.bool else values.abs()).double()
        slope = torch.linspace(0, 2, len(sizes), dtype=torch.float64)
        profile[f"shape {number}"] = str(list(tensor.shape))
        profile[f"weighted sum {number}"] = float(sizes.nan_to_num(0, 0, 0) @ slope)
    return profile
