"""Branches spread over workers, any of which may be lost at any time."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from lrsearch.child_process import WorkerLostError
from lrsearch.core.errors import RunError
from lrsearch.core.protocols import Export, Position, Snapshot
from lrsearch.core.records import Branch, EvalResult, Kind, Scores, TrainRequest, Values
from lrsearch.execution.local import ReplayLog, evaluate_once
from lrsearch.execution.packing import pack, unpack
from lrsearch.execution.workers.backend import Worker, WorkerBackend
from lrsearch.execution.workers.packed_job import PackedJob
from lrsearch.training.data import BatchSource
from lrsearch.training.job import Job

log = logging.getLogger(__name__)

_START_SECONDS = 300
"""Importing torch and loading the data may take this long, however short `worker_timeout` is."""

Ids = tuple[int, ...]
MakeCall = Callable[[Ids], tuple[Any, ...]]
"""Given the branches that one worker holds, returns the method and arguments to send it."""


@dataclass
class _Placement:
    """A branch and the worker that holds it, or None once that worker is lost.

    If a worker dies while it runs several branches, any of them may be the cause. So each
    `is_suspect`, and runs alone, until it is next scored.
    """

    history: ReplayLog
    step: int
    worker: Worker | None = None
    losses: list[str] = field(default_factory=list)
    is_suspect: bool = False


class PoolExecutor:
    """A branch stays on the worker where it was placed. The pool owns `backend`, and closes it."""

    def __init__(self, job: Job, batch_source: BatchSource, backend: WorkerBackend) -> None:
        self._job, self._batch_source, self._backend = job, batch_source, backend
        self._workers: list[Worker] = []
        self._placements: dict[int, _Placement] = {}
        self._limit = 1
        self._timeout = job.study.worker_timeout or math.inf
        try:
            backend.workers()  # they start up while the job is being packed
            self._packed_job = PackedJob.of(job, batch_source)
            self._connect_workers()
        except BaseException:
            self.close()
            raise

    def place(self, branches: Sequence[Branch], snapshot: Snapshot | None) -> None:
        if not branches:
            return
        self.drop([branch.id for branch in branches])
        self._connect_workers()
        step, packed = (0, None) if snapshot is None else (snapshot["step"], pack(snapshot))
        # Neighbouring rates tend to survive a rung together, so they go to different workers.
        for branch, worker in zip(branches, self._least_busy(), strict=False):
            self._placements[branch.id] = _Placement(ReplayLog(branch, snapshot), step, worker)
        by_id = {branch.id: branch for branch in branches}
        groups = self._groups(list(by_id))
        self._call_each(groups, lambda ids: ("place", [by_id[id] for id in ids], packed))

    def train(self, request: TrainRequest, limit: int) -> dict[int, Position]:
        self._limit = limit
        replies = self._call_with_retry(
            request.branches, lambda ids: ("train", replace(request, branches=ids), limit)
        )
        positions: dict[int, Position] = {}
        for id, position in (item for reply in replies for item in reply.items()):
            positions[id], self._placements[id].step = position, position.step
            self._placements[id].history.record_training(request, position)
        for id in request.branches:
            if self._placements[id].worker is None:  # its worker may have died after answering
                step, failed = self._placements[id].step, self._has_failed(id)
                positions[id] = Position(step, None, done=failed, has_failed=failed)
        return {id: positions[id] for id in request.branches}

    def score(self, request: TrainRequest) -> list[EvalResult]:
        results = {
            id: EvalResult(id, self._placements[id].step, closes=request.closes, fault="failed")
            for id in request.branches
        }
        replies = self._call_with_retry(
            request.branches, lambda ids: ("score", replace(request, branches=ids))
        )
        for result in (result for reply in replies for result in reply):
            placement, results[result.branch] = self._placements[result.branch], result
            placement.history.record_scoring(request)
            placement.is_suspect = False
        return list(results.values())

    def snapshot(self, branch: int) -> Snapshot:
        return self._placements[branch].history.restart_from(self._fetch("snapshot", branch))

    def finalize(self, branch: int) -> Snapshot:
        return self._placements[branch].history.restart_from(self._fetch("finalize", branch))

    def export(self, branch: int, kind: Kind) -> Export:
        return self._fetch("export", branch, kind)

    def evaluate(self, values: Values, weights: Export, split: str) -> Scores:
        test_loader = self._job.task.test_loader if split == "test" else None
        try:
            call = "evaluate", pack((test_loader, values, weights, split))
            for scores in self._call_each({next(self._least_busy()): ()}, lambda _: call).values():
                return scores
        except Exception as error:
            # The test data may not pickle, or may exist only here. Other errors recur below.
            log.info("Evaluating in the main process, since no worker could: %s", error)
        return evaluate_once(self._job, self._batch_source, values, weights, split)

    def drop(self, branches: Sequence[int]) -> None:
        groups: dict[Worker, Ids] = {}
        for id in branches:
            if (placement := self._placements.pop(id, None)) and placement.worker:
                groups[placement.worker] = (*groups.get(placement.worker, ()), id)
        self._call_each(groups, lambda ids: ("drop", ids))

    def close(self) -> None:
        with closing(self._backend), suppress(Exception):  # it must not hide why the run is ending
            idle = [worker for worker in self._workers if not worker.is_busy]
            for worker in set(self._workers).difference(idle):
                worker.close()
            self._call_each(dict.fromkeys(idle, ()), lambda _: ("close",))
        self._workers, self._placements = [], {}

    def _fetch(self, method: str, branch: int, *more: Any) -> dict[str, Any]:
        for reply in self._call_with_retry([branch], lambda _: (method, branch, *more)):
            return unpack(reply)
        raise RunError(
            f"The weights of branch {branch} are needed, but its retries have run out: "
            f"{self._placements[branch].losses[-1]}. The same command resumes the run."
        )

    def _call_with_retry(self, ids: Sequence[int], make_call: MakeCall) -> Iterator[Any]:
        """Yield replies until every branch has answered or has run out of retries."""
        waiting = list(ids)
        while waiting := [id for id in waiting if not self._has_failed(id)]:
            if lost := [id for id in waiting if self._placements[id].worker is None]:
                self._restore_branch(lost[0])
                continue
            replies = self._call_each(self._groups(waiting), make_call)
            yield from replies.values()
            answered = {id for group in replies for id in group}
            waiting = [id for id in waiting if id not in answered]

    def _call_each(self, groups: Mapping[Worker, Ids], make_call: MakeCall) -> dict[Ids, Any]:
        """One request to each worker, all at once. The groups of lost workers get no reply."""
        timeout, replies = self._timeout, {}
        for worker, ids in groups.items():
            worker.start(*(call := make_call(ids)))
            if call[0] == "open":
                timeout = max(timeout, _START_SECONDS)
        for worker, ids in groups.items():
            try:
                replies[ids] = worker.finish(timeout)
            except WorkerLostError as error:
                self._on_worker_lost(worker, error, ids)
        return replies

    def _groups(self, ids: Sequence[int]) -> dict[Worker, Ids]:
        """The branches that each worker runs next: all that it holds, or one suspect alone."""
        groups: dict[Worker, Ids] = {}
        for id in ids:
            placement = self._placements[id]
            assert placement.worker is not None
            group = groups.get(placement.worker, ())
            if not group or not (placement.is_suspect or self._placements[group[0]].is_suspect):
                groups[placement.worker] = (*group, id)
        return groups

    def _least_busy(self) -> Iterator[Worker]:
        loads = Counter(placement.worker for placement in self._placements.values())
        while True:
            yield (worker := min(self._workers, key=loads.__getitem__))
            loads[worker] += 1

    def _has_failed(self, branch: int) -> bool:
        return len(self._placements[branch].losses) > self._job.study.worker_retries

    def _on_worker_lost(self, worker: Worker, error: WorkerLostError, running: Ids) -> None:
        loss = f"the {worker.name} {error}"
        worker.close()
        self._workers.remove(worker)
        log.warning("Lost a worker: %s. Its branches go on elsewhere.", loss)
        for id, placement in self._placements.items():
            if placement.worker is worker:
                placement.worker = None
            if id in running:
                placement.losses.append(loss)
                placement.is_suspect = True
                if self._has_failed(id):
                    log.warning("Branch %d has failed: it has no retries left.", id)

    def _restore_branch(self, branch: int) -> None:
        self._connect_workers()
        placement, worker = self._placements[branch], next(self._least_busy())

        def call(method: str, *arguments: Any) -> Any:
            worker.start(method, *arguments)
            return worker.finish(self._timeout)

        try:
            snapshot = placement.history.snapshot
            call("place", [placement.history.branch], snapshot and pack(snapshot))
            placement.history.replay(call, self._limit)
            placement.worker = worker
        except WorkerLostError as error:
            self._on_worker_lost(worker, error, (branch,))

    def _connect_workers(self) -> None:
        """Give the job to the workers that are new, and wait until there is at least one."""
        deadline, is_announced = time.monotonic() + self._timeout, False
        tries = self._job.study.worker_retries + 1
        while True:
            new = [worker for worker in self._backend.workers() if worker not in self._workers]
            self._workers += new
            self._call_each(dict.fromkeys(new, ()), lambda _: ("open", self._packed_job))
            if self._workers:
                return
            if new:
                if not (tries := tries - 1):
                    raise RunError("No worker survived loading the task. Is there memory for it?")
                continue
            if time.monotonic() > deadline:
                raise RunError(
                    f"No worker became available in {self._timeout:g} s (worker_timeout)."
                )
            if not is_announced:
                is_announced = True
                log.info("Waiting for a worker.")
            time.sleep(0.2)
