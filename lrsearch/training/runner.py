"""The runner: it holds branches on one device and trains them on the same batches."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from lrsearch.core.protocols import Export, Position, Snapshot
from lrsearch.core.records import Branch, EvalResult, Kind, Scores, TrainRequest, Values
from lrsearch.core.seeds import derive_seed
from lrsearch.training.branches.bad_data import check_batch
from lrsearch.training.branches.evaluation import evaluate, evaluation_mode, run_on_each
from lrsearch.training.branches.replica_pool import MakeReplica
from lrsearch.training.branches.residency import Residency
from lrsearch.training.branches.stacking import Stack, can_stack
from lrsearch.training.data.batch_source import BatchSource
from lrsearch.training.data.variant_batches import Batches, StepScale, VariantBatches
from lrsearch.training.device.memory import reserve_heap
from lrsearch.training.job import Job
from lrsearch.training.randomness import seed_globals
from lrsearch.training.replica import Replica

_COPIES = 20
"""A search on the CPU holds about so many times the weights at its peak."""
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

    def __init__(self, job: Job, batch_source: BatchSource, make: MakeReplica = Replica) -> None:
        self._job, self._sources = job, VariantBatches(job, batch_source, self._divided)
        self.branches = Residency(job, make)
        self._stack: Stack | None = None
        self._heap = reserve_heap(_COPIES * job.model_bytes)

    def place(self, branches: Sequence[Branch], snapshot: Snapshot | None) -> None:
        self._unstack()
        own = [StepScale.of(self._job, branch.values).branch(branch) for branch in branches]
        self.branches.place(own, snapshot)

    def train(self, request: TrainRequest, limit: int) -> dict[int, Position]:
        """Take at most `limit` steps with one wave, live branches first."""
        waiting = []
        for own in self._parts(request).values():
            self.branches.forget_other_means(own)
            positions = {id: self.branches.position(id, own.until) for id in own.branches}
            waiting += [(id, at.step, own) for id, at in positions.items() if not at.done]
        if waiting:
            waiting.sort(key=lambda entry: not self.branches.is_live(entry[0]))
            _, start, own = waiting[0]
            ids = [id for id, step, part in waiting if step == start and part is own]
            if self._stack and self._stack.ids != ids:
                self._unstack()
            wave = next(self.branches.waves(ids))
            self._train_wave(wave, range(start, min(own.until, start + limit)), own.window)
        return self._positions(request)

    def _train_wave(
        self, wave: list[Replica], steps: range, window: tuple[int, int] | None
    ) -> None:
        """Train from one check for divergence to the next, with the branches that are left."""
        step, born, deadline = steps.start, wave[0].born, time.monotonic() + self.longest_call
        while wave and step < steps.stop and time.monotonic() < deadline:
            check = born + _next_check(step - born)
            step = self._train_steps(wave, range(step, min(check, steps.stop)), window, deadline)
            if step == check:
                self._unstack()
                for replica in wave:
                    replica.check_loss()
            wave = [replica for replica in wave if not replica.diverged]

    def _train_steps(
        self, wave: list[Replica], steps: range, window: tuple[int, int] | None, deadline: float
    ) -> int:
        """The epoch loop. Returns the number of steps that the wave has then taken."""
        job, *others = (self.branches.job_of(replica.branch.id) for replica in wave)
        self._sources.turn_to(batches := self._batches(wave[0].branch.id))

        def train_step(replica: Replica, batch: Any) -> None:
            replica.train_step(batch, window)

        may_stack = job.runtime.stack and all(other is job for other in others)
        if may_stack and not self._stack and can_stack(wave):
            self._stack = Stack(wave, job)
        seeds = [derive_seed(job.study.seed, "model", step) for step in steps]
        loaded = job.stopwatch.loading(map(batches.training.training, steps))
        for step, seed, batch in zip(steps, seeds, loaded, strict=True):
            if self._stack:
                self._stack.train_step(batch, seed, window)
            else:
                run_on_each(wave, batch, seed, job, train_step, ("train", step))
            if time.monotonic() > deadline:
                break
        if not job.study.steps_per_epoch:
            batches.training.check_passes_are_epochs()
        return step + 1

    def _unstack(self) -> None:
        """Bring the replicas up to date. A stack lasts from one `train` to the next of its wave."""
        if self._stack:
            self._stack.write_back()
        self._stack = None

    def score(self, request: TrainRequest) -> list[EvalResult]:
        self._unstack()
        results = {
            each.branch: each
            for batches, own in self._parts(request).items()
            for wave in self.branches.waves(own.branches)
            for each in self._score(wave, request, batches)
        }
        return [results[id] for id in request.branches]

    def _score(
        self, wave: list[Replica], request: TrainRequest, source: Batches
    ) -> Iterator[EvalResult]:
        job = self.branches.job_of(wave[0].branch.id)
        self._sources.turn_to(source)
        share = job.study.search.rung_data if request.partial else 1.0
        valid: dict[Replica, dict[Kind, Scores]] = {replica: {} for replica in wave}
        losses: dict[Replica, dict[Kind, tuple[float, ...]]] = {replica: {} for replica in wave}
        for replica in wave:
            replica.check_loss()
            replica.valid_meter.is_lenient = request.partial
        for kind in request.kinds:
            if not (healthy := [replica for replica in wave if not replica.diverged]):
                break
            with evaluation_mode(healthy, kind, job, source.training):
                batches = job.stopwatch.loading(source.validation.validation(share))
                scored = evaluate(healthy, batches, "valid", job)
            for replica, pair in zip(healthy, scored, strict=True):
                valid[replica][kind], losses[replica][kind] = pair
        if all(replica.diverged or {} in valid[replica].values() for replica in wave):
            self._look_for_bad_data(wave[0], job, source)
        for replica in wave:
            result = EvalResult(
                replica.branch.id,
                source.scale.run_step(replica.state.step, request.until),
                train=replica.meter.read(),
                valid=valid[replica],
                partial=request.partial,
                closes=request.closes,
                window=request.window if "mean" in request.kinds else None,
                rates=tuple(float(group["lr"]) for group in replica.state.optimizer.param_groups),
                rates_are_set=replica.rates.are_set,
                fault="diverged" if replica.diverged else None,
                batch_losses=losses[replica],
            )
            closes = request.closes and not result.fault
            yield self._close_row(replica, result) if closes else result

    def _look_for_bad_data(self, replica: Replica, job: Job, source: Batches) -> None:
        """When no branch has a score, the cause may be a batch rather than their rates."""
        # A bad gradient shows in the loss only after the optimizer's next step.
        for last in [*replica.meter.bad_steps, replica.state.step - 1]:
            for step in range(max(0, last - replica.accumulate), last + 1):
                check_batch(job, source.training.undivided.training(step), "train", step)
        if not (replica.diverged or replica.has_exploded()):
            for index, batch in source.validation.undivided.validation():
                check_batch(job, batch, "valid", index)

    def _close_row(self, replica: Replica, result: EvalResult) -> EvalResult:
        """Start the next row of the history, and tell callbacks if an epoch has ended."""
        replica.meter.reset()
        replica.state.scores = result.columns("raw")
        if result.step % self._job.clock.steps_per_epoch == 0:
            self._call_hooks(replica, "on_epoch_end")
            result = replace(result, wants_stop=replica.state.wants_stop)
        return result

    def snapshot(self, branch: int) -> Snapshot:
        self._unstack()
        return self.branches.snapshot(branch)

    def finalize(self, branch: int) -> Snapshot:
        self._sources.close(but=self.branches.forget_unused_variants())
        replica = self.replica(branch)
        self._call_hooks(replica, "on_round_end")
        replica.mean.load(None, 0)  # the mean is never carried into the next round
        return replica.snapshot()

    def export(self, branch: int, kind: Kind) -> Export:
        replica = self.replica(branch)
        job, source = self.branches.job_of(branch), self._batches(branch).training
        with evaluation_mode([replica], kind, job, source):
            return replica.export()

    def drop(self, branches: Sequence[int]) -> None:
        self._unstack()
        self.branches.drop(branches)

    def close(self) -> None:
        self.branches.close()
        self._sources.close()
        self._stack = self._heap = None

    def replica(self, branch: int) -> Replica:
        self._unstack()
        return next(self.branches.waves([branch]))[0]

    def evaluate(
        self, values: Values, weights: Export, split: str, select: Callable[[Any], Any] = iter
    ) -> Scores:
        """The scores of some weights on the "train", "valid" or "test" data.

        `select` takes the split's (index, batch) pairs, and gives those to score.
        """
        self.place([Branch(-1, None, values)], None)
        replica, job, batches = self.replica(-1), self.branches.job_of(-1), self._batches(-1)
        source = batches.training if split == "train" else batches.validation
        with replica.eval_weights("raw"), torch.no_grad():
            replica.extra.load_export(weights)
            replica.setter.restore_loss(replica.state)
            replica.valid_meter.is_lenient = False
            [(scores, _)] = evaluate([replica], select(source.split(split)), split, job)
        self.drop([-1])
        if not scores:
            for index, batch in source.split(split):
                check_batch(job, batch, split, index)
        return scores

    def _call_hooks(self, replica: Replica, event: str) -> None:
        seed = derive_seed(self._job.study.seed, event, replica.state.step)
        seed_globals(seed, self._job.runtime.device)
        replica.call_hooks(event)

    def _positions(self, request: TrainRequest) -> dict[int, Position]:
        positions = {}
        for id in request.branches:
            scale = self._batches(id).scale
            own = self.branches.position(id, scale.own_step(request.until))
            positions[id] = replace(own, step=scale.run_step(own.step, request.until))
        return positions

    def _parts(self, request: TrainRequest) -> dict[Batches, TrainRequest]:
        """The request for each group of branches that share their batches, in its own steps."""
        groups: dict[Batches, list[int]] = {}
        for id in request.branches:
            groups.setdefault(self._batches(id), []).append(id)
        return {
            batches: batches.scale.request(replace(request, branches=tuple(ids)))
            for batches, ids in groups.items()
        }

    def _batches(self, branch: int) -> Batches:
        return self._sources.of(self.branches.values_of(branch), self.branches.job_of(branch))

    def _divided(self, job: Job, whole: BatchSource) -> BatchSource:
        """What this runner takes of a variant's own batches. A rank takes only its share."""
        return whole
