"""Branches on one device in this process."""

import gc
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from lrsearch.core.errors import RunError
from lrsearch.core.protocols import Export, Position, Snapshot
from lrsearch.core.records import Branch, EvalResult, Kind, Scores, TrainRequest, Values
from lrsearch.execution.replay_log import ReplayLog, retrace
from lrsearch.training.batches import BatchSource
from lrsearch.training.job import Job
from lrsearch.training.memory import is_out_of_memory
from lrsearch.training.runner import Runner

log = logging.getLogger(__name__)
T = TypeVar("T")


class LocalExecutor:
    """A runner that answers a lack of memory with smaller waves, and goes on."""

    def __init__(self, job: Job, batch_source: BatchSource) -> None:
        self._runner = Runner(job, batch_source)
        self._trails: dict[int, ReplayLog] = {}

    def place(self, branches: Sequence[Branch], snapshot: Snapshot | None) -> None:
        self._runner.place(branches, snapshot)
        self._trails |= {branch.id: ReplayLog(branch, snapshot) for branch in branches}

    def train(self, request: TrainRequest, limit: int) -> dict[int, Position]:
        positions = self._fitting(lambda: self._runner.train(request, limit))
        for id, position in positions.items():
            self._trails[id].trained(request, position)
        return positions

    def score(self, request: TrainRequest) -> list[EvalResult]:
        readings = self._fitting(lambda: self._runner.score(request))
        for id in request.branches:
            self._trails[id].was_scored(request)
        return readings

    def snapshot(self, branch: int) -> Snapshot:
        snapshot = self._runner.snapshot(branch)
        self._trails[branch].restart_from(snapshot)
        return snapshot

    def finalize(self, branch: int) -> Snapshot:
        snapshot = self._fitting(lambda: self._runner.finalize(branch))
        self._trails[branch].restart_from(snapshot)
        return snapshot

    def export(self, branch: int, kind: Kind) -> Export:
        return self._fitting(lambda: self._runner.export(branch, kind))

    def evaluate(self, values: Values, weights: Mapping[str, Any], split: str) -> Scores:
        return self._fitting(lambda: self._runner.evaluate(values, weights, split))

    def drop(self, branches: Sequence[int]) -> None:
        self._runner.drop(branches)
        for id in branches:
            self._trails.pop(id, None)

    def close(self) -> None:
        self._runner.close()

    def _fitting(self, action: Callable[[], T]) -> T:
        is_lost = False
        while True:
            try:
                if is_lost:
                    retrace(self._runner, list(self._trails.values()))
                return action()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                live = int(min(self._runner.max_live, len(self._trails)))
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
            log.warning(
                "Out of memory: going on with %d branches at a time.", self._runner.max_live
            )
