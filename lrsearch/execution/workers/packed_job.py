"""A job as bytes for workers."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from lrsearch.core.errors import InputError
from lrsearch.core.version import __version__
from lrsearch.execution.packing import pack, slimmed, unpack
from lrsearch.training.data import BatchSource
from lrsearch.training.job import Job
from lrsearch.training.state import initial_state, load_initial


@dataclass(frozen=True)
class PackedJob:
    """A job on its way to workers. Its `fields` are packed once, and sent to each worker once.

    A task that cannot be pickled is left out of them. The worker then calls the task's factory, and
    loads `state` into the new model and optimizer.
    """

    fields: bytes
    state: bytes | None
    passes: tuple[int | None, bool]
    version: str = __version__

    @classmethod
    def of(cls, job: Job, batch_source: BatchSource) -> Self:
        passes = batch_source.train_length, batch_source.passes_are_even
        # The metrics have been built into the job by now.
        task = replace(job.task, test_loader=None, metrics=(), train_metrics=None)
        fields = vars(job) | {"study": slimmed(job.study), "task": task}
        packed = _try_to_pack(fields if job.has_variants else fields | {"variant": None})
        if isinstance(packed, bytes):
            return cls(packed, None, passes)
        if job.variant and not job.has_variants:
            del fields["task"]
            if isinstance(packed := _try_to_pack(fields), bytes):
                return cls(packed, pack(initial_state(task)), passes)
        part = _unpicklable_part(replace(job, task=task))
        raise InputError(
            f"The task's {part} cannot be sent to workers: {packed}. Open files, locks and "
            "connections when they are first used, or make them inside a function that returns "
            "the task, and give that function as `task`."
        )

    def load(self, device: str) -> tuple[Job, BatchSource]:
        if self.version != __version__:
            raise InputError(f"it has lrsearch {__version__}, but the run has {self.version}")
        fields = unpack(self.fields, device)
        fields["runtime"] = replace(fields["runtime"], device=torch.device(device))
        if self.state:
            fields["task"] = task = fields["variant"]({})
            load_initial(task, unpack(self.state))
        batch_source = batches_for(job := Job(**fields))
        batch_source.train_length, batch_source.passes_are_even = self.passes
        return job, batch_source


def batches_for(job: Job) -> BatchSource:
    return BatchSource(job.task, job.study.seed, job.runtime.device, job.study.valid_steps)


def _try_to_pack(value: Any) -> bytes | Exception:
    try:
        return pack(value)
    except Exception as error:  # an object's own __getstate__ may raise anything
        return error


def _unpicklable_part(job: Job) -> str:
    metrics = job.train_metrics, job.valid_metrics
    parts = vars(job.task) | {"metrics": metrics, "apply function": job.applies}
    refused = (name for name, part in parts.items() if not isinstance(_try_to_pack(part), bytes))
    return next(refused, "factory")
