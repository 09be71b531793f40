"""The leader's executor, whose every call is also made on the other ranks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partialmethod
from typing import Any, TypeVar

from torch import nn

from lrsearch.config.resolved import differences
from lrsearch.core.errors import InputError, RunError
from lrsearch.core.protocols import Export
from lrsearch.core.records import EvalResult, Kind, Scores, TrainRequest, Values
from lrsearch.execution.local import LocalExecutor, evaluate_once
from lrsearch.execution.ranks.group import ProcessGroup
from lrsearch.execution.ranks.rank_batches import RankBatchSource, is_sharded
from lrsearch.execution.ranks.rank_replica import RankReplica
from lrsearch.task import Task
from lrsearch.training.checks import batch_fingerprint, plan_for, settings_fingerprint
from lrsearch.training.data import BatchSource
from lrsearch.training.framework_task import FrameworkTask
from lrsearch.training.job import Job
from lrsearch.training.optimizers import HyperparameterSetter
from lrsearch.training.replica import Replica
from lrsearch.training.runner import Runner
from lrsearch.training.state import load_optimizer

T = TypeVar("T")


class RankRunner(Runner):
    """One rank's runner. All ranks make the same calls on theirs, in the same order."""

    longest_call = math.inf  # a time limit would stop the ranks at different steps

    def __init__(self, job: Job, batch_source: RankBatchSource, group: ProcessGroup) -> None:
        super().__init__(job, batch_source, self._new_replica)
        self._group, self._rank_batches = group, batch_source
        self._replicas: list[Replica] = []
        batch_source.after_validation = self._agree_on_divergence

    def _new_replica(self, task: Task, job: Job, setter: HyperparameterSetter) -> Replica:
        self._replicas.append(RankReplica(task, job, setter, self._group))
        return self._replicas[-1]

    def _divided(self, job: Job, whole: BatchSource) -> BatchSource:
        return RankBatchSource(job, whole, self._group)

    def score(self, request: TrainRequest) -> list[EvalResult]:
        results = super().score(request)
        own = self._rank_batches.validated, [result.batch_losses for result in results]
        ranks = self._group.gather(own)

        def in_order(place: int, kind: Kind) -> tuple[float, ...]:
            numbered = (zip(indices, of[place][kind], strict=False) for indices, of in ranks)
            return tuple(loss for _, loss in sorted(pair for rank in numbered for pair in rank))

        return [
            replace(result, batch_losses={k: in_order(place, k) for k in result.batch_losses})
            for place, result in enumerate(results)
        ]

    def close(self) -> None:
        super().close()
        self._replicas.clear()
        self._rank_batches.close()

    def _agree_on_divergence(self) -> None:
        """A branch may have diverged on a batch that only one rank validated."""
        ranks = self._group.gather([replica.diverged for replica in self._replicas])
        for replica, *flags in zip(self._replicas, *ranks, strict=True):
            replica.diverged = any(flags)


class _OneRank(LocalExecutor):
    """All ranks keep the same plan and train branches again together, so their calls match."""

    def __init__(self, job: Job, batch_source: BatchSource, group: ProcessGroup) -> None:
        self._group = group
        super().__init__(job, batch_source)

    def _open_runner(self) -> Runner:
        job, source, group = self._job, self._batch_source, self._group
        runner = RankRunner(job, RankBatchSource(job, source, group), group)
        plans = group.gather(plan_for(job, source, ranks=group.size))
        runner.branches.plan = min(plans, key=lambda plan: (plan.live, not plan.mean_on_host))
        return runner

    def _attempt(self, action: Callable[[], T], is_lost: bool, is_checked: bool) -> T:
        with self._group.together():
            return super()._attempt(action, is_lost, is_checked)

    def _tighten_the_plan(self, cause: str) -> None:
        """Other ranks may be inside a collective that this one has missed, so none can go on."""
        raise RunError(
            f"A rank ran out of memory ({cause}). The same command resumes the run; add "
            "`max_live: 1`, or start anew with smaller batches."
        )


class RankExecutor:
    """Every rank makes one, at the same time. The leader calls its methods; the others `serve`."""

    def __init__(self, job: Job, batch_source: BatchSource, group: ProcessGroup) -> None:
        if isinstance(job.task, FrameworkTask):
            raise InputError(
                "A Trainer or LightningModule cannot be searched under torchrun. Start one "
                "process, and set `devices` to train branches side by side."
            )
        self._group, self._job, self._batch_source = group, job, batch_source
        job = replace(job, runtime=replace(job.runtime, stack=False))
        group.for_device(job.runtime.device)
        with group.together():
            _check_same_task(job, batch_source, group)
            _take_leaders_state(job.task, group)
            self._local = _OneRank(job, batch_source, group)

    def serve(self) -> None:
        """Follow the leader until it closes. An error is the leader's to report."""
        while call := self._group.broadcast():
            try:
                self._call_here(*call)
            except Exception:
                if self._group.is_broken:
                    raise
        self._local.close()

    def evaluate(self, values: Values, weights: Export, split: str) -> Scores:
        """On the leader alone, so any loader or metric works. The others wait in `serve`."""
        self._call_on_all("release_if_idle")
        return evaluate_once(self._job, self._batch_source, values, weights, split)

    def close(self) -> None:
        if not self._group.is_broken:
            self._group.broadcast(None)
        self._local.close()

    def _call_on_all(self, method: str, *arguments: Any) -> Any:
        return self._call_here(*self._group.broadcast((method, arguments)))

    def _call_here(self, method: str, arguments: Sequence[Any]) -> Any:
        with self._group.together():
            return getattr(self._local, method)(*arguments)

    place = partialmethod(_call_on_all, "place")
    train = partialmethod(_call_on_all, "train")
    score = partialmethod(_call_on_all, "score")
    snapshot = partialmethod(_call_on_all, "snapshot")
    finalize = partialmethod(_call_on_all, "finalize")
    export = partialmethod(_call_on_all, "export")
    drop = partialmethod(_call_on_all, "drop")


def _check_same_task(job: Job, batch_source: BatchSource, group: ProcessGroup) -> None:
    """The ranks divide each batch among them, so they must all load the same batches."""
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
    firsts = {f"first {name} batch": batch_fingerprint(batch) for name, batch in batches.items()}
    data = {**firsts, **lengths, "checksum": task.data_digest}
    leaders, *others = group.gather(settings_fingerprint(task) | {"data": data})
    for rank, own in enumerate(others, start=1):
        if found := list(differences(leaders, own, tolerance=1e-5)):
            raise InputError(
                f"Rank {rank} has another task than rank 0 ({found[0]}). Give every rank the same "
                "data, with any random split seeded, or use a DistributedSampler."
            )


def _take_leaders_state(task: Task, group: ProcessGroup) -> None:
    """A script may have drawn other initial weights on each rank, or the leader resumed its own."""
    modules = [part for part in (task.model, task.loss) if isinstance(part, nn.Module)]
    group.check()
    states, optimizer = group.broadcast(
        ([m.state_dict() for m in modules], task.optimizer.state_dict())
    )
    if not group.leads:
        for module, state in zip(modules, states, strict=True):
            module.load_state_dict(state)
        load_optimizer(task.optimizer, optimizer)
