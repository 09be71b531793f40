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
from lrsearch.training.device.assertions import is_device_lost, on_behalf_of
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
    for replica in replicas:
        if replica.diverged:
            continue
        seed_globals(seed, job.runtime.device)
        try:
            with on_behalf_of(replica.branch.id, job.runtime.device):
                act(replica, cloned(batch))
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
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        norms = {r: learning_norms(r.state.model) if batches else [] for r in replicas}
        for replica in replicas:
            stack.enter_context(replica.eval_weights(kind))
        if outdated := [replica for replica in replicas if norms[replica]]:
            with recomputing_statistics(
                [layer for replica in outdated for layer in norms[replica]]
            ):
                for index, batch in enumerate(batch_source.opening(batches)):
                    seed = derive_seed(job.study.seed, "norms", index)
                    run_on_each(
                        outdated, batch, seed, job, Replica.statistics_forward, ("train", index)
                    )
        yield


def evaluate(
    replicas: Sequence[Replica], batches: Iterable[tuple[int, Any]], split: str, job: Job
) -> list[tuple[Scores, tuple[float, ...]]]:
    """Each replica's scores, and its loss on each batch. Call it inside `evaluation_mode`."""
    losses: dict[Replica, list[torch.Tensor]] = {replica: [] for replica in replicas}

    def score(replica: Replica, batch: Any) -> None:
        state = replica.state
        state.batch, state.split = batch, split
        replica.call_hooks("on_eval_batch_start")
        state.output = replica.eval_forward(state.batch)
        replica.valid_meter.add(state.output, replica.forward.sums)
        if "loss" in state.output:
            losses[replica].append(
                torch.as_tensor(state.output["loss"]).detach().float().reshape(())
            )
        replica.call_hooks("on_eval_batch_end")

    for replica in replicas:
        replica.valid_meter.reset()
    for index, batch in batches:
        seed = derive_seed(job.study.seed, split, index)
        run_on_each(replicas, batch, seed, job, score, (split, index))
    found: dict[Replica, Scores] = {}

    def read(replica: Replica, _: Any) -> None:
        found[replica] = replica.valid_meter.read()

    run_on_each(replicas, None, derive_seed(job.study.seed, split, "end"), job, read, (split, 0))
    results = []
    for replica, own in losses.items():
        scores = found.get(replica, {})
        # A batch without labels has NaN for its loss, and tells no branch from another.
        by_batch = (
            tuple(torch.stack(own).nan_to_num(0, math.inf, -math.inf).tolist()) if own else ()
        )
        results.append((scores if "loss" in scores or not own else {}, by_batch))
    return results
