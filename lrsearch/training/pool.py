"""The replicas of one variant of the task. They are made when first needed, and then reused."""

from collections.abc import Callable, Mapping

import torch
from torch import nn

from lrsearch.core.seeds import derive_seed
from lrsearch.task import BranchState, Task
from lrsearch.training.copying import copy_task
from lrsearch.training.hyperparameters import HyperparameterSetter
from lrsearch.training.job import Job
from lrsearch.training.optimizer_state import load_optimizer, optimizers_in
from lrsearch.training.randomness import seed_globals
from lrsearch.training.replica import Replica
from lrsearch.training.runtime import RuntimeOptions

MakeReplica = Callable[[Task, Job, HyperparameterSetter], Replica]


class ReplicaPool:
    def __init__(self, task: Task, job: Job, make: MakeReplica = Replica) -> None:
        self._job, self._make = job, make
        self.setter = setter_for(task, job)
        first = make(own := on_device(task, job.runtime), job, self.setter)
        seed_globals(derive_seed(job.study.seed, "start"), job.runtime.device)
        first.call_hooks("on_run_start")
        self.initial = first.snapshot()
        self._idle = [first]
        self._frozen = {n: p for n, p in own.model.named_parameters() if n in job.frozen}
        # `on_run_start` may have done what no snapshot holds, such as registering a hook.
        self._template = copy_task(own) if task.callbacks else task

    def take(self) -> Replica:
        if self._idle:
            return self._idle.pop(0)
        task = on_device(self._template, self._job.runtime, self._frozen)
        return self._make(task, self._job, self.setter)

    def give_back(self, replica: Replica) -> None:
        self._idle.append(replica)


def setter_for(task: Task, job: Job) -> HyperparameterSetter:
    state = BranchState(task.model, task.optimizer, task.loss, task.callbacks)
    return HyperparameterSetter(state, job.applies, job.study.accumulate)


def on_device(
    task: Task, runtime: RuntimeOptions, shared: Mapping[str, nn.Parameter] | None = None
) -> Task:
    """A copy of the task on the device, in the chosen memory layout, and fused if so chosen."""
    task = copy_task(task, shared)
    task.model.to(runtime.device)
    if runtime.channels_last:
        task.model.to(memory_format=torch.channels_last)
    if isinstance(task.loss, nn.Module):
        task.loss.to(runtime.device)
    if runtime.fused:
        for group in task.optimizer.param_groups:
            group.update(fused=True, foreach=None)
    for optimizer in optimizers_in(task.optimizer):
        if vars(optimizer).get("state"):
            load_optimizer(optimizer, optimizer.state_dict())  # this moves its state along
    return task
