"""A job on its way to workers. It is packed once, and sent to each of them once."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from lrsearch.core.errors import InputError
from lrsearch.core.records import ROOT_PREFIX
from lrsearch.core.version import __version__
from lrsearch.execution.packing import pack, slimmed, unpack
from lrsearch.training.batches import BatchSource
from lrsearch.training.job import Job
from lrsearch.training.updater import load_optimizer


@dataclass(frozen=True)
class SerializedJob:
    """`fields` are the job's, packed.

    A task that cannot be pickled is left out of them. The worker then calls the task's factory, and
    loads `state` into the new model and optimizer.
    """

    fields: bytes
    state: bytes | None
    train_length: int | None
    version: str = __version__

    @classmethod
    def of(cls, job: Job, batch_source: BatchSource) -> Self:
        is_varied = any(name.startswith(ROOT_PREFIX) for name in job.study.search.dimensions)
        # The metrics have been built into the job by now.
        task = replace(job.task, test_loader=None, metrics=(), train_metrics=None)
        fields = vars(job) | {"study": slimmed(job.study), "task": task}
        packed = _try_to_pack(fields if is_varied else fields | {"variant": None})
        if isinstance(packed, bytes):
            return cls(packed, None, batch_source.train_length)
        if job.variant and not is_varied:
            del fields["task"]
            if isinstance(packed := _try_to_pack(fields), bytes):
                state = task.model.state_dict(), task.optimizer.state_dict()
                return cls(packed, pack(state), batch_source.train_length)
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
            model, optimizer = unpack(self.state)
            task.model.load_state_dict(model)
            load_optimizer(task.optimizer, optimizer)
        batch_source = batches_for(job := Job(**fields))
        batch_source.train_length = self.train_length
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
