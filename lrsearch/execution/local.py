"""Branches on one device in this process, and how to bring one back after its state was lost."""

import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from lrsearch.core.protocols import Export, Position, Snapshot
from lrsearch.core.records import Branch, EvalResult, Kind, Scores, TrainRequest, Values
from lrsearch.execution.frameworks.executor import FrameworkExecutor
from lrsearch.training.checks import does_not_fit, plan_for
from lrsearch.training.data import BatchSource
from lrsearch.training.device import is_device_lost, is_out_of_memory, release_memory
from lrsearch.training.framework_task import FrameworkTask
from lrsearch.training.job import Job
from lrsearch.training.runner import Runner
from lrsearch.training.state import SharedWeightsChangedError

log = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass
class ReplayLog:
    """A branch's last snapshot, and the requests that it has been trained and scored on since.

    Training depends only on the snapshot and the step, so repeating them gives the same bits.
    """

    branch: Branch
    snapshot: Snapshot | None
    scored: list[TrainRequest] = field(default_factory=list)
    unscored: TrainRequest | None = None

    def restart_from(self, snapshot: Snapshot) -> Snapshot:
        self.snapshot, self.scored, self.unscored = snapshot, [], None
        return snapshot

    def record_training(self, request: TrainRequest, position: Position) -> None:
        # A diverged branch is `done` early. Its replay must run on until it diverges again.
        until = request.until if position.done else position.step
        self.unscored = replace(request, branches=(self.branch.id,), until=until)

    def record_scoring(self, request: TrainRequest) -> None:
        self.scored.append(replace(request, branches=(self.branch.id,)))
        self.unscored = None

    def replay(self, call: Callable[..., Any], limit: int = 64) -> None:
        """Repeat the requests through `call(method, *arguments)`, `limit` steps at a time.

        The branch must have been placed from `snapshot` first.
        """
        for request in filter(None, (*self.scored, self.unscored)):
            while not call("train", request, limit)[self.branch.id].done:
                pass
            if request is not self.unscored:
                call("score", request)


class LocalExecutor:
    """A runner whose branches are trained again if memory runs out or shared weights change."""

    def __init__(self, job: Job, batch_source: BatchSource) -> None:
        self._job, self._batch_source = job, batch_source
        self._runner = self._open_runner()
        self._histories: dict[int, ReplayLog] = {}

    def place(self, branches: Sequence[Branch], snapshot: Snapshot | None) -> None:
        self._recovering(lambda: self._runner.place(branches, snapshot), is_checked=False)
        self._histories |= {branch.id: ReplayLog(branch, snapshot) for branch in branches}

    def train(self, request: TrainRequest, limit: int) -> dict[int, Position]:
        positions = self._recovering(lambda: self._runner.train(request, limit), is_checked=False)
        for id, position in positions.items():
            self._histories[id].record_training(request, position)
        return positions

    def score(self, request: TrainRequest) -> list[EvalResult]:
        results = self._recovering(lambda: self._runner.score(request))
        for id in request.branches:
            self._histories[id].record_scoring(request)
        return results

    def snapshot(self, branch: int) -> Snapshot:
        """Its history does not start anew here, or host memory would hold every branch twice."""
        return self._recovering(lambda: self._runner.snapshot(branch))

    def finalize(self, branch: int) -> Snapshot:
        snapshot = self._recovering(lambda: self._runner.finalize(branch))
        return self._histories[branch].restart_from(snapshot)

    def export(self, branch: int, kind: Kind) -> Export:
        return self._recovering(lambda: self._runner.export(branch, kind))

    def evaluate(self, values: Values, weights: Export, split: str) -> Scores:
        action = partial(self._runner.evaluate, values, weights, split)
        return self._recovering(action, is_checked=False)  # it loads the frozen weights too

    def drop(self, branches: Sequence[int]) -> None:
        self._runner.drop(branches)
        for id in branches:
            self._histories.pop(id, None)

    def release_if_idle(self) -> None:
        """Free the device if no branch is left, so that another runner has room there."""
        if not self._histories:
            self._runner.close()
            release_memory(self._job.runtime.device)

    def close(self) -> None:
        self._runner.close()

    def _open_runner(self) -> Runner:
        runner = Runner(self._job, self._batch_source)
        runner.branches.plan = plan_for(self._job, self._batch_source)
        return runner

    def _recovering(self, action: Callable[[], T], is_checked: bool = True) -> T:
        """The action's result. If it `is_checked`, no change to shared weights has spoilt it."""
        is_lost = False
        while True:
            cause = None
            try:
                return self._attempt(action, is_lost, is_checked)
            except SharedWeightsChangedError as error:
                log.info(
                    "Training changes the frozen %s. So each branch gets its own copy, and is "
                    "trained again from its last fork.",
                    str(error),
                )
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                cause = str(error)
            # The error may have struck in the middle of a step, so no live replica can be trusted.
            is_lost = True
            self._runner.close()
            release_memory(self._job.runtime.device)
            if cause is not None:
                self._tighten_the_plan(cause)

    def _attempt(self, action: Callable[[], T], is_lost: bool, is_checked: bool) -> T:
        runner = self._runner
        try:
            for history in self._histories.values() if is_lost else ():
                runner.place([history.branch], history.snapshot)
                history.replay(lambda method, *args: getattr(runner, method)(*args))
            result = action()
        except Exception as error:
            is_known = isinstance(error, SharedWeightsChangedError)
            if not (is_known or is_out_of_memory(error) or is_device_lost(error)):
                runner.branches.check_shared_weights()  # a sibling may have written NaN to them
            raise
        if is_checked:
            runner.branches.check_shared_weights()
        return result

    def _tighten_the_plan(self, cause: str) -> None:
        job, branches = self._job, self._runner.branches
        plan, live = branches.plan, int(min(branches.plan.live, len(self._histories)))
        has_a_mean = job.study.search.score == "mean" and job.runtime.device.type != "cpu"
        if live > 1:
            branches.plan = replace(plan, live=(live + 1) // 2)
            log.warning("Out of memory: going on with %d branches at a time.", (live + 1) // 2)
        elif has_a_mean and not plan.mean_on_host:
            branches.plan = replace(plan, live=1, mean_on_host=True)
            log.warning("Out of memory: going on with the mean weights in host memory.")
        elif branches.shared.stop_sharing_the_copied():
            log.warning("Out of memory: going on without the originals of unfrozen weights.")
        else:
            raise does_not_fit(job, self._batch_source, cause)


def local_executor(job: Job, batch_source: BatchSource) -> LocalExecutor | FrameworkExecutor:
    """The executor for one device in this process: the runner, or the task's own loop."""
    if isinstance(job.task, FrameworkTask):
        return FrameworkExecutor(job)
    return LocalExecutor(job, batch_source)


def evaluate_once(job: Job, batch_source: BatchSource, *arguments: Any) -> Scores:
    """`Executor.evaluate` on a temporary runner in this process."""
    is_own = isinstance(job.task, FrameworkTask)
    with closing(FrameworkExecutor(job) if is_own else Runner(job, batch_source)) as runner:
        return runner.evaluate(*arguments)
