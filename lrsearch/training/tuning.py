"""Choosing a job's precision and fast paths, and turning off those that fail in a dry run."""

import logging
import textwrap
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from lrsearch.core.records import Choice
from lrsearch.training.batches import BatchSource
from lrsearch.training.inspection import dry_run, scratch_replicas
from lrsearch.training.job import Job
from lrsearch.training.runtime import RuntimeOptions, choose, configured
from lrsearch.training.stacking import Stack, obstacle

log = logging.getLogger(__name__)


def tune(
    job: Job, batch_source: BatchSource, device: Choice, width: int, earlier: Mapping[str, Choice]
) -> tuple[Job, dict[str, Choice]]:
    """The job with its runtime options, and why each was chosen. A resume keeps the `earlier`."""
    study, [batch] = job.study, batch_source.opening(1)
    choices = choose(study, job.task, device, job.clock.steps_per_epoch, batch, width)
    if earlier and torch.device(earlier["device"].value).type == job.runtime.device.type:
        choices |= {
            n: c for n, c in earlier.items() if n != "device" and getattr(study, n) == "auto"
        }
        if not study.threads and earlier["threads"].value < choices["threads"].value:
            choices["threads"] = earlier["threads"]
    for name, find_obstacle in (("channels_last", _try_channels_last), ("stack", _try_stacking)):
        if not choices[name].value:
            continue
        trial = replace(job, runtime=RuntimeOptions.of(choices))
        try:
            with configured(trial.runtime, study.deterministic):
                reason = find_obstacle(trial, batch)
        except Exception as error:  # if the fault is the model's own, training will show it
            reason = f"the model fails with it: {textwrap.shorten(str(error), 120)}"
        if reason:
            choices[name] = Choice(False, reason)
            if getattr(study, name) is True:
                log.warning("%s is off, because %s", name, reason)
    return replace(job, runtime=RuntimeOptions.of(choices)), choices


def _try_channels_last(job: Job, batch: Any) -> None:
    """This layout breaks `view` on a convolution's output."""
    dry_run(job, batch, steps=1)


def _try_stacking(job: Job, batch: Any) -> str | None:
    """vmap cannot branch on a tensor's value, and a stack needs a gradient for each parameter."""
    if reason := obstacle(job):
        return reason
    stack = Stack(scratch_replicas(job, 2), job)
    stack.train_step(batch, 0, None)
    stack.write_back()
    return None
