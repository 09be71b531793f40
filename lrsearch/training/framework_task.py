"""A task that a framework trains in its own loop, as a Hugging Face or Lightning Trainer does."""

from dataclasses import dataclass, replace
from typing import Any, TypeVar

from lrsearch.config.study import Study
from lrsearch.task import PreparedTask

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class FrameworkTask(PreparedTask):
    """The model and optimizer are copies on the host, as they are before the loop's first step.

    Branches start from them. A job's loaders hold the first batches, to tell data apart.

    Args:
        framework: The caller's objects, as the `FrameworkObjects` of `execution/frameworks`.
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
