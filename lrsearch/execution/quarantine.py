"""Keeping a branch that killed the GPU from being played again."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

from lrsearch.core.errors import RunError
from lrsearch.core.protocols import Executor, Position, Snapshot
from lrsearch.core.records import Branch, EvalResult, TrainRequest
from lrsearch.training.device import RuntimeOptions, is_device_lost, last_branch_on
from lrsearch.training.job import Job

log = logging.getLogger(__name__)

_UNSTACKED = "stack: false"
"""The line that is listed if no branch could be blamed, because a stack runs them all at once."""


def without_a_lost_stack(job: Job, listed: Sequence[str]) -> Job:
    if not (job.runtime.stack and _UNSTACKED in listed):
        return job
    log.warning("Branches are not stacked, so that one that kills the GPU again can be named.")
    return replace(job, runtime=replace(job.runtime, stack=False))


@contextmanager
def quarantining(
    executor: Executor, runtime: RuntimeOptions, listed: Sequence[str], add: Callable[[str], None]
) -> Iterator[Executor]:
    """If the device is lost in this block, `add` the branch that is to blame to the list."""
    guarded, device = _Quarantine(executor, listed), runtime.device
    try:
        yield cast(Executor, guarded)
    except Exception as error:
        if device.type != "cuda" or not is_device_lost(error):
            raise
        advice = (
            "The same command resumes the run. If this happens again, look for a label or an "
            "index that is out of range; `device: cpu` names it."
        )
        if branch := guarded.to_blame(id := last_branch_on(device)):
            add(_description(branch))
            advice = (
                f"It was running branch {branch.id} (lr {branch.lr:.3g}), which may have diverged. "
                "The same command resumes the run without that branch. Outside torchrun, "
                "`workers: 1` lets a run go on by itself."
            )
        elif id is None and runtime.stack:
            add(_UNSTACKED)
        cause = str(error).partition("\n")[0]
        raise RunError(f"This process can no longer use the GPU ({cause}). {advice}") from error


class _Quarantine:
    """An executor on which the branches that are listed fail without training."""

    def __init__(self, executor: Executor, listed: Sequence[str]) -> None:
        self._executor, self._listed = executor, listed
        self._healthy: dict[int, Branch] = {}
        self._failed_at: dict[int, int] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._executor, name)

    def to_blame(self, id: int | None) -> Branch | None:
        """The last healthy branch is spared: the fault is then more likely in the data or code."""
        return self._healthy.get(id) if id is not None and len(self._healthy) > 1 else None

    def place(self, branches: Sequence[Branch], snapshot: Snapshot | None) -> None:
        self._executor.place(branches, snapshot)
        for branch in branches:
            if _description(branch) in self._listed:
                log.warning("Branch %d has failed: it made the GPU unusable before.", branch.id)
                self._failed_at[branch.id] = snapshot["step"] if snapshot else 0
            else:
                self._healthy[branch.id] = branch

    def drop(self, branches: Sequence[int]) -> None:
        self._executor.drop(branches)
        for id in branches:
            self._healthy.pop(id, None)
            self._failed_at.pop(id, None)

    def train(self, request: TrainRequest, limit: int) -> dict[int, Position]:
        rest = self._without_failed(request)
        positions = self._executor.train(rest, limit) if rest.branches else {}
        for id, step in self._failed_at.items():
            positions[id] = Position(step, None, done=True, has_failed=True)
        return {id: positions[id] for id in request.branches}

    def score(self, request: TrainRequest) -> list[EvalResult]:
        rest = self._without_failed(request)
        results = {r.branch: r for r in (self._executor.score(rest) if rest.branches else ())}
        for id, step in self._failed_at.items():
            results[id] = EvalResult(id, step, closes=request.closes, fault="failed")
        return [results[id] for id in request.branches]

    def _without_failed(self, request: TrainRequest) -> TrainRequest:
        ids = tuple(id for id in request.branches if id not in self._failed_at)
        return replace(request, branches=ids)


def _description(branch: Branch) -> str:
    return f"branch {branch.id} of parent {branch.parent}: {dict(sorted(branch.values.items()))}"
