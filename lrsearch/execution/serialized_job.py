"""A job on its way to workers. It is packed once, and sent to each of them once."""

from dataclasses import dataclass, fields, replace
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
    """With a `state`, the job has no task: its factory makes one anew, which takes that state."""

    job: bytes
    state: bytes | None
    train_length: int | None
    version: str = __version__

    @classmethod
    def of(cls, job: Job, batch_source: BatchSource) -> Self:
        is_varied = any(name.startswith(ROOT_PREFIX) for name in job.study.search.dimensions)
        # The metrics have been built into the job by now.
        task = replace(job.task, test_loader=None, metrics=(), train_metrics=None)
        job = replace(job, study=slimmed(job.study), task=task)
        whole = job if is_varied else replace(job, variant=None)
        if isinstance(packed := _try_to_pack(whole), bytes):
            return cls(packed, None, batch_source.train_length)
        if job.variant and not is_varied:
            packed = _try_to_pack(replace(job, task=None))  # type: ignore[arg-type]
        if isinstance(packed, bytes):
            state = task.model.state_dict(), task.optimizer.state_dict()
            return cls(packed, pack(state), batch_source.train_length)
        raise InputError(
            f"The task's {_culprit(whole)} cannot be sent to workers: {packed}. Open files, locks "
            "and connections when they are first used, or make them inside a function that "
            "returns the task, and give that function as `task`."
        )

    def opened(self, device: str) -> tuple[Job, BatchSource]:
        if self.version != __version__:
            raise InputError(f"it has lrsearch {__version__}, but the run has {self.version}")
        job: Job = unpack(self.job, device)
        job = replace(job, runtime=replace(job.runtime, device=torch.device(device)))
        if self.state and job.variant:
            job = replace(job, task=job.variant({}))
            model, optimizer = unpack(self.state)
            job.task.model.load_state_dict(model)
            load_optimizer(job.task.optimizer, optimizer)
        batch_source = BatchSource(
            job.task, job.study.seed, job.runtime.device, job.study.valid_steps
        )
        batch_source.train_length = self.train_length
        return job, batch_source


def _try_to_pack(value: Any) -> bytes | Exception:
    try:
        return pack(value)
    except Exception as error:  # an object's own __getstate__ may raise anything
        return error


def _culprit(job: Job) -> str:
    parts = {field.name: getattr(job.task, field.name) for field in fields(job.task)}
    parts |= {"metrics": (job.train_metrics, job.valid_metrics), "apply function": job.applies}
    refused = (name for name, part in parts.items() if not isinstance(_try_to_pack(part), bytes))
    return next(refused, "factory")
