"""A task that a framework trains in its own loop, as a Hugging Face or Lightning Trainer does."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lrsearch.config.study import Study
from lrsearch.task import PreparedTask, Task

T = TypeVar("T")
LARGE = 2**16
"""A tensor with so many values is worth not copying."""


@dataclass(frozen=True, kw_only=True)
class FrameworkTask(PreparedTask):
    """The model and optimizer are copies on the host, as they are before the loop's first step.

    Branches start from them. A job's loaders hold the first batches, to tell data apart.

    Args:
        framework: The caller's objects, as a `Framework` of `execution/frameworks`.
        pass_length: The batches in a pass over the training data, if that has an end.
        valid_subset: The validation batches that can stand for all, if the loop can score a part.
        scheduler: What the user is told that the framework's scheduler is, if it has one.
        keeps_scheduler: Whether that sets the rates in place of the search, as `verify` needs.
        counts_passes: Whether a study's own `epochs` are passes over the data, even where the
            task divides its own length otherwise.
    """

    framework: Any
    pass_length: int | None = None
    valid_subset: frozenset[int] | None = None
    scheduler: str | None = None
    keeps_scheduler: bool = False
    counts_passes: bool = False


def for_study(task: T, study: Study) -> T:
    """The task without a division of its own length that the study's length makes needless."""
    if not (isinstance(task, FrameworkTask) and task.counts_passes and study.has_length):
        return task
    settings = {key: value for key, value in task.settings.items() if key != "steps_per_epoch"}
    return replace(task, settings=settings)


def host_copy(tensor: Tensor) -> Tensor:
    """A large frozen parameter on the CPU shares memory with its copy, until either is written."""
    is_frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
    if is_frozen and tensor.is_cpu and tensor.numel() >= LARGE:
        with suppress(RuntimeError):  # its memory is not torch's own
            return torch._lazy_clone(tensor.data)
    return tensor.data.to("cpu", copy=True)


def copies_on_the_host(task: Task) -> dict[int, Any]:
    """What `copy_task` should use for the parameters of a framework's model, by id."""
    return {
        id(parameter): nn.Parameter(host_copy(parameter), parameter.requires_grad)
        for parameter in (task.model.parameters() if isinstance(task, FrameworkTask) else ())
        if type(parameter) is nn.Parameter
    }
