"""Branches spread over workers, any of which may be lost at any time."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from lrsearch.core.errors import RunError
from lrsearch.core.protocols import Export, Position, Snapshot
from lrsearch.core.records import Branch, EvalResult, Kind, Scores, TrainRequest, Values
from lrsearch.execution.packing import pack, unpack
from lrsearch.execution.remote import Remote, Traffic
from lrsearch.execution.replay_log import ReplayLog, retrace
from lrsearch.execution.serialized_job import SerializedJob
from lrsearch.execution.workers import WorkerBackend, WorkerLostError
from lrsearch.training.batches import BatchSource
from lrsearch.training.job import Job
from lrsearch.training.runner import Runner

log = logging.getLogger(__name__)

_START_SECONDS = 300
"""Importing torch and loading the data may take this long, however short `worker_timeout` is."""

Ids = tuple[int, ...]


@dataclass
class _Lodger:
    """A branch and the worker that holds it; it has none once that worker is lost.

    A worker that is lost while it runs several branches does not say which was to blame. So each
    `is_suspect` until the end of the leg, and runs alone.
    """

    trail: ReplayLog
    step: int
    home: Remote | None = None
    losses: list[str] = field(default_factory=list)
    is_suspect: bool = False


class PoolExecutor:
    """A branch stays on the worker where it was placed. The pool owns `fleet`, and closes it."""

    def __init__(self, job: Job, batch_source: BatchSource, fleet: WorkerBackend) -> None:
        self._fleet, self._study = fleet, job.study
        self._remotes: list[Remote] = []
        self._lodgers: dict[int, _Lodger] = {}
        self._limit = 1
        self._job, self._batch_source = job, batch_source
        self.traffic = Traffic()
        try:
            fleet.workers()  # they start up while the job is being packed
            self._parcel = SerializedJob.of(job, batch_source)
            self._staff()
        except BaseException:
            self.close()
            raise

    def place(self, branches: Sequence[Branch], snapshot: Snapshot | None) -> None:
        if not branches:
            return
        self.drop([branch.id for branch in branches])
        self._staff()
        step, packed = (0, None) if snapshot is None else (snapshot["step"], pack(snapshot))
        # Dealt in turn, like cards: neighbouring rates tend to survive a rung together.
        for branch, home in zip(branches, self._least_busy(), strict=False):
            self._lodgers[branch.id] = _Lodger(ReplayLog(branch, snapshot), step, home)
        by_id = {branch.id: branch for branch in branches}
        self._ask(self._groups(list(by_id)), "place", lambda ids: ([by_id[i] for i in ids], packed))

    def train(self, request: TrainRequest, limit: int) -> dict[int, Position]:
        self._limit = limit
        positions: dict[int, Position] = {}
        for reply in self._insist(
            request.branches, "train", lambda ids: (_part(request, ids), limit)
        ):
            for id, position in reply.items():
                lodger, positions[id] = self._lodgers[id], position
                lodger.step = position.step
                lodger.trail.trained(request, position)
        for id in request.branches:
            if (lodger := self._lodgers[id]).home is None:  # lost since, along with a suspect
                failed = self._has_failed(id)
                positions[id] = Position(lodger.step, None, done=failed, has_failed=failed)
        return {id: positions[id] for id in request.branches}

    def score(self, request: TrainRequest) -> list[EvalResult]:
        readings = {
            id: EvalResult(id, self._lodgers[id].step, closes=request.closes, fault="failed")
            for id in request.branches
        }
        for reply in self._insist(request.branches, "score", lambda ids: (_part(request, ids),)):
            for reading in reply:
                lodger, readings[reading.branch] = self._lodgers[reading.branch], reading
                lodger.trail.was_scored(request)
                lodger.is_suspect = False
        return list(readings.values())

    def snapshot(self, branch: int) -> Snapshot:
        snapshot = self._fetch("snapshot", branch)
        self._lodgers[branch].trail.restart_from(snapshot)
        return snapshot

    def finalize(self, branch: int) -> Snapshot:
        snapshot = self._fetch("finalize", branch)
        self._lodgers[branch].trail.restart_from(snapshot)
        return snapshot

    def export(self, branch: int, kind: Kind) -> Export:
        return self._fetch("export", branch, kind)

    def evaluate(self, values: Values, weights: Mapping[str, Any], split: str) -> Scores:
        with closing(Runner(self._job, self._batch_source)) as runner:
            return runner.evaluate(values, weights, split)

    def drop(self, branches: Sequence[int]) -> None:
        groups: dict[Remote, Ids] = {}
        for id in branches:
            if (lodger := self._lodgers.pop(id, None)) and lodger.home:
                groups[lodger.home] = (*groups.get(lodger.home, ()), id)
        self._ask(groups, "drop", lambda ids: (ids,))

    def close(self) -> None:
        remotes, self._remotes, self._lodgers = self._remotes, [], {}
        try:
            for remote in remotes:
                if remote.is_busy:
                    remote.worker.dismiss()
            idle = [remote for remote in remotes if not remote.is_busy]
            for remote in idle:
                remote.start("close")
            for remote in idle:
                with suppress(Exception):  # it must not hide why the run is ending
                    remote.finish()
        finally:
            self._fleet.close()
        log.debug("Traffic with workers: %s", self.traffic)

    def _fetch(self, method: str, branch: int, *more: Any) -> dict[str, Any]:
        for reply in self._insist([branch], method, lambda _: (branch, *more)):
            return unpack(reply)
        raise RunError(
            f"The weights of branch {branch} are needed, but its retries have run out: "
            f"{self._lodgers[branch].losses[-1]}. The same command resumes the run."
        )

    def _insist(
        self, ids: Sequence[int], method: str, arguments: Callable[[Ids], tuple[Any, ...]]
    ) -> Iterator[Any]:
        """Replies, until each of the branches has either been answered for or has failed."""
        waiting = list(ids)
        while waiting := [id for id in waiting if not self._has_failed(id)]:
            if lost := [id for id in waiting if self._lodgers[id].home is None]:
                self._revive(lost[0])
                continue
            replies = self._ask(self._groups(waiting), method, arguments)
            yield from replies.values()
            answered = {id for group in replies for id in group}
            waiting = [id for id in waiting if id not in answered]

    def _ask(
        self, groups: Mapping[Remote, Ids], method: str, arguments: Callable[[Ids], tuple[Any, ...]]
    ) -> dict[Ids, Any]:
        """One request to each worker, all at once. The groups of lost workers get no reply."""
        for remote, ids in groups.items():
            remote.start(method, *arguments(ids))
        replies = {}
        for remote, ids in groups.items():
            try:
                replies[ids] = remote.finish()
            except WorkerLostError as error:
                self._bury(remote, error, ids)
        return replies

    def _groups(self, ids: Sequence[int]) -> dict[Remote, Ids]:
        """For each worker, those of the branches that it may run together next."""
        groups: dict[Remote, Ids] = {}
        for id in ids:
            lodger = self._lodgers[id]
            assert lodger.home is not None
            group = groups.get(lodger.home, ())
            if not group or not (lodger.is_suspect or self._lodgers[group[0]].is_suspect):
                groups[lodger.home] = (*group, id)
        return groups

    def _least_busy(self) -> Iterator[Remote]:
        loads = Counter(lodger.home for lodger in self._lodgers.values())
        while True:
            yield (remote := min(self._remotes, key=loads.__getitem__))
            loads[remote] += 1

    def _has_failed(self, branch: int) -> bool:
        return len(self._lodgers[branch].losses) > self._study.worker_retries

    def _bury(self, remote: Remote, error: WorkerLostError, running: Ids) -> None:
        loss = f"the {remote.worker.name} {error}"
        remote.worker.dismiss()
        self._remotes.remove(remote)
        log.warning("Lost a worker: %s. Its branches go on elsewhere.", loss)
        for id, lodger in self._lodgers.items():
            if lodger.home is remote:
                lodger.home = None
            if id in running:
                lodger.losses.append(loss)
                lodger.is_suspect = True
                if self._has_failed(id):
                    log.warning("Branch %d has failed: it has no retries left.", id)

    def _revive(self, branch: int) -> None:
        self._staff()
        lodger, home = self._lodgers[branch], next(self._least_busy())
        try:
            retrace(home, [lodger.trail], self._limit)
            lodger.home = home
        except WorkerLostError as error:
            self._bury(home, error, (branch,))

    def _staff(self) -> None:
        """Give the job to the workers that are new, and wait until there is at least one."""
        timeout, tries = self._study.worker_timeout, self._study.worker_retries + 1
        deadline, is_announced = time.monotonic() + timeout, False
        while True:
            known = {remote.worker for remote in self._remotes}
            new = [
                Remote(w, timeout, self.traffic) for w in self._fleet.workers() if w not in known
            ]
            self._open(new)
            if self._remotes:
                return
            if new and not (tries := tries - 1):
                raise RunError("No worker survived loading the task. Is there memory for it?")
            if not new:
                if timeout and time.monotonic() > deadline:
                    raise RunError(f"No worker became available in {timeout:g} s (worker_timeout).")
                if not is_announced:
                    is_announced = True
                    log.info("Waiting for a worker.")
                time.sleep(0.2)

    def _open(self, remotes: Sequence[Remote]) -> None:
        self._remotes += remotes
        for remote in remotes:
            remote.start("open", self._parcel, remote.worker.device, at_least=_START_SECONDS)
        for remote in remotes:
            try:
                remote.finish()
            except WorkerLostError as error:
                self._bury(remote, error, ())


def _part(request: TrainRequest, ids: Ids) -> TrainRequest:
    return replace(request, branches=ids)
