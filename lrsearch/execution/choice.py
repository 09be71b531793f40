"""The executor that a study asks for."""

import itertools
import logging

import joblib
import torch

from lrsearch.config.study import Study
from lrsearch.core.errors import StudyError
from lrsearch.core.protocols import Executor
from lrsearch.execution.local import local_executor
from lrsearch.execution.workers import DaskBackend, PoolExecutor, ProcessBackend
from lrsearch.training.data import BatchSource
from lrsearch.training.device import choose_device, release_memory
from lrsearch.training.job import Job

log = logging.getLogger(__name__)


def uses_workers(study: Study) -> bool:
    return bool(study.cluster is not None or study.workers or study.devices)


def open_executor(job: Job, batch_source: BatchSource) -> Executor:
    study, runtime = job.study, job.runtime
    if runtime.device.type != "cpu" and uses_workers(study):
        # This process has only tried the task there. A worker needs the memory now.
        batch_source.leave_device()
        release_memory(runtime.device)
    if study.cluster is not None:
        # Each worker takes its own current GPU, whichever this process has.
        return PoolExecutor(job, batch_source, DaskBackend(study.cluster, runtime.device.type))
    if study.workers or study.devices:
        return PoolExecutor(job, batch_source, ProcessBackend(worker_devices(job), runtime.threads))
    return local_executor(job, batch_source)


def worker_devices(job: Job) -> list[str]:
    """A device for each worker. More workers than devices share them in turn."""
    study, kind = job.study, job.runtime.device.type
    devices = [choose_device(name, "devices").value for name in study.devices]
    if any(torch.device(device).type != kind for device in devices):
        raise StudyError.at(("devices",), "must be of one kind, or branches would not compare")
    count = study.workers or len(devices)
    if count < len(devices):
        raise StudyError.at(("workers",), f"is {count}, too few for {len(devices)} devices")
    if kind == "cpu" and count > (cores := joblib.cpu_count()):
        log.warning("%d workers share %d cores; fewer would be faster.", count, cores)
    return list(itertools.islice(itertools.cycle(devices or [str(job.runtime.device)]), count))
