"""Trying a study without running it."""

import math
import time
from dataclasses import dataclass

import torch

from lrsearch.config.source import StudySource
from lrsearch.controller.strategies import strategy_for
from lrsearch.core.records import RunInfo
from lrsearch.engine.preparation import prepare
from lrsearch.tracking.trackers import build_trackers
from lrsearch.training.memory import wait_for
from lrsearch.training.nested import cloned, size_in_bytes
from lrsearch.training.trials import dry_run

_TIMED_STEPS = 5
_VALIDATION_SHARE = 0.4
"""About what a forward pass costs, as a share of a training step."""


@dataclass(frozen=True)
class Estimate:
    """What a study would take, judged from a few steps. Sizes are in bytes."""

    info: RunInfo
    parameters: int
    first_loss: float
    branches: int
    runs: float
    seconds_per_run: float
    snapshot_size: int
    memory: int


def check(source: StudySource) -> Estimate:
    study = source.validate()
    with source.locating():
        build_trackers(study, source.base)
    with prepare(source, fold=0 if study.folds else None) as run:
        job, clock = run.job, run.info.clock
        saved: list[int] = []

        def note(tensor: torch.Tensor) -> torch.Tensor:
            saved.append(size_in_bytes(tensor))
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            replica = dry_run(job, run.batch_source.training(0), steps=1)
        first_loss, began = replica.meter.mean("loss"), time.perf_counter()
        for step in range(1, 1 + _TIMED_STEPS):
            replica.train_step(cloned(run.batch_source.training(step)), None)
        wait_for(job.runtime.device)
        steps = clock.total + clock.epochs * run.batch_source.valid_length * _VALIDATION_SHARE
        seconds = (time.perf_counter() - began) / _TIMED_STEPS * steps
        branches = len(run.controller.preview()) if strategy_for(study.search).forks else 1
        snapshot, weights = (
            size_in_bytes(replica.snapshot()),
            size_in_bytes(job.task.model.state_dict()),
        )
        runs = study.search.budget_runs or branches
        if study.search.budget_seconds:
            runs = max(1, study.search.budget_seconds / seconds)
        return Estimate(
            info=run.info,
            parameters=sum(parameter.numel() for parameter in job.task.model.parameters()),
            first_loss=math.nan if first_loss is None else first_loss,
            branches=branches,
            runs=runs * (study.folds or 1),
            seconds_per_run=seconds,
            snapshot_size=snapshot,
            memory=min(branches, study.max_live or branches) * (snapshot + weights)
            + weights
            + sum(saved),
        )
