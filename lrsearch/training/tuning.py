"""Choosing a job's precision and fast paths, and turning off those that fail in a dry run."""

import logging
import math
import textwrap
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from lrsearch.core.records import Choice
from lrsearch.training.batches import BatchSource
from lrsearch.training.job import Job
from lrsearch.training.memory import is_out_of_memory
from lrsearch.training.nested import cloned, map_tensors, tensors_in
from lrsearch.training.randomness import seed_globals
from lrsearch.training.runtime import RuntimeOptions, choose, configured
from lrsearch.training.self_check import has_own_code
from lrsearch.training.stacking import Stack, obstacle
from lrsearch.training.trials import dry_run, scratch_replica, simplified

log = logging.getLogger(__name__)


def tune(
    job: Job, batch_source: BatchSource, device: Choice, width: int, earlier: Mapping[str, Choice]
) -> tuple[Job, dict[str, Choice]]:
    """The job with its runtime options, and why each was chosen. A resume keeps the `earlier`."""
    study, [batch] = job.study, batch_source.opening(1)
    choices = choose(
        study, job.task, device, job.clock.steps_per_epoch, batch, width, job.findings.needs_closure
    )
    if earlier and torch.device(earlier["device"].value).type == job.runtime.device.type:
        choices |= {
            n: c for n, c in earlier.items() if n != "device" and getattr(study, n) == "auto"
        }
        if not study.threads and earlier["threads"].value < choices["threads"].value:
            choices["threads"] = earlier["threads"]
    if study.precision == "auto" and choices["precision"].value != "fp32":
        choices["precision"] = _tried_precision(job, choices["precision"], batch)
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


def _tried_precision(job: Job, half: Choice, batch: Any) -> Choice:
    """Full precision, if a step works in that but not in `half`."""

    def fault(precision: str) -> str | None:
        trial = replace(simplified(job), runtime=replace(job.runtime, precision=precision))
        with configured(trial.runtime, job.study.deterministic):
            try:
                loss = scratch_replica(trial).train_forward(cloned(batch))["loss"]
                loss.backward()
            except Exception as error:
                if is_out_of_memory(error):  # full precision would take more still
                    return None if precision == half.value else "out of memory"
                return textwrap.shorten(str(error), 120) or type(error).__name__
        return None if loss.isfinite() else "the loss is not finite"

    if (reason := fault(half.value)) and not fault("fp32"):
        return Choice("fp32", f"the task fails in {half.value}: {reason}")
    return half


def _try_channels_last(job: Job, batch: Any) -> None:
    """This layout breaks `view` on a convolution's output."""
    dry_run(job, batch, steps=1)


def _try_stacking(job: Job, batch: Any) -> str | None:
    """vmap cannot branch on a tensor's value, and a stack needs a gradient for each parameter."""
    if reason := obstacle(job):
        return reason
    replicas = [scratch_replica(job), scratch_replica(job)]
    stack = Stack(replicas, job)
    for parameter in replicas[0].state.model.parameters():  # the stack has its own weights by now
        parameter.detach().fill_(math.nan)
    stack.train_step(batch, 0, None)
    stack.write_back()
    if not has_own_code(job.task):
        return None
    alone = scratch_replica(job)
    seed_globals(0, job.runtime.device)
    alone.train_step(cloned(batch), None)
    if "loss" in alone.meter.read() and "loss" not in replicas[1].meter.read():
        return "a function uses the model's parameters directly"
    ours, theirs = replicas[1].extra.capture(), alone.extra.capture()
    is_alike = map_tensors(lambda t: t.shape, ours) == map_tensors(lambda t: t.shape, theirs)
    pairs = zip(tensors_in(ours), tensors_in(theirs), strict=False)
    if not (is_alike and all(torch.allclose(a, b, rtol=1e-2, atol=1e-4) for a, b in pairs)):
        return "the model changes its own attributes in a step"
    return None
