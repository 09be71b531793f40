"""Branches on one device in this process, and how to bring one back after its state was lost."""

import gc
import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch

from lrsearch.core.errors import RunError
from lrsearch.core.protocols import Export, Position, Snapshot
from lrsearch.core.records import Branch, EvalResult, Kind, Scores, TrainRequest, Values
from lrsearch.training.batches import BatchSource
from lrsearch.training.job import Job
from lrsearch.training.memory import is_out_of_memory
from lrsearch.training.runner import Runner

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
    """A runner that, when memory runs out, goes on with fewer branches at a time."""

    def __init__(self, job: Job, batch_source: BatchSource) -> None:
        self._runner = Runner(job, batch_source)
        self._histories: dict[int, ReplayLog] = {}

    def place(self, branches: Sequence[Branch], snapshot: Snapshot | None) -> None:
        self._runner.place(branches, snapshot)
        self._histories |= {branch.id: ReplayLog(branch, snapshot) for branch in branches}

    def train(self, request: TrainRequest, limit: int) -> dict[int, Position]:
        positions = self._retry_on_oom(lambda: self._runner.train(request, limit))
        for id, position in positions.items():
            self._histories[id].record_training(request, position)
        return positions

    def score(self, request: TrainRequest) -> list[EvalResult]:
        results = self._retry_on_oom(lambda: self._runner.score(request))
        for id in request.branches:
            self._histories[id].record_scoring(request)
        return results

    def snapshot(self, branch: int) -> Snapshot:
        return self._histories[branch].restart_from(self._runner.snapshot(branch))

    def finalize(self, branch: int) -> Snapshot:
        snapshot = self._retry_on_oom(lambda: self._runner.finalize(branch))
        return self._histories[branch].restart_from(snapshot)

    def export(self, branch: int, kind: Kind) -> Export:
        return self._retry_on_oom(lambda: self._runner.export(branch, kind))

    def evaluate(self, values: Values, weights: Export, split: str) -> Scores:
        return self._retry_on_oom(lambda: self._runner.evaluate(values, weights, split))

    def drop(self, branches: Sequence[int]) -> None:
        self._runner.drop(branches)
        for id in branches:
            self._histories.pop(id, None)

    def close(self) -> None:
        self._runner.close()

    def _retry_on_oom(self, action: Callable[[], T]) -> T:
        is_lost = False
        while True:
            try:
                for history in self._histories.values() if is_lost else ():
                    self._runner.place([history.branch], history.snapshot)
                    history.replay(lambda method, *args: getattr(self._runner, method)(*args))
                return action()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                live = int(min(self._runner.max_live, len(self._histories)))
                if live <= 1:
                    raise RunError(
                        "Even one branch does not fit in memory. Use smaller batches, and "
                        f"`accumulate` to keep their effective size. ({error})"
                    ) from error
            # The error may have struck in the middle of a step, so no live replica can be trusted.
            is_lost, self._runner.max_live = True, (live + 1) // 2
            self._runner.close()
            gc.collect()
            torch.cuda.empty_cache()
            log.warning("Out of memory: going on with %d branches at a time.", (live + 1) // 2)


def evaluate_once(job: Job, batch_source: BatchSource, *arguments: Any) -> Scores:
    """`Executor.evaluate` on a temporary runner in this process."""
    with closing(Runner(job, batch_source)) as runner:
        return runner.evaluate(*arguments)
