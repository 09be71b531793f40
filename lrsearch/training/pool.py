"""The replicas of one variant of the task. They are made when first needed, and then reused."""

from collections.abc import Callable

import torch
from torch import nn

from lrsearch.core.seeds import derive_seed
from lrsearch.task import BranchState, Task
from lrsearch.training.copying import copy_task
from lrsearch.training.hyperparameters import HyperparameterSetter
from lrsearch.training.job import Job
from lrsearch.training.randomness import seed_globals
from lrsearch.training.replica import Replica
from lrsearch.training.runtime import RuntimeOptions
from lrsearch.training.updater import load_optimizer

MakeReplica = Callable[[Task, Job, HyperparameterSetter], Replica]


class ReplicaPool:
    def __init__(self, task: Task, job: Job, make: MakeReplica = Replica) -> None:
        self._job, self._make = job, make
        self._template = on_device(task, job.runtime)
        state = BranchState(task.model, task.optimizer, task.loss, task.callbacks)
        self.setter = HyperparameterSetter(state, job.applies, job.study.accumulate)
        first = make(self._template, job, self.setter)
        seed_globals(derive_seed(job.study.seed, "start"), job.runtime.device)
        first.call_hooks("on_run_start")
        self.initial = first.snapshot()
        self._idle = [first]

    def take(self) -> Replica:
        if self._idle:
            return self._idle.pop(0)
        return self._make(copy_task(self._template, self._job.frozen), self._job, self.setter)

    def give_back(self, replica: Replica) -> None:
        self._idle.append(replica)


def on_device(task: Task, runtime: RuntimeOptions) -> Task:
    """A copy of the task on the device, in the chosen memory layout, fused if so chosen."""
    task = copy_task(task)
    optimizer_state = task.optimizer.state_dict()
    task.model.to(runtime.device)
    if runtime.channels_last:
        task.model.to(memory_format=torch.channels_last)
    if isinstance(task.loss, nn.Module):
        task.loss.to(runtime.device)
    if runtime.fused:
        for group in task.optimizer.param_groups:
            group.update(fused=True, foreach=None)
    load_optimizer(task.optimizer, optimizer_state)  # this moves its state along
    return task
