"""What one branch takes in memory, and from that where each branch can wait."""

import logging
import math
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass, replace

import torch
from torch import Tensor

from lrsearch.core.errors import RunError
from lrsearch.core.words import in_bytes
from lrsearch.training.branches.scratch import dry_run, scratch_replica, simplified
from lrsearch.training.data.batch_source import BatchSource
from lrsearch.training.data.variant_batches import VariantBatches
from lrsearch.training.device.memory import MemoryPlan, free_bytes, is_out_of_memory, release_memory
from lrsearch.training.job import Job
from lrsearch.training.nested import cloned, size_in_bytes, tensors_in
from lrsearch.training.state.attributes import named_parameters
from lrsearch.training.state.averages import average_type
from lrsearch.training.state.optimizer_state import optimizers_in

log = logging.getLogger(__name__)

_WORKSPACE = 1.25
"""A step needs more than the activations that it saves: kernels' workspace, and fragmentation."""
_HOST_SHARE = 0.5
"""Branches get this share of the host's free memory. Checkpoints and loaders need the rest."""
_AMPLE = 64
"""A host with this many times the model's bytes free is not worth measuring a branch for."""


@dataclass(frozen=True)
class Footprint:
    """Sizes in bytes. Branches share the `frozen` weights, and take their steps in turn.

    `weights` are the others, with the buffers. `mean` and `ema` are 0 unless the study has them.
    """

    frozen: int
    weights: int
    optimizer: int
    mean: int
    ema: int
    gradients: int
    activations: int

    @property
    def branch(self) -> int:
        """What each branch holds between steps."""
        return self.weights + self.optimizer + self.ema + self.mean

    @property
    def least(self) -> int:
        """One branch in a step, with its mean weights on the host: what a plain loop takes."""
        return self.frozen + self.branch - self.mean + self.gradients + self.activations


def plan_memory(
    job: Job, footprint: Footprint, on_device: int | None, on_host: int | None = None
) -> MemoryPlan:
    """The plan for so many free bytes. Those of the device may be unknown."""
    most, is_cpu = job.study.max_live or math.inf, job.runtime.device.type == "cpu"
    on_host = free_on_host() if on_host is None else on_host
    waiting = int(on_host * _HOST_SHARE) // max(1, footprint.branch)
    if on_device is None:
        return MemoryPlan(most, waiting)
    step = footprint.gradients + int(footprint.activations * _WORKSPACE)
    each = max(1, footprint.branch)
    if job.study.accumulate > 1:  # then every branch holds gradients between its steps
        step, each = step - footprint.gradients, each + footprint.gradients
    room = int(on_device * _HOST_SHARE) if is_cpu else on_device
    fitting = (room - footprint.frozen - step) // each
    live = max(1, min(most, fitting))
    if is_cpu:
        return MemoryPlan(live, max(0, waiting - live))
    return MemoryPlan(live, waiting, mean_on_host=fitting < 1)


def plan_for(job: Job, batch_source: BatchSource, ranks: int = 1) -> MemoryPlan:
    """Measure one branch, and plan for the memory that is free now. `ranks` may share the host."""
    unplanned, device = MemoryPlan(job.study.max_live or math.inf), job.runtime.device
    is_cpu = device.type == "cpu"
    if is_cpu and _AMPLE * job.model_bytes * ranks < free_on_host():
        return unplanned
    try:
        footprint = measure(job, batch_source)
    except Exception as error:  # if the fault is the task's own, training will show it
        log.debug("A branch could not be measured: %s", error)
        return unplanned
    if ranks > 1:  # DDP keeps buckets of the gradients' size for each branch
        footprint = replace(footprint, weights=footprint.weights + footprint.gradients)
    on_host = free_on_host() // ranks
    return plan_memory(job, footprint, on_host if is_cpu else free_bytes(device), on_host)


def free_on_host() -> int:
    return free_bytes(torch.device("cpu")) or 0


def measure(job: Job, batch_source: BatchSource) -> Footprint:
    """Each size at its largest among the variants, since any of them may be live."""
    variants = VariantBatches(job, batch_source).each()
    return Footprint(*map(max, zip(*(astuple(_measure(*each)) for each in variants), strict=True)))


def _measure(job: Job, batch_source: BatchSource) -> Footprint:
    """Try a step. What does not fit is estimated, so that an error can say how much is missing."""
    parameters, study = named_parameters(job.task), job.study
    frozen = _bytes_of([p for name, p in parameters.items() if name in job.frozen])
    learned = _bytes_of(parameters) - frozen
    gradients = _bytes_of([p for p in parameters.values() if p.requires_grad])
    averaged = (p for name, p in parameters.items() if name not in job.frozen)
    average = sum(p.numel() * average_type(p).itemsize for p in averaged)
    sizes: list[int] = []
    optimizer = gradients * (1 if isinstance(job.task.optimizer, torch.optim.SGD) else 2)
    trial = simplified(job)
    try:
        [batch] = batch_source.opening(1)
        _note_activations(trial, batch, sizes)
        optimizer = _state_after_a_step(trial, batch)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    release_memory(job.runtime.device)
    return Footprint(
        frozen=frozen,
        weights=learned + _bytes_of(list(job.task.model.buffers())),
        optimizer=optimizer,
        mean=average if study.search.score == "mean" else 0,
        ema=average if study.ema else 0,
        gradients=gradients,
        activations=sum(sizes),
    )


def does_not_fit(job: Job, batch_source: BatchSource, cause: str) -> RunError:
    """The error for a task of which not even one branch fits. Call it with no replica alive."""
    device, size = job.runtime.device, measure(job, batch_source)
    free = free_bytes(device)
    parts = {
        "weights": size.frozen + size.weights + size.ema,
        "gradients": size.gradients,
        "optimizer state": size.optimizer,
        "activations": size.activations,
    }
    listing = ", ".join(f"{name} {in_bytes(count)}" for name, count in parts.items())
    lack = (
        "A step needs more on top, such as workspace for kernels or a larger batch than the first."
    )
    if free is not None and free < size.least:
        lack = f"{in_bytes(free)} is free, so at least {in_bytes(size.least - free)} is missing."
    advice = "Use smaller batches, and `accumulate` to keep their effective size."
    if device.type == "cuda" and job.runtime.precision == "fp32":
        advice += " `precision: bf16` halves the activations, but may cost accuracy."
    if free is not None and free < size.least - size.activations:
        advice = (
            "Smaller batches would not be enough: freeze layers or train adapters, or choose an "
            "optimizer with less state, such as SGD."
        )
    return RunError(
        f"Even one branch does not fit in the memory of {device}. It takes "
        f"{in_bytes(size.least)} ({listing}). {lack} {advice} ({cause})"
    )


@contextmanager
def explaining_a_lack_of_memory(job: Job, source: BatchSource) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        traceback.clear_frames(error.__traceback__)  # they hold the replica that did not fit
        release_memory(job.runtime.device)
        raise does_not_fit(job, source, str(error)) from None


def _note_activations(job: Job, batch: object, sizes: list[int]) -> None:
    """Note the size of what a forward pass saves for the backward pass, without keeping it."""
    replica = scratch_replica(job)
    weights = {_address(p) for p in named_parameters(replica.state).values()}
    seen: set[object] = set()

    def note(tensor: Tensor) -> None:
        # A tensor may be saved twice. Its address is soon reused, but the node that made it is not.
        origin = tensor.grad_fn or object(), tensor.output_nr
        if _address(tensor) not in weights and origin not in seen:
            seen.add(origin)
            sizes.append(size_in_bytes(tensor))

    try:
        with torch.autograd.graph.saved_tensors_hooks(note, _refuse), suppress(_BackwardError):
            replica.train_forward(cloned(batch))
    finally:
        seen.clear()  # the graph refers to `note`, and no collector sees through that circle


class _BackwardError(Exception):
    """The step takes a gradient inside its forward pass."""


def _refuse(_: None) -> Tensor:
    raise _BackwardError


def _state_after_a_step(job: Job, batch: object) -> int:
    optimizer = dry_run(job, batch, steps=1).state.optimizer
    return _bytes_of([vars(each).get("state", {}) for each in optimizers_in(optimizer)])


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


def _bytes_of(tree: object) -> int:
    """Tensors that are one object count once."""
    return size_in_bytes(list({id(tensor): tensor for tensor in tensors_in(tree)}.values()))
