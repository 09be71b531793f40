"""From a budget that is a duration to a length in steps, by timing a few of them."""

import math
import statistics
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from lrsearch.core.envelope import Clock
from lrsearch.core.records import Timing, Values
from lrsearch.execution.frameworks.first_steps import try_steps
from lrsearch.training.branches import dry_run
from lrsearch.training.data import BatchSource, VariantBatches
from lrsearch.training.device import wait_for
from lrsearch.training.framework_task import FrameworkTask
from lrsearch.training.job import Job
from lrsearch.training.nested import cloned

_TIMED_STEPS = 5
_VALIDATION_SHARE = 0.4
"""About what a forward pass costs, as a share of a training step."""
_HEADROOM = 4
"""The first steps may be this many times slower than the later ones, which the run goes by."""


def step_seconds(job: Job, batch_source: BatchSource) -> float:
    """The time of one training step, with its batch and its share of an epoch's validation."""
    validated = batch_source.valid_length / (job.clock.steps_per_epoch * job.study.validate_every)
    if isinstance(job.task, FrameworkTask):
        times = try_steps(job, 1 + _TIMED_STEPS).seconds[1:]
    else:
        times = _runners_steps(job, batch_source)
    return statistics.median(times) * (1 + validated * _VALIDATION_SHARE)


def _runners_steps(job: Job, batch_source: BatchSource) -> list[float]:
    replica, times = dry_run(job, batch_source.training(0), steps=1), []
    for step in range(1, 1 + _TIMED_STEPS):
        began = time.perf_counter()
        replica.train_step(cloned(batch_source.training(step)), None)
        wait_for(job.runtime.device)
        times.append(time.perf_counter() - began)
    return times


def time_steps(
    job: Job, batch_source: BatchSource, roots: Sequence[Values], began: float
) -> Timing:
    """Time each variant. `began` is when the run's set-up did, by `time.monotonic`."""
    seconds: dict[str, float] = {}
    for root in roots:
        with closing(VariantBatches(job, batch_source)) as sources:
            batches = sources.of(root, own := job.for_variant(root))
            pace = batches.pace.own / batches.pace.usual
            seconds[Timing.key(root)] = step_seconds(own, batches.training) * pace
    return Timing(time.monotonic() - began, seconds)


def clock_for(seconds: float, timing: Timing, clock: Clock) -> Clock:
    """A clock with more epochs than the run will need."""
    steps = _HEADROOM * seconds / min(timing.step_seconds.values())
    return replace(clock, epochs=math.ceil(steps / clock.steps_per_epoch))
