"""Telling NaN in the data from divergence.

NaN in a batch may be meant, as a missing value that the model masks. So a batch is blamed only if
the untrained model fails on it, and does not fail once those values are replaced.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lrsearch.core.errors import InputError
from lrsearch.training.branches.scratch import dry_run, scratch_replica, simplified
from lrsearch.training.job import Job
from lrsearch.training.nested import cloned, leaves_by_path
from lrsearch.training.state.averages import running_statistics


def check_batch(job: Job, batch: Any, split: str, index: int) -> None:
    """Raise InputError if NaN or infinite values spoil this batch. `index` counts from 0."""
    if not (found := next(_non_finite(batch), None)):
        return
    mended = cloned(batch)
    for _, values in _non_finite(mended):
        values.nan_to_num_(0, 0, 0)
    if not _fails(job, batch, split) or _fails(job, mended, split):
        return
    path, values = found
    place = (~values.isfinite()).nonzero()[0].tolist()
    where = f"{split}_loader's batch {index + 1}"
    if split == "train":
        epoch, index = divmod(index, job.clock.steps_per_epoch)
        where = f"train_loader's batch {index + 1} of epoch {epoch + 1}"
    raise InputError(
        f"The data holds NaN or infinite values: in {where} (counting from 1), "
        f"batch{path}{place or ''} is {values[tuple(place)].item()}. Fill in or remove such values."
    )


def _non_finite(batch: Any) -> Iterator[tuple[str, Tensor]]:
    for path, leaf in leaves_by_path(batch):
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f":
            leaf = torch.from_numpy(leaf)
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.isfinite().all():
            yield path, leaf.detach()


def _fails(job: Job, batch: Any, split: str) -> bool:
    try:
        if split == "train":
            replica = dry_run(simplified(job), batch, steps=1)
            statistics = running_statistics(replica.state.model).values()
            return replica.has_exploded() or not all(each.isfinite().all() for each in statistics)
        replica = scratch_replica(simplified(job))
        with replica.eval_weights("raw"):
            loss = replica.eval_forward(cloned(batch)).get("loss", 0)
            return not torch.as_tensor(loss).isfinite()
    except (RuntimeError, ValueError, AssertionError):  # some losses raise on NaN
        return True
