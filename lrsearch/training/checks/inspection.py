"""Checking and describing a task before training, with a batch or two."""

import inspect
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lrsearch.core.errors import InputError
from lrsearch.task import Callback, Task
from lrsearch.training.branches.bad_data import check_batch
from lrsearch.training.branches.scratch import dry_run, scratch_replica, simplified
from lrsearch.training.data.batch_source import BatchSource
from lrsearch.training.device.memory import is_out_of_memory, release_memory
from lrsearch.training.framework_task import FrameworkTask
from lrsearch.training.job import Job, Needs
from lrsearch.training.metrics.meter import for_metrics
from lrsearch.training.nested import cloned, map_tensors, tensors_in
from lrsearch.training.optimizers.hyperparameters import own_rates
from lrsearch.training.randomness import seed_globals
from lrsearch.training.state.attributes import (
    modules_in_eval,
    named_parameters,
    set_mode,
    start_training,
)
from lrsearch.training.state.optimizer_state import is_stock
from lrsearch.training.step.denominators import Reduction
from lrsearch.training.step.forward import Forward, main_output
from lrsearch.training.step.inputs import optional_target

_ADAPTERS = {("transformers", "Trainer"): "from_trainer(trainer)"} | {
    (package, name): "from_lightning(module, datamodule)"
    for package in ("lightning", "pytorch_lightning")
    for name in ("LightningModule", "Trainer")
}


def check_task(task: Any) -> Task:
    """Refuse a task whose parts are of the wrong type, or do not belong together."""
    if not isinstance(task, Task):
        raise InputError(_not_a_task(task))
    if not isinstance(task.model, nn.Module):
        raise InputError(f"The model should be a torch.nn.Module, not {_kind(task.model)}.")
    if not isinstance(task.optimizer, Optimizer):
        raise InputError(f"The optimizer should be a torch Optimizer, not {_kind(task.optimizer)}.")
    if not (callable(task.loss) or callable(task.step) or isinstance(task, FrameworkTask)):
        raise InputError("Give a loss, or a step function: step=fn(model, batch).")
    for name in ("step", "eval_step"):
        if not (getattr(task, name) is None or callable(getattr(task, name))):
            raise InputError(
                f"{name} should be a function fn(model, batch), not {_kind(getattr(task, name))}."
            )
    for callback in task.callbacks:
        if not isinstance(callback, Callback):
            raise InputError(f"A callback should be a lrsearch.Callback, not {_kind(callback)}.")
    modules = [part for part in (task.model, task.loss) if isinstance(part, nn.Module)]
    known = {id(parameter) for module in modules for parameter in module.parameters()}
    if any(id(p) not in known for group in task.optimizer.param_groups for p in group["params"]):
        raise InputError(
            "The optimizer has parameters that belong to neither the model nor the loss, so "
            "branches could not have their own. Was it made for another model? If they are "
            "another module's, make that a part of the model, or give it as the loss."
        )
    own_rates(task.optimizer)
    return task


def _not_a_task(value: Any) -> str:
    """What to tell somebody who gave this in place of a task."""
    message = f"The task should be a lrsearch.Task, not {_kind(value)}."
    for part in value if isinstance(value, tuple) else [value]:
        for kind in type(part).__mro__:
            if call := _ADAPTERS.get((kind.__module__.partition(".")[0], kind.__name__)):
                return f"{message} Make one with lrsearch.{call}."
    return message


def _kind(value: Any) -> str:
    return f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__


def materialize(job: Job, batch: Any) -> None:
    """Give lazy layers their shapes, so that all branches start from the same weights."""
    task = job.task
    if any(map(is_lazy, named_parameters(task).values())):
        in_eval, device = modules_in_eval(task), job.runtime.device
        if device.type != "cpu":  # the batch is there, and the step may use tensors that are too
            seed_globals(job.study.seed, device)
            for module in (part for part in (task.model, task.loss) if isinstance(part, nn.Module)):
                module.to(device)
        set_mode(task, training=False)
        Forward(task, job).evaluate(task.model, cloned(batch))
        task.model.cpu()
        start_training(task, in_eval)


def needs_closure(job: Job, batch: Any) -> bool:
    """Whether the optimizer's `step` needs a closure. Some make it optional, and then insist."""
    optimizer = job.task.optimizer
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is None or closure.default is closure.empty or is_stock(optimizer):
        return closure is not None and closure.default is closure.empty
    errors, recomputed = {}, 0
    for is_given in (True, False):
        trial = replace(simplified(job), needs=Needs(closure=is_given))
        try:
            recomputed += dry_run(trial, batch, steps=1).updater.recomputed
        except Exception as error:
            errors[is_given] = error
    if all(isinstance(errors.get(is_given), NotImplementedError) for is_given in (True, False)):
        raise InputError(
            f"{type(optimizer).__name__} cannot step ({errors[True]}). Give it a step(closure) "
            "that does all of one update, and calls the closure to compute the loss again."
        )
    return True not in errors and (False in errors or recomputed > 0)


def check_target_is_not_an_input(job: Job, batch: Any) -> None:
    """Refuse a model that predicts otherwise if it is given the target, as a margin head does."""
    if job.task.step or not (name := optional_target(job.task.model)):
        return

    def predict(**target: Any) -> tuple[Any, Any]:
        replica = scratch_replica(simplified(job))
        seed_globals(0, job.runtime.device)
        with job.runtime.autocast(), torch.no_grad():
            return replica.forward.predict(partial(replica.state.model, **target), cloned(batch))

    try:
        predictions, targets = predict()
        without, outputs = main_output(predictions), predict(**{name: targets})[0]
        alike = [each for each in tensors_in(outputs) if each.shape == without.shape]
    except Exception:  # the argument is for something else; the steps report any other fault
        return
    if alike and not any(torch.allclose(each, without, 1e-2, 1e-4, True) for each in alike):
        raise InputError(
            f"The model predicts otherwise if it gets the target as its optional argument {name}, "
            "and it is unclear whether it should. Give a function that calls the model: "
            "step=fn(model, batch)."
        )


def first_output(job: Job, batch: Any) -> tuple[Job, dict[str, Any], Reduction | None]:
    """Validate one batch. Returns the job with what that needs, the output, and the first loss
    function of torch that was called."""
    try:
        return _first_output(job, batch)
    except RuntimeError as error:
        if job.runtime.precision == "fp32":
            raise
        lacks_memory = is_out_of_memory(error)
    release_memory(job.runtime.device)
    # Weights in half precision, say, need autocast to take inputs in full precision.
    found = _first_output(
        replace(job, needs=replace(job.needs, autocast_in_validation=True)), batch
    )
    if lacks_memory:
        job.warn(
            f"A validation batch fits in memory only in {job.runtime.precision}, so scores differ "
            "a little from those of the returned model in fp32. Smaller validation batches avoid "
            "that."
        )
    return found


def _first_output(job: Job, batch: Any) -> tuple[Job, dict[str, Any], Reduction | None]:
    replica = scratch_replica(job)

    def output(seed: int) -> dict[str, Any]:
        seed_globals(seed, job.runtime.device)
        with replica.eval_weights("raw"):
            return map_tensors(torch.Tensor.detach, replica.eval_forward(cloned(batch)))

    try:
        first = output(0)
    except Exception as error:
        # A loss on the model's derivative fails without gradients, in many different ways.
        job = replace(job, needs=replace(job.needs, gradients_in_validation=True))
        try:
            replica = scratch_replica(job)
            first = output(0)
        except Exception:
            check_batch(job, batch, "valid", 0)
            raise error from error.__cause__
    if job.task.step and not job.task.eval_step and "loss" in first:
        losses = [torch.as_tensor(each["loss"]).float() for each in (first, output(1), output(2))]
        if not all(torch.allclose(losses[0], x, rtol=1e-3, equal_nan=True) for x in losses[1:]):
            job.warn(
                "The step also validates, and its loss is random even in eval mode. If it mixes or "
                "augments its batch, give a plain one for validation: eval_step=fn(model, batch)."
            )
    return job, first, replica.forward.loss_call


def gives_logits(job: Job, batch: Any) -> bool:
    """Whether the predictions that metrics see can leave the range from 0 to 1.

    Logits may lie within it by chance, so the weights are shaken harder and harder. Only what
    comes out of a sigmoid or the like stays inside.
    """
    replica = scratch_replica(job)
    with replica.eval_weights("raw"):
        for seed, size in enumerate((0, 0.1, 0.3, 1, 3, 10, 30)):
            seed_globals(seed, job.runtime.device)
            for parameter in replica.state.model.parameters():
                if parameter.requires_grad:
                    parameter.detach().add_(torch.randn_like(parameter), alpha=size)
            try:
                pair = for_metrics(replica.eval_forward(cloned(batch)), job.task.postprocess)
            except (RuntimeError, ValueError, AssertionError):  # some losses raise on NaN
                return False
            if not (pair and isinstance(scores := pair[0], Tensor) and scores.is_floating_point()):
                return False
            if ((scores < 0) | (scores > 1.001)).any():
                return True
    return False


def all_targets(job: Job, batch_source: BatchSource) -> Iterator[Any]:
    """The targets that metrics see, for each validation batch."""
    replica = scratch_replica(job)
    with replica.eval_weights("raw"):
        for _, batch in batch_source.validation():
            if pair := for_metrics(replica.eval_forward(cloned(batch)), job.task.postprocess):
                yield pair[1]


def first_training_output(job: Job, batch: Any) -> dict[str, Any]:
    replica = scratch_replica(simplified(job))
    return map_tensors(torch.Tensor.detach, replica.train_forward(cloned(batch)))
