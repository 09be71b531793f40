"""A Hugging Face Trainer as a task. Its own `train` runs each branch."""

from typing import Any

from lrsearch.core.errors import InputError, import_extra
from lrsearch.task import Task


def from_trainer(trainer: Any, *, pretrained: bool | None = None) -> Task:
    """The task that `trainer.train()` would train, for `search(task=...)`.

    The Trainer may be of any subclass. A search borrows it and its model, and leaves both as they
    were. The task brings the Trainer's length, seed, accumulation, clipping, precision and best
    metric, which the search's own keywords override.

    Args:
        pretrained: By default, whether the model was loaded by `from_pretrained`.
    """
    import_extra("accelerate", "hf")
    if not isinstance(trainer, import_extra("transformers", "hf").Trainer):
        raise InputError(
            f"from_trainer takes a transformers.Trainer, not {type(trainer).__name__}."
        )
    from lrsearch.adapters.huggingface.conversion import build_task

    return build_task(trainer, pretrained)
