"""A launch under torchrun. Rank 0 does all that one process would; the others only train.

The others wait for its word: to prepare a run and serve it, or that the launch has ended, and how.
Torch is imported only once it is known that there are other ranks.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lrsearch.api.result import FoldedResult, Result
from lrsearch.config.source import StudySource
from lrsearch.config.study import Study
from lrsearch.core.errors import Fault, StudyError
from lrsearch.core.protocols import Executor
from lrsearch.core.records import RunInfo
from lrsearch.engine.stopping import Interrupted, Stopper
from lrsearch.store.reader import StoredRun

if TYPE_CHECKING:
    from lrsearch.engine.launch import Launch
    from lrsearch.engine.preparation import Prepared
    from lrsearch.execution.packing import Failure
    from lrsearch.execution.ranks.group import ProcessGroup
    from lrsearch.task import Task

_TEAM: ContextVar[ProcessGroup | None] = ContextVar("team", default=None)
_RELAYED = "Rank 0 reports this too."


@dataclass(frozen=True)
class _Ending:
    """The runs are sent rather than read, since another machine may not see the folder."""

    folder: Path | None = None
    runs: tuple[StoredRun, ...] = ()
    is_interrupted: bool = False
    failure: Failure | None = None

    @classmethod
    def of(cls, result: Result | None, is_interrupted: bool = False) -> _Ending:
        if result is None:
            return cls(is_interrupted=is_interrupted)
        runs = tuple(each._stored for each in result.folds or [result])
        return cls(result.folder, runs, is_interrupted)

    def result(self, source: StudySource, task: Task | None) -> Result | None:
        results = tuple(Result(stored, source=source, task=task) for stored in self.runs)
        if self.folder and self.folder != results[0].folder:
            return FoldedResult(self.folder, results, source.validate().folds or 0)
        return results[0] if results else None


def rank_and_size() -> tuple[int, int]:
    """From the script's own process group, or else from what torchrun puts in the environment."""
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def is_follower() -> bool:
    return rank_and_size()[0] > 0


def follow_silently(train: Callable[[], object]) -> None:
    """Leave the message and the exit code to rank 0: torchrun ends it if another fails first."""
    try:
        train()
    except (Exception, Interrupted) as error:
        if _RELAYED not in getattr(error, "__notes__", ()):
            raise


def on_every_rank(launch: Callable[[Launch], Result]) -> Callable[[Launch], Result]:
    """Run `launch` on rank 0, and give its result or its error to all ranks."""

    @functools.wraps(launch)
    def launch_together(order: Launch) -> Result:
        if rank_and_size()[1] == 1:
            return launch(order)
        from lrsearch.execution.ranks.group import ProcessGroup

        def checked_launch() -> Result:
            with order.source.locating():
                _check_settings(order.source.validate())
            return launch(order)

        with closing(ProcessGroup(_timeout(order.source))) as team:
            return _lead(team, checked_launch) if team.leads else _follow(team, order.source)

    return launch_together


def executor_for(run: Prepared) -> Executor:
    """Where a run's branches go: on all the ranks if there are any, or where its study says."""
    if (team := _TEAM.get()) is None:
        from lrsearch.execution.choice import open_executor

        return open_executor(run.job, run.batch_source)
    from lrsearch.execution.ranks.executor import RankExecutor

    team.broadcast(run.info)
    team.check(is_patient=True)  # the others prepare now, after any download that rank 0 has made
    return RankExecutor(run.job, run.batch_source, team)


def _timeout(source: StudySource) -> float:
    try:
        return source.validate().worker_timeout
    except StudyError:  # rank 0 will find it again, and be the one to say so
        return 0


def _check_settings(study: Study) -> None:
    faults = [
        Fault((key,), "cannot be used under torchrun, whose processes train each branch together")
        for key in ("workers", "devices", "cluster")
        if getattr(study, key)
    ]
    if study.device not in ("auto", "cpu", "cuda"):
        faults.append(Fault(("device",), "under torchrun, should be auto, cpu or cuda"))
    if faults:
        raise StudyError(*faults)


def _lead(team: ProcessGroup, launch: Callable[[], Result]) -> Result:
    from lrsearch.execution.packing import Failure

    token, ending = _TEAM.set(team), _Ending(is_interrupted=True)
    try:
        ending = _Ending.of(result := launch())
        return result
    except Interrupted as interrupt:
        ending = _Ending.of(interrupt.result, is_interrupted=True)
        raise
    except (Exception, SystemExit) as error:
        ending = _Ending(failure=Failure.of(error))
        raise
    finally:
        _TEAM.reset(token)
        if not team.is_broken:
            team.broadcast(ending)


def _follow(team: ProcessGroup, source: StudySource) -> Result:
    task = None
    # torchrun signals every rank, and rank 0 needs the others for its checkpoint.
    with Stopper(None).listening():
        while not isinstance(word := team.broadcast(), _Ending):
            try:
                task = _serve(team, source, word)
            except Exception:  # rank 0 has it too, and will end the launch with it
                if team.is_broken:
                    raise
    result = word.result(source, task)
    if result and not word.is_interrupted:
        return result
    error: Any = word.failure.rebuilt("rank 0") if word.failure else Interrupted()
    if word.is_interrupted:
        error.result = result
    error.add_note(_RELAYED)
    raise error


def _serve(team: ProcessGroup, source: StudySource, info: RunInfo) -> Task:
    from lrsearch.engine.preparation import prepare
    from lrsearch.execution.ranks.executor import RankExecutor

    with ExitStack() as stack:
        with team.together(is_patient=True):
            run = stack.enter_context(prepare(source, fold=info.fold, earlier=info.choices))
        RankExecutor(run.job, run.batch_source, team).serve()
        return run.job.task
