"""Scoring several replicas in one pass over the data."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from lrsearch.core.records import Kind, Scores
from lrsearch.core.seeds import derive_seed
from lrsearch.training.branches.bad_data import check_batch
from lrsearch.training.data.batch_source import BatchSource
from lrsearch.training.device.assertions import is_device_lost, note_branch
from lrsearch.training.device.memory import is_out_of_memory
from lrsearch.training.job import Job
from lrsearch.training.nested import cloned
from lrsearch.training.randomness import seed_globals
from lrsearch.training.replica import Replica
from lrsearch.training.state.averages import learning_norms, recomputing_statistics

_NORM_BATCHES = 10
"""Averaged weights need new BatchNorm statistics, which are computed on this many batches."""


def run_on_each(
    replicas: Sequence[Replica],
    batch: Any,
    seed: int,
    job: Job,
    act: Callable[[Replica, Any], None],
    place: tuple[str, int],
) -> None:
    """Call `act` on each replica, with its own copy of the batch and the same random numbers.

    `place` is the batch's split and index.
    """
    device = job.runtime.device
    is_cuda = device.type == "cuda"
    for replica in replicas:
        if replica.diverged:
            continue
        seed_globals(seed, device)
        try:
            if is_cuda:
                note_branch(device, replica.branch.id)
            act(replica, cloned(batch))
            if is_cuda:
                note_branch(device)
        except (RuntimeError, ValueError, AssertionError) as error:
            # Some losses and distributions raise on NaN rather than pass it on.
            if is_out_of_memory(error) or is_device_lost(error):
                raise
            if not replica.has_exploded():
                check_batch(job, batch, *place)
                raise
            replica.diverged = True


@contextmanager
def evaluation_mode(
    replicas: Sequence[Replica], kind: Kind, job: Job, batch_source: BatchSource
) -> Iterator[None]:
    """Swap in the raw, mean or EMA weights for evaluation, with BatchNorm statistics to match."""
    batches = job.study.precise_bn or (_NORM_BATCHES if kind == "mean" else 0)
    norms = {r: learning_norms(r.state.model) if batches else [] for r in replicas}
    with torch.no_grad(), ExitStack() as stack:
        for replica in replicas:
            stack.enter_context(replica.eval_weights(kind))
        if outdated := [replica for replica in replicas if norms[replica]]:
            with recomputing_statistics([layer for own in norms.values() for layer in own]):
                for index, batch in enumerate(batch_source.opening(batches)):
                    seed, place = derive_seed(job.study.seed, "norms", index), ("train", index)
                    run_on_each(outdated, batch, seed, job, Replica.statistics_forward, place)
        yield


def evaluate(
    replicas: Sequence[Replica], batches: Iterable[tuple[int, Any]], split: str, job: Job
) -> list[tuple[Scores, tuple[float, ...]]]:
    """Each replica's scores, and its loss on each batch. Call it inside `evaluation_mode`."""
    found: dict[Replica, Scores] = {replica: {} for replica in replicas}
    losses: dict[Replica, list[Any]] = {replica: [] for replica in replicas}

    def score(replica: Replica, batch: Any) -> None:
        if (loss := replica.eval_step(batch, split)) is not None:
            losses[replica].append(torch.as_tensor(loss).detach().float().reshape(()))

    def read(replica: Replica, _: Any) -> None:
        scores = replica.valid_meter.read()
        found[replica] = scores if "loss" in scores or not losses[replica] else {}

    for replica in replicas:
        replica.valid_meter.reset()
    for index, batch in batches:
        seed = derive_seed(job.study.seed, split, index)
        run_on_each(replicas, batch, seed, job, score, (split, index))
    run_on_each(replicas, None, derive_seed(job.study.seed, split, "end"), job, read, (split, 0))
    return [(found[replica], _as_numbers(losses[replica])) for replica in replicas]


def _as_numbers(losses: list[torch.Tensor]) -> tuple[float, ...]:
    """A batch without labels has NaN for its loss, and tells no branch from another."""
    return tuple(torch.stack(losses).nan_to_num(0, math.inf, -math.inf).tolist()) if losses else ()
