"""A Hugging Face Trainer as a task."""

from typing import Any

from lrsearch.core.errors import InputError, import_extra
from lrsearch.task import Task


def from_trainer(trainer: Any) -> Task:
    """The task that `trainer.train()` would train, for `search(task=...)`. Nothing is changed.

    The task brings the Trainer's length, seed, accumulation, clipping, precision and best metric,
    which the search's own keywords override. What a search cannot follow raises InputError.
    """
    import_extra("accelerate", "hf")
    if not isinstance(trainer, import_extra("transformers", "hf").Trainer):
        raise InputError(
            f"from_trainer takes a transformers.Trainer, not {type(trainer).__name__}."
        )
    from lrsearch.adapters.huggingface.building import build_task

    return build_task(trainer)
