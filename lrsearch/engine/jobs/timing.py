"""From a budget that is a duration to a length in steps, by timing a few of them."""

import math
import statistics
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from lrsearch.config.study import Study
from lrsearch.core.envelope import Clock, Envelope
from lrsearch.core.records import Timing, Values
from lrsearch.engine.jobs.envelopes import build_envelope
from lrsearch.engine.jobs.tried_job import OpenJob
from lrsearch.training.data import VariantBatches

_TIMED_STEPS = 5
_VALIDATION_SHARE = 0.4
"""About what a forward pass costs, as a share of a training step."""
_HEADROOM = 4
"""The first steps may be this many times slower than the later ones, which the run goes by."""


def time_steps(opened: OpenJob, roots: Sequence[Values], began: float) -> Timing:
    """Time a step of each variant, with its batch and its share of an epoch's validation.

    `began` is when the run's set-up did, by `time.monotonic`.
    """
    seconds: dict[str, float] = {}
    for root in roots:
        with closing(VariantBatches(opened.job, opened.batch_source)) as sources:
            batches = sources.of(root, job := opened.job.for_variant(root))
            own = replace(opened, job=job, batch_source=batches.training)
            step = statistics.median(own.try_steps(1 + _TIMED_STEPS)[1][1:])
            between = job.clock.steps_per_epoch * job.study.validate_every
            validation = _VALIDATION_SHARE * own.batch_source.valid_length / between
            pace = batches.scale.own / batches.scale.usual
            seconds[Timing.key(root)] = step * (1 + validation) * pace
    return Timing(time.monotonic() - began, seconds)


def clock_for(study: Study, timing: Timing, per_epoch: int, envelope: Envelope | None) -> Clock:
    """A clock with more epochs than the run will need. `envelope` replaces the study's."""
    steps = _HEADROOM * (study.search.budget_seconds or 0) / min(timing.step_seconds.values())
    epochs = math.ceil(steps / per_epoch)
    envelope = envelope or build_envelope(study.search.envelope, epochs, per_epoch)
    return Clock(epochs, per_epoch, envelope)
