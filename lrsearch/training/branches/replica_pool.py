"""The replicas of one variant of the task. They are made when first needed, and then reused."""

import gc
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lrsearch.core.seeds import derive_seed
from lrsearch.task import BranchState, Task
from lrsearch.training.device.recurrent import ready_for_cudnn
from lrsearch.training.device.runtime import FUSABLE, RuntimeOptions, overruns_onednn
from lrsearch.training.job import Job
from lrsearch.training.nested import is_equal
from lrsearch.training.optimizers.hyperparameters import HyperparameterSetter
from lrsearch.training.randomness import seed_globals
from lrsearch.training.replica import Replica
from lrsearch.training.state.copying import copy_task
from lrsearch.training.state.optimizer_state import load_optimizer, optimizers_in
from lrsearch.training.state.sharing import SharedWeights

MakeReplica = Callable[[Task, Job, HyperparameterSetter], Replica]


class ReplicaPool:
    """`initial` is the snapshot at step 0. The first pool puts `shared` weights on the device."""

    def __init__(self, job: Job, make: MakeReplica, shared: SharedWeights) -> None:
        task = job.task
        self.job, self._make, self._shared = job, make, shared
        self.setter = setter_for(task, job)
        shared.adopt((own := on_device(task, job.runtime, shared.on_device)).model)
        first = self._replica_of(own)
        seed_globals(derive_seed(job.study.seed, "start"), job.runtime.device)
        first.call_hooks("on_run_start")
        shared.check([first.shared])
        self.initial = first.snapshot()
        self._idle = [first]
        self._template: Task = task
        if task.callbacks:  # `on_run_start` may have done what no snapshot holds: set a hook, say
            self._template = copy_task(own, {n: shared.originals[n] for n in shared.on_device})
            self._template.model.cpu()
        _share_equal(self.initial["model"], self._template.model.state_dict())

    def take(self) -> Replica:
        if self._idle:
            return self._idle.pop(0)
        task = on_device(self._template, self.job.runtime, self._shared.on_device)
        return self._replica_of(task)

    def _replica_of(self, task: Task) -> Replica:
        replica = self._make(task, self.job, self.setter)
        replica.share(self._shared)
        return replica

    def give_back(self, replica: Replica) -> None:
        replica.release()
        self._idle.append(replica)

    @property
    def has_idle(self) -> bool:
        return bool(self._idle)

    def discard_idle(self) -> None:
        """Free an idle replica, to make room for another variant's."""
        model = weakref.ref(self._idle.pop().state.model)
        if model() is not None:  # it refers to itself, as through a hook
            gc.collect()


def _share_equal(weights: dict[str, Any], originals: Mapping[str, Any]) -> None:
    """The template never changes, so the initial snapshot needs no copy of its weights."""
    for name, original in originals.items():
        is_on_host = isinstance(original, Tensor) and original.is_cpu
        if is_on_host and is_equal(weights.get(name), original):
            weights[name] = original


def setter_for(task: Task, job: Job) -> HyperparameterSetter:
    state = BranchState(task.model, task.optimizer, task.loss, task.callbacks)
    return HyperparameterSetter(state, job.applies, job.study.accumulate, job.root_keys)


def on_device(
    task: Task, runtime: RuntimeOptions, shared: Mapping[str, nn.Parameter] | None = None
) -> Task:
    """A copy of the task on the device, in the chosen memory layout, and fused if so chosen."""
    task = copy_task(task, shared)
    task.model.to(runtime.device)
    if isinstance(task.loss, nn.Module):
        task.loss.to(runtime.device)
    # These were chosen for one variant, and another may have narrower layers or another optimizer.
    if runtime.channels_last and not overruns_onednn(task.model, runtime.device):
        task.model.to(memory_format=torch.channels_last)
    if runtime.fused and type(task.optimizer) in FUSABLE:
        for settings in (*task.optimizer.param_groups, task.optimizer.defaults):
            settings.update(fused=True, foreach=None)
        # Without this mark, a gradient scaler reads from the device whether to skip each step.
        vars(task.optimizer)["_step_supports_amp_scaling"] = True
    if runtime.device.type == "cuda":
        ready_for_cudnn(task.model)
    for optimizer in optimizers_in(task.optimizer):
        if vars(optimizer).get("state"):
            load_optimizer(optimizer, optimizer.state_dict())  # this moves its state along
    return task
