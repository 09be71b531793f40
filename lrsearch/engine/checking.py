"""Trying a study without running it."""

import math
from contextlib import nullcontext
from dataclasses import dataclass

from lrsearch.config.source import StudySource
from lrsearch.core.records import RunInfo
from lrsearch.engine.preparation import PreparedRun, prepare
from lrsearch.engine.timing import time_steps
from lrsearch.execution.frameworks.first_steps import try_steps
from lrsearch.tracking.from_study import build_trackers
from lrsearch.training.branches import dry_run
from lrsearch.training.checks import (
    Footprint,
    explaining_a_lack_of_memory,
    free_on_host,
    measure,
    plan_memory,
)
from lrsearch.training.device import MemoryPlan, free_bytes
from lrsearch.training.framework_task import FrameworkTask


@dataclass(frozen=True)
class Estimate:
    """What a study would take, judged from a few steps. `free` is the device's memory in bytes.

    `runs` is None if the study has a budget in place of `epochs`. A framework's loop has no
    `footprint` or `plan`, since it trains one branch at a time.
    """

    info: RunInfo
    parameters: int
    first_loss: float
    branches: int
    runs: float | None
    seconds: float
    footprint: Footprint | None
    free: int | None
    plan: MemoryPlan | None


def check(source: StudySource) -> Estimate:
    study = source.validate()
    with source.locating():
        build_trackers(study, source.base)
    with prepare(source, fold=0 if study.folds else None) as run:
        job, batch_source, folds = run.job, run.batch_source, study.folds or 1
        is_own = isinstance(job.task, FrameworkTask)
        with nullcontext() if is_own else explaining_a_lack_of_memory(job, batch_source):
            if is_own:
                first_loss: float | None = try_steps(job).loss
            else:
                first_loss = dry_run(job, batch_source.training(0), steps=1).meter.mean("loss")
            roots = [variant.values for variant in job.variants] or [job.arguments]
            slowest = max(time_steps(job, batch_source, roots, 0).step_seconds.values())
        seconds_per_run = slowest * job.clock.total
        branches = len(run.controller.preview()) if run.controller.strategy.forks else 1
        branches = max(branches, len(job.variants))
        seconds = _seconds(run, seconds_per_run, branches) * folds
        footprint = None if is_own else measure(job, batch_source)
        free = free_bytes(job.runtime.device)
        return Estimate(
            info=run.info,
            parameters=sum(parameter.numel() for parameter in job.task.model.parameters()),
            first_loss=math.nan if first_loss is None else first_loss,
            branches=branches,
            runs=seconds / seconds_per_run if study.epochs else None,
            seconds=seconds,
            footprint=footprint,
            free=free,
            plan=plan_memory(job, footprint, free, free_on_host()) if footprint else None,
        )


def _seconds(run: PreparedRun, seconds_per_run: float, branches: int) -> float:
    """The time of one fold."""
    search, epochs = run.study.search, run.study.epochs
    if search.budget_seconds:
        return max(search.budget_seconds, seconds_per_run if epochs else 0)
    if search.budget_epochs:
        return seconds_per_run * search.budget_epochs / run.job.clock.epochs
    return seconds_per_run * (search.budget_runs or branches)
