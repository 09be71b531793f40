"""The leader's executor, whose every call is also made on the other ranks."""

import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from torch import nn

from lrsearch.config.resolved import differences
from lrsearch.core.errors import InputError
from lrsearch.core.protocols import Export, Position, Snapshot
from lrsearch.core.records import Branch, EvalResult, Kind, Scores, TrainRequest, Values
from lrsearch.execution.ranks.batches import RankBatchSource, is_sharded
from lrsearch.execution.ranks.group import ProcessGroup
from lrsearch.execution.ranks.replica import RankReplica
from lrsearch.task import Task
from lrsearch.training.batches import BatchSource
from lrsearch.training.hyperparameters import HyperparameterSetter
from lrsearch.training.inspection import fingerprint
from lrsearch.training.job import Job
from lrsearch.training.replica import Replica
from lrsearch.training.runner import Runner
from lrsearch.training.updater import load_optimizer


class RankRunner(Runner):
    """One rank's runner. All ranks make the same calls on theirs, in the same order."""

    longest_call = math.inf  # their clocks differ

    def __init__(self, job: Job, batch_source: RankBatchSource, team: ProcessGroup) -> None:
        super().__init__(job, batch_source, self._new_replica)
        self._team, self._own_feed = team, batch_source
        self._replicas: list[Replica] = []
        batch_source.after_validation = self._agree_on_divergence

    def _new_replica(self, task: Task, job: Job, setter: HyperparameterSetter) -> Replica:
        self._replicas.append(RankReplica(task, job, setter, self._team))
        return self._replicas[-1]

    def score(self, request: TrainRequest) -> list[EvalResult]:
        readings = super().score(request)
        own = self._own_feed.validated, [reading.batch_losses for reading in readings]
        ranks = self._team.gather(own)

        def in_order(place: int, kind: Kind) -> tuple[float, ...]:
            numbered = (zip(indices, of[place][kind], strict=False) for indices, of in ranks)
            return tuple(loss for _, loss in sorted(pair for rank in numbered for pair in rank))

        return [
            replace(reading, batch_losses={k: in_order(place, k) for k in reading.batch_losses})
            for place, reading in enumerate(readings)
        ]

    def close(self) -> None:
        super().close()
        self._replicas.clear()
        self._own_feed.close()

    def _agree_on_divergence(self) -> None:
        """A batch that only one rank validated may have shown it."""
        ranks = self._team.gather([replica.diverged for replica in self._replicas])
        for replica, *verdicts in zip(self._replicas, *ranks, strict=True):
            replica.diverged = any(verdicts)


class RankExecutor:
    """Every rank makes one, at the same time. The leader calls its methods; the others `serve`."""

    def __init__(self, job: Job, batch_source: BatchSource, team: ProcessGroup) -> None:
        self._team, self._job, self._batch_source = team, job, batch_source
        job = replace(job, runtime=replace(job.runtime, stack=False))
        team.group(job.runtime.device)
        with team.together():
            _check_same_task(job, batch_source, team)
            _take_leaders_state(job.task, team)
            self._runner = RankRunner(job, RankBatchSource(job, batch_source, team), team)

    def serve(self) -> None:
        """Follow the leader until it closes. An error is the leader's to report."""
        while True:
            method, arguments = self._team.broadcast()
            if method == "close":
                return self._runner.close()
            try:
                self._carry_out(method, arguments)
            except Exception:
                if self._team.is_broken:
                    raise

    def place(self, branches: Sequence[Branch], snapshot: Snapshot | None) -> None:
        self._order("place", branches, snapshot)

    def train(self, request: TrainRequest, limit: int) -> dict[int, Position]:
        return self._order("train", request, limit)

    def score(self, request: TrainRequest) -> list[EvalResult]:
        return self._order("score", request)

    def snapshot(self, branch: int) -> Snapshot:
        return self._order("snapshot", branch)

    def finalize(self, branch: int) -> Snapshot:
        return self._order("finalize", branch)

    def export(self, branch: int, kind: Kind) -> Export:
        return self._order("export", branch, kind)

    def evaluate(self, values: Values, weights: Mapping[str, Any], split: str) -> Scores:
        with closing(Runner(self._job, self._batch_source)) as runner:
            return runner.evaluate(values, weights, split)

    def drop(self, branches: Sequence[int]) -> None:
        self._order("drop", branches)

    def close(self) -> None:
        if not self._team.is_broken:
            self._team.broadcast(("close", ()))
        self._runner.close()

    def _order(self, method: str, *arguments: Any) -> Any:
        self._team.broadcast((method, arguments))
        return self._carry_out(method, arguments)

    def _carry_out(self, method: str, arguments: Sequence[Any]) -> Any:
        with self._team.together():
            return getattr(self._runner, method)(*arguments)


def _check_same_task(job: Job, batch_source: BatchSource, team: ProcessGroup) -> None:
    """Ranks divide each batch among them, which makes sense only if they hold the same one."""
    task = job.task
    if is_sharded(task.test_loader) or (job.study.average_best and is_sharded(task.valid_loader)):
        raise InputError(
            "The final evaluations run on rank 0 alone, so their loader must cover all of its "
            "data: leave out its DistributedSampler."
        )
    batches = {} if is_sharded(task.train_loader) else {"training": batch_source.opening(1)[0]}
    if not is_sharded(task.valid_loader):
        batches["validation"] = batch_source.first_validation()
    lengths = {
        "training batches": batch_source.train_length,
        "validation batches": batch_source.valid_length,
    }
    leaders, *others = team.gather(fingerprint(task, lengths, batches))
    for rank, own in enumerate(others, start=1):
        if found := list(differences(leaders, own, tolerance=1e-5)):
            raise InputError(
                f"Rank {rank} has another task than rank 0 ({found[0]}). Give every rank the same "
                "data, with any random split seeded, or use a DistributedSampler."
            )


def _take_leaders_state(task: Task, team: ProcessGroup) -> None:
    """A script may have drawn other initial weights on each rank, or the leader resumed its own."""
    modules = [part for part in (task.model, task.loss) if isinstance(part, nn.Module)]
    team.check()
    states, optimizer = team.broadcast(
        ([m.state_dict() for m in modules], task.optimizer.state_dict())
    )
    if not team.leads:
        for module, state in zip(modules, states, strict=True):
            module.load_state_dict(state)
        load_optimizer(task.optimizer, optimizer)
