"""A LightningModule as a task. The Trainer's own `fit` runs each branch."""

from collections.abc import Iterable
from typing import Any

from lrsearch.task import Task


def from_lightning(
    module: Any,
    datamodule: Any = None,
    *,
    train_loader: Iterable[Any] | None = None,
    valid_loader: Iterable[Any] | None = None,
    test_loader: Iterable[Any] | None = None,
    trainer: Any = None,
    pretrained: bool = False,
) -> Task:
    """The task that `trainer.fit(module, datamodule)` would train, for `search(task=...)`.

    A search borrows these objects, and leaves them as they were.

    Args:
        datamodule: A `LightningDataModule`. A loader that is given by itself comes first, and the
            module's own `*_dataloader` methods last.
        trainer: It runs with its callbacks. Its length, accumulation, clipping, precision and
            monitor apply unless the search is given its own.
        pretrained: Whether the module starts from trained weights.
    """
    from lrsearch.adapters.lightning.conversion import build_task

    given = {"train": train_loader, "valid": valid_loader, "test": test_loader}
    return build_task(module, datamodule, given, trainer, pretrained)
