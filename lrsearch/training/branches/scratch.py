"""Throwaway replicas, to try a task on a batch or two."""

from dataclasses import replace
from typing import Any

from lrsearch.core.envelope import Clock
from lrsearch.core.records import Branch
from lrsearch.training.branches.replica_pool import on_device, setter_for
from lrsearch.training.job import Job
from lrsearch.training.nested import cloned
from lrsearch.training.replica import Replica


def scratch_replica(job: Job, lr: float | None = None) -> Replica:
    """A replica in the initial state, without the user's callbacks."""
    task = replace(job.task, callbacks=())
    replica = Replica(on_device(task, job.runtime), job, setter := setter_for(task, job))
    replica.start(Branch(0, None, {"lr": lr or setter.own_value("lr")}))
    return replica


def dry_run(job: Job, batch: Any, steps: int = 2, lr: float | None = None) -> Replica:
    """A throwaway replica, after a few training steps on one batch."""
    replica = scratch_replica(job, lr)
    for _ in range(steps):
        replica.train_step(cloned(batch), None)
    return replica


def simplified(job: Job) -> Job:
    """The job with an optimizer's step at the full rate after each batch, and nothing else."""
    study = job.study.model_copy(update={"accumulate": 1, "compile": False, "ema": None})
    return replace(job, study=study, clock=Clock(1, 1000), train_metrics={}, frozen=frozenset())
