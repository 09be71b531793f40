"""Choosing a job's device, precision and fast paths, by trying each on a batch."""

import logging
import math
import textwrap
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch

from lrsearch.config.study import Study
from lrsearch.core.envelope import Clock
from lrsearch.core.records import Choice
from lrsearch.task import PreparedTask, Task
from lrsearch.training.branches.scratch import dry_run, scratch_replica, simplified
from lrsearch.training.branches.stacking import Stack, obstacle
from lrsearch.training.checks.precision import harm_of_half_precision
from lrsearch.training.checks.rehearsal import has_own_code, undoing_trials
from lrsearch.training.data.batch_source import BatchSource
from lrsearch.training.device.assertions import is_device_lost
from lrsearch.training.device.memory import is_out_of_memory
from lrsearch.training.device.runtime import (
    RuntimeOptions,
    choose,
    configured,
    is_distributed,
    tf32_for,
)
from lrsearch.training.job import Job
from lrsearch.training.nested import cloned, map_tensors, tensors_in
from lrsearch.training.randomness import seed_globals

log = logging.getLogger(__name__)


def choose_options(
    job: Job, batch: Any, device: Choice, width: int, earlier: Mapping[str, Choice]
) -> dict[str, Choice]:
    """The job's runtime options, and why each was chosen. A resume keeps the `earlier`."""
    study, steps = job.study, job.clock.steps_per_epoch
    choices = choose(study, job.task, device, steps, batch, width, job.needs.closure)
    is_kept = earlier and torch.device(earlier["device"].value).type == job.runtime.device.type
    if is_kept:
        choices |= {
            n: c for n, c in earlier.items() if n != "device" and getattr(study, n) == "auto"
        }
        if not study.threads and earlier["threads"].value < choices["threads"].value:
            choices["threads"] = earlier["threads"]
    elif study.precision == "auto" and choices["precision"].value != "fp32":
        half = RuntimeOptions.of({name: choices[name] for name in ("device", "precision", "tf32")})
        if harm := harm_of_half_precision(replace(job, runtime=half), batch):
            choices["precision"] = Choice("fp32", harm)
            if study.tf32 == "auto":
                choices["tf32"] = tf32_for(half.device, tolerates_rounding=False)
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
    return choices


def working_device(study: Study, original: Task, task: PreparedTask, found: Choice) -> Choice:
    """The GPU that `device: auto` has found, or the CPU for a task that runs only there.

    A script that knows only CUDA keeps its tensors on the CPU of a Mac, and MPS lacks some kernels.
    """
    gpu, cpu = torch.device(found.value), torch.device("cpu")
    if gpu == cpu or is_distributed():
        return found
    with undoing_trials(original):
        for split, error in _errors_on(gpu, study, task).items():
            is_tasks_fault = not (is_out_of_memory(error) or is_device_lost(error))
            if is_tasks_fault and split not in _errors_on(cpu, study, task):
                reason = f"{split} fails on {gpu}: {textwrap.shorten(str(error), 120)}"
                log.warning("Training on the CPU, because %s", reason)
                return Choice("cpu", reason)
    return found


def _errors_on(device: torch.device, study: Study, task: PreparedTask) -> dict[str, Exception]:
    """What a training batch and a validation batch raise on this device."""
    job = simplified(Job(study, task, Clock(1, 1), RuntimeOptions(device)))

    def train(source: BatchSource) -> None:
        scratch_replica(job).train_forward(cloned(source.opening(1)[0]))["loss"].backward()

    def validate(source: BatchSource) -> None:
        with (replica := scratch_replica(job)).eval_weights("raw"):
            replica.eval_forward(cloned(source.first_validation()))

    errors = {}
    source = BatchSource(task, study.seed, device, study.valid_steps)
    with closing(source), configured(job.runtime, study.deterministic):
        for split, attempt in (("training", train), ("validation", validate)):
            try:
                attempt(source)
            except Exception as error:
                errors[split] = error.with_traceback(None)  # its frames hold the replica
    return errors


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
