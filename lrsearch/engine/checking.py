"""Trying a study without running it."""

from dataclasses import dataclass

from lrsearch.config.source import StudySource
from lrsearch.core.errors import InputError
from lrsearch.core.records import RunInfo
from lrsearch.engine.jobs import time_steps
from lrsearch.engine.plan import RunPlan, plan_run
from lrsearch.engine.setup import TaskSetup
from lrsearch.tracking import build_trackers
from lrsearch.training.checks import (
    Footprint,
    plan_memory,
)
from lrsearch.training.device import MemoryPlan, free_bytes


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
    if study.command:
        raise InputError("A command can only be tried by running it: use lrsearch tune --no-train.")
    with plan_run(source, fold=0 if study.folds else None) as plan:
        assert isinstance(plan.setup, TaskSetup)
        opened, job, folds = plan.setup.opened, plan.setup.job, study.folds or 1
        first_loss, _ = opened.try_steps(1)
        roots = [variant.values for variant in job.variants] or [job.arguments]
        slowest = max(time_steps(opened, roots, 0).step_seconds.values())
        seconds_per_run = slowest * job.clock.total
        branches = len(plan.controller.preview()) if plan.study.search.forks else 1
        branches = max(branches, len(job.variants))
        seconds = _seconds(plan, seconds_per_run, branches) * folds
        footprint = opened.footprint()
        free = free_bytes(job.runtime.device)
        return Estimate(
            info=plan.info,
            parameters=sum(parameter.numel() for parameter in job.task.model.parameters()),
            first_loss=first_loss,
            branches=branches,
            runs=seconds / seconds_per_run if study.epochs else None,
            seconds=seconds,
            footprint=footprint,
            free=free,
            plan=plan_memory(job, footprint, free) if footprint else None,
        )


def _seconds(plan: RunPlan, seconds_per_run: float, branches: int) -> float:
    """The time of one fold."""
    search, epochs = plan.study.search, plan.study.epochs
    if search.budget_seconds:
        return max(search.budget_seconds, seconds_per_run if epochs else 0)
    if search.budget_epochs:
        return seconds_per_run * search.budget_epochs / plan.info.clock.epochs
    return seconds_per_run * (search.budget_runs or branches)
