"""The check before training: that a search of this task can give what its own loop would.

It runs the first training batch a few times. Whatever it changes in the caller's objects and
variables is put back. An error of the user's own is left for training to show.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from lrsearch.core.errors import InputError
from lrsearch.task import Task
from lrsearch.training.branches.scratch import dry_run, scratch_replica, simplified
from lrsearch.training.checks.differences import Outcome, gap, lasting_difference
from lrsearch.training.device.memory import is_out_of_memory
from lrsearch.training.job import Job
from lrsearch.training.nested import cloned, copied_to, tensors_in, to_host
from lrsearch.training.randomness import seed_globals
from lrsearch.training.replica import Replica
from lrsearch.training.state import attributes as state
from lrsearch.training.state.copying import copy_task
from lrsearch.training.state.optimizer_state import is_stock
from lrsearch.training.state.rollback import Rollback
from lrsearch.training.state.user_code import gradient_hooks, module_of
from lrsearch.training.step.forward import Forward

_ROUNDING = 1e-5
_RATES = (1e-3, 4e-3)
_STEPS_TO_MOVE = (2, 32)
"""The second is for optimizers that gather the gradients of several steps before they move."""
_USE_THE_ARGUMENT = "In a step, use the `model` that it is given; in a module, use `self`."


class _InconclusiveError(Exception):
    """The user's code raised, perhaps only for want of its callbacks."""


def has_own_code(task: Task) -> bool:
    """Whether more runs than torch's and lrsearch's own layers, losses and optimizers."""
    modules = state.named_modules(task).values()
    parts = [*map(type, modules), *([] if isinstance(task.loss, nn.Module) else [task.loss])]
    attributes = [pair for module in modules for pair in vars(module).items()]
    return (
        bool(task.step or task.eval_step)
        or not is_stock(task.optimizer)
        or not all(module_of(part).startswith(("torch.nn.", "lrsearch.")) for part in parts)
        or any(value if name.endswith("_hooks") else callable(value) for name, value in attributes)
        or any(any(gradient_hooks(p)) for p in state.named_parameters(task).values())
    )


@contextmanager
def undoing_trials(task: Task) -> Iterator[Rollback | None]:
    """On exit, put back what was changed of a task and of the variables that its code uses."""
    if not has_own_code(task):
        yield None
        return
    names = ("model", "optimizer", "loss", "step", "eval_step")
    buffers = [b for module in state.named_modules(task).values() for b in module.buffers(False)]
    tensors = [*state.named_parameters(task).values(), *buffers]
    rollback = Rollback({name: getattr(task, name) for name in names}, tensors)
    try:
        yield rollback
    finally:
        rollback.restore()


def self_check(original: Task, job: Job, batch: Any, rollback: Rollback | None) -> None:
    """Raise InputError unless copies train as `original` does. `rollback` is the original's."""
    last_step, job = job.clock.total - 1, simplified(job)
    if rollback:
        with suppress(_InconclusiveError):
            _check_copy(original, job, batch, rollback)
        with suppress(_InconclusiveError):
            _check_snapshot(job, batch, rollback)
            if not is_stock(job.task.optimizer):
                _check_rate(job, batch)
            if rollback.counters():
                _check_snapshot(job, batch, rollback, skipped=last_step)


def _check_copy(original: Task, job: Job, batch: Any, rollback: Rollback) -> None:
    parameters = state.named_parameters(original)
    if any(map(nn.parameter.is_lazy, parameters.values())):  # running it would give them shapes
        return
    device = next(iter(parameters.values())).device
    if device.type != "cpu" and device != job.runtime.device:
        return
    batch = copied_to(batch, device)

    def trial() -> tuple[Outcome, Outcome]:
        rollback.restore()
        twin = copy_task(original)
        with _users_errors():
            wanted = _gradients(original, job, batch, device)
        optimized = [p for group in original.optimizer.param_groups for p in group["params"]]
        if all(parameter.grad is None for parameter in optimized) and not original.callbacks:
            raise InputError(
                "The loss gives no gradient to any of the optimizer's parameters, so no rate can "
                "move them. Look for a detach or no_grad, or for layers that forward does not use."
            )
        rollback.restore()
        try:
            with _poisoned(original):
                return wanted, _gradients(twin, job, batch, device)
        except InputError:
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise _InconclusiveError from error
            return wanted, {f"an error ({type(error).__name__}: {error})": torch.ones(())}

    if found := lasting_difference(trial, _ROUNDING):
        name, got = found
        if any(value is not None and not value.isfinite().all() for value in got.values()):
            raise InputError(
                "Each branch trains its own copy of the model, but that copy still computes with "
                "your original's weights. Some function reaches them through a global variable or "
                f"another object. {_USE_THE_ARGUMENT}"
            )
        raise InputError(
            f"Each branch trains its own copy of the model, but a copy differs from the original "
            f"in {name}. Look for what copy.deepcopy loses: a __deepcopy__ or __getstate__, or a "
            "tensor that is computed from a parameter outside forward."
        )


def _gradients(task: Task, job: Job, batch: Any, device: torch.device) -> Outcome:
    parameters = state.named_parameters(task)
    for parameter in parameters.values():
        parameter.grad = None
    state.start_training(task, state.modules_in_eval(task))
    seed_globals(job.study.seed, device)
    with job.runtime.autocast() if device == job.runtime.device else nullcontext():
        output = Forward(task, job).train(task.model, cloned(batch))
    output["loss"].backward()
    predictions = enumerate(tensors_in(output.get("predictions")))
    found: dict[str, Tensor | None] = {f"output {i}": tensor for i, tensor in predictions}
    found |= {f"the gradient of {name}": p.grad for name, p in parameters.items()}
    return to_host({"the loss": output["loss"]} | found)


@contextmanager
def _poisoned(task: Task) -> Iterator[None]:
    """Let the trained parameters read as NaN, which shows in all that is computed from them."""
    trained = [
        p for group in task.optimizer.param_groups for p in group["params"] if p.requires_grad
    ]
    pairs = [(p, p.data) for p in trained if type(p) is nn.Parameter and p.layout == torch.strided]
    try:
        for parameter, data in pairs:
            parameter.data = data.new_full((), math.nan).expand_as(data)
        yield
    finally:
        for parameter, data in pairs:
            parameter.data = data


def _check_snapshot(job: Job, batch: Any, rollback: Rollback, skipped: int = 0) -> None:
    """A second step must not depend on whether it is taken in the same replica or in another.

    For the other, outside counters are moved on by `skipped` steps, since one may matter only late.
    """
    changed: list[str] = []

    def step(replica: Replica) -> Outcome:
        rollback.restore_generators()
        seed_globals(job.study.seed, job.runtime.device)
        replica.meter.reset()
        with _users_errors():
            replica.train_step(cloned(batch), None)
        loss = torch.tensor(replica.meter.mean("loss") or 0.0, dtype=torch.float64, device="cpu")
        return {"the loss": loss, **state.named_parameters(replica.state)}

    def trial() -> tuple[Outcome, Outcome]:
        rollback.restore()
        step(replica := scratch_replica(job))
        snapshot, branch = replica.snapshot(), replica.branch
        wanted = to_host(step(replica))
        changed[:] = rollback.changes()
        del replica
        other = scratch_replica(job)
        try:
            other.load_branch(branch, snapshot)
        except Exception as error:
            if is_out_of_memory(error):
                raise _InconclusiveError from error
            raise InputError(
                f"The task cannot load its own state ({type(error).__name__}: {error}), which "
                "forks need. Make load_state_dict of the model and optimizer take their state_dict."
            ) from error
        for write, start in rollback.counters() if skipped else ():
            write(start + skipped)
        return wanted, to_host(step(other))

    found = lasting_difference(trial, 0)
    weights = {f"model.{name}" for name in job.task.model.state_dict()}
    if shared := [name for name in changed if name in weights or name.startswith("optimizer.")]:
        raise InputError(
            f"Each branch trains its own copy of the task, but training a copy changes your "
            f"original's {shared[0]}. {_USE_THE_ARGUMENT} Give a scheduler as the envelope."
        )
    if found:
        cause = "an iterator, or an object that cannot be copied"
        raise InputError(
            f"A training step depends on state that a fork or a resume would lose: "
            f"{', '.join(dict.fromkeys(changed[:3])) or 'perhaps ' + cause}. Keep it in the model "
            "or the loss, as a submodule, a buffer or a plain attribute, or in a callback."
        )


def _check_rate(job: Job, batch: Any) -> None:
    def weights(steps: int, lr: float) -> Outcome:
        seed_globals(job.study.seed, job.runtime.device)
        with _users_errors():
            return to_host(state.named_parameters(dry_run(job, batch, steps, lr).state))

    start, name = weights(0, _RATES[0]), type(job.task.optimizer).__name__
    for steps in _STEPS_TO_MOVE:
        if gap(start, high := weights(steps, _RATES[1]))[0]:
            break
    else:
        job.warn(f"{name} moved no weight in {steps} steps on the first batch.")
        return
    is_finite = all(each is not None and each.isfinite().all() for each in high.values())
    if is_finite and not gap(weights(steps, _RATES[0]), high)[0]:
        raise InputError(
            f"{name} takes the same steps whatever the `lr` of its "
            "param_groups, so there is nothing to search. If it wraps another optimizer, set "
            "self.param_groups = inner.param_groups. If it has its own schedule, give that as the "
            "envelope."
        )


@contextmanager
def _users_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _InconclusiveError from error
