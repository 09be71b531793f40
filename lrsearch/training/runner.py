"""The runner: it holds branches on one device and trains them on the same batches."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from lrsearch.core.protocols import Export, Position, Snapshot
from lrsearch.core.records import (
    Branch,
    EvalResult,
    Kind,
    Scores,
    TrainRequest,
    Values,
)
from lrsearch.core.seeds import derive_seed
from lrsearch.training import framework
from lrsearch.training.bad_data import check_batch
from lrsearch.training.batches import BatchSource
from lrsearch.training.evaluation import evaluate, evaluation_mode, run_on_each
from lrsearch.training.job import Job
from lrsearch.training.memory import keep_freed_memory
from lrsearch.training.pool import MakeReplica
from lrsearch.training.randomness import seed_globals
from lrsearch.training.replica import Replica
from lrsearch.training.residency import Residency
from lrsearch.training.stacking import Stack, can_stack

_EARLY_CHECKS = (4, 16, 64)
_CHECK_EVERY = 256
"""The loss is checked only at these steps after a fork, since reading it makes a GPU wait."""


def _next_check(age: int) -> int:
    regular = (age // _CHECK_EVERY + 1) * _CHECK_EVERY
    return next((early for early in _EARLY_CHECKS if early > age), regular)


class Runner:
    """An `Executor` for one device in this process. It trains in waves of as many as fit."""

    longest_call = 1.0
    """`train` returns after this many seconds, even if steps have become slower than foreseen."""

    def __init__(
        self,
        job: Job,
        batch_source: BatchSource,
        make_replica: MakeReplica = framework.make_replica,
    ) -> None:
        self._job, self._batch_source = job, batch_source
        self.branches = Residency(job, make_replica)
        keep_freed_memory()

    def place(self, branches: Sequence[Branch], snapshot: Snapshot | None) -> None:
        self.branches.place(branches, snapshot)

    def train(self, request: TrainRequest, limit: int) -> dict[int, Position]:
        self.branches.forget_other_means(request)
        positions = self._positions(request)
        if waiting := [id for id in request.branches if not positions[id].done]:
            waiting.sort(key=lambda id: not self.branches.is_live(id))
            start = positions[waiting[0]].step
            wave = next(self.branches.waves([id for id in waiting if positions[id].step == start]))
            self._train_wave(wave, range(start, min(request.until, start + limit)), request.window)
        return self._positions(request)

    def _train_wave(
        self, wave: list[Replica], steps: range, window: tuple[int, int] | None
    ) -> None:
        """Train from one check for divergence to the next, with the branches that are left."""
        step, born, deadline = steps.start, wave[0].born, time.monotonic() + self.longest_call
        while wave and step < steps.stop and time.monotonic() < deadline:
            check = born + _next_check(step - born)
            step = self._train_steps(wave, range(step, min(check, steps.stop)), window, deadline)
            for replica in wave if step == check else ():
                replica.check_loss()
            wave = [replica for replica in wave if not replica.diverged]

    def _train_steps(
        self, wave: list[Replica], steps: range, window: tuple[int, int] | None, deadline: float
    ) -> int:
        """The epoch loop. Returns the number of steps that the wave has then taken."""
        job = self._job

        def train_step(replica: Replica, batch: Any) -> None:
            replica.train_step(batch, window)

        stack = Stack(wave, job) if job.runtime.stack and can_stack(wave) else None
        for step in steps:
            with job.stopwatch.on("data"):
                batch = self._batch_source.training(step)
            seed = derive_seed(job.study.seed, "model", step)
            if stack:
                stack.train_step(batch, seed, window)
            else:
                run_on_each(wave, batch, seed, job, train_step, ("train", step))
            if time.monotonic() > deadline:
                break
        if stack:
            stack.write_back()
        return step + 1

    def score(self, request: TrainRequest) -> list[EvalResult]:
        waves = self.branches.waves(request.branches)
        results = {each.branch: each for wave in waves for each in self._score(wave, request)}
        return [results[id] for id in request.branches]

    def _score(self, wave: list[Replica], request: TrainRequest) -> Iterator[EvalResult]:
        job = self._job
        is_partial = request.partial and not job.findings.needs_whole_validation
        share = job.study.search.rung_data if is_partial else 1.0
        valid: dict[Replica, dict[Kind, Scores]] = {replica: {} for replica in wave}
        losses: dict[Replica, dict[Kind, tuple[float, ...]]] = {replica: {} for replica in wave}
        for replica in wave:
            replica.check_loss()
            replica.valid_meter.is_lenient = request.partial
        for kind in request.kinds:
            if not (healthy := [replica for replica in wave if not replica.diverged]):
                break
            with evaluation_mode(healthy, kind, job, self._batch_source):
                batches = job.stopwatch.loading(self._batch_source.validation(share))
                scored = evaluate(healthy, batches, "valid", job)
            for replica, pair in zip(healthy, scored, strict=True):
                valid[replica][kind], losses[replica][kind] = pair
        if all(replica.diverged or {} in valid[replica].values() for replica in wave):
            self._look_for_bad_data(wave[0])
        for replica in wave:
            result = EvalResult(
                replica.branch.id,
                replica.state.step,
                train=replica.meter.read(),
                valid=valid[replica],
                partial=request.partial,
                closes=request.closes,
                window=request.window if "mean" in request.kinds else None,
                rates=tuple(float(group["lr"]) for group in replica.state.optimizer.param_groups),
                fault="diverged" if replica.diverged else None,
                batch_losses=losses[replica],
            )
            closes = request.closes and not result.fault
            yield self._close_row(replica, result) if closes else result

    def _look_for_bad_data(self, replica: Replica) -> None:
        """When no branch has a score, the cause may be a batch rather than their rates."""
        source = self._batch_source.undivided
        # A bad gradient shows in the loss only after the optimizer's next step.
        for last in [*replica.meter.bad_steps, replica.state.step - 1]:
            for step in range(max(0, last - replica.accumulate), last + 1):
                check_batch(self._job, source.training(step), "train", step)
        if not (replica.diverged or replica.has_exploded()):
            for index, batch in source.validation():
                check_batch(self._job, batch, "valid", index)

    def _close_row(self, replica: Replica, result: EvalResult) -> EvalResult:
        """Start the next row of the history, and tell callbacks if an epoch has ended."""
        replica.meter.reset()
        replica.state.scores = result.columns("raw")
        if result.step % self._job.clock.steps_per_epoch == 0:
            self._call_hooks(replica, "on_epoch_end")
            result = replace(result, wants_stop=replica.state.wants_stop)
        return replace(result, train=replica.logged_scores() | result.train)

    def snapshot(self, branch: int) -> Snapshot:
        return self.branches.snapshot(branch)

    def finalize(self, branch: int) -> Snapshot:
        replica = self.replica(branch)
        self._call_hooks(replica, "on_round_end")
        replica.mean.load(None, 0)  # the mean is never carried into the next round
        return replica.snapshot()

    def export(self, branch: int, kind: Kind) -> Export:
        replica = self.replica(branch)
        with evaluation_mode([replica], kind, self._job, self._batch_source):
            return replica.export()

    def drop(self, branches: Sequence[int]) -> None:
        self.branches.drop(branches)

    def close(self) -> None:
        self.branches.close()

    def replica(self, branch: int) -> Replica:
        return next(self.branches.waves([branch]))[0]

    def evaluate(self, values: Values, weights: Export, split: str) -> Scores:
        """The scores of some weights on the "train", "valid" or "test" data."""
        self.place([Branch(-1, None, values)], None)
        replica = self.replica(-1)
        with replica.eval_weights("raw"), torch.no_grad():
            replica.extra.load_export(weights)
            replica.setter.restore_loss(replica.state)
            replica.valid_meter.is_lenient = False
            [(scores, _)] = evaluate([replica], self._batch_source.split(split), split, self._job)
        self.drop([-1])
        for index, batch in () if scores else self._batch_source.split(split):
            check_batch(self._job, batch, split, index)
        return scores

    def _call_hooks(self, replica: Replica, event: str) -> None:
        seed = derive_seed(self._job.study.seed, event, replica.state.step)
        seed_globals(seed, self._job.runtime.device)
        replica.call_hooks(event)

    def _positions(self, request: TrainRequest) -> dict[int, Position]:
        return {id: self.branches.position(id, request.until) for id in request.branches}
