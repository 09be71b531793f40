"""Readying a copy of the task that is on its device: memory layout, fused steps and RNNs."""

import torch
from torch.optim import Optimizer

from lrsearch.task import Task
from lrsearch.training.device.recurrent import ready_for_cudnn
from lrsearch.training.device.runtime import FUSABLE, RuntimeOptions, overruns_onednn


def apply_fast_paths(task: Task, runtime: RuntimeOptions) -> None:
    # The layout was chosen for one variant of the task, and another may have narrower layers.
    if runtime.channels_last and not overruns_onednn(task.model, runtime.device):
        task.model.to(memory_format=torch.channels_last)
    if runtime.device.type == "cuda":
        ready_for_cudnn(task.model)
    if runtime.fused and type(task.optimizer) in FUSABLE:  # a variant may have another optimizer
        _fuse(task.optimizer)


def _fuse(optimizer: Optimizer) -> None:
    """Do what `fused=True` does in the constructors of SGD, Adam and AdamW."""
    for group in optimizer.param_groups:
        group.update(fused=True, foreach=None)
    optimizer.defaults.update(fused=True, foreach=None)  # for a group that a callback adds
    # Without this mark, a gradient scaler reads from the device whether to skip each step.
    vars(optimizer)["_step_supports_amp_scaling"] = True
