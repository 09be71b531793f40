"""The job of a task that lrsearch's own runner trains."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from lrsearch.engine.jobs.base import OpenJob
from lrsearch.training.branches import dry_run, scratch_replica, simplified
from lrsearch.training.checks import (
    Footprint,
    ValueTrials,
    explaining_a_lack_of_memory,
    measure,
    runners_first_step,
    undoing_trials,
)
from lrsearch.training.device import wait_for
from lrsearch.training.nested import cloned
from lrsearch.training.runner import Runner

_TRIAL_BATCHES = 4


class RunnerJob(OpenJob):
    takes_other_loaders = stores_a_large_base = True

    def runner(self) -> Runner:
        return Runner(self.job, self.batch_source)

    def try_steps(self, count: int) -> tuple[float, list[float]]:
        with explaining_a_lack_of_memory(self.job, self.batch_source):
            replica, seconds = scratch_replica(self.job), []
            for step in range(count):
                began = time.perf_counter()
                replica.train_step(cloned(self.batch_source.training(step)), None)
                wait_for(self.job.runtime.device)
                seconds.append(time.perf_counter() - began)
        loss = replica.meter.mean("loss")
        return math.nan if loss is None else loss, seconds

    def first_step(self) -> dict[str, float]:
        return runners_first_step(self.job, self.batch_source)

    @contextmanager
    def value_trials(self) -> Iterator[ValueTrials]:
        job, source = simplified(self.job), self.batch_source
        with undoing_trials(job.task):
            yield ValueTrials(job, source.opening(_TRIAL_BATCHES), source.first_validation())

    def can_score_a_part(self) -> bool:
        return self.batch_source.subset(self.job.study.search.rung_data) is not None

    def check_a_step(self) -> None:
        if not self.job.task.callbacks:  # a step may need them, and a dry run does not call them
            dry_run(simplified(self.job), self.batch_source.opening(1)[0], steps=1)

    def footprint(self) -> Footprint:
        return measure(self.job, self.batch_source)
