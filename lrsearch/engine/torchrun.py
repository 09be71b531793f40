"""A launch under torchrun. Rank 0 does all that one process would; the others only train.

They wait for its next message: a run to prepare and train for, or how the launch has ended.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

import psutil
import torch

from lrsearch.config import imports
from lrsearch.config.source import StudySource
from lrsearch.config.study import Study
from lrsearch.core.errors import Fault, StudyError
from lrsearch.core.protocols import Executor
from lrsearch.core.records import RunInfo
from lrsearch.engine.launch import Launch, Launched, launch
from lrsearch.engine.origin import Inherited
from lrsearch.engine.ranks import RELAYED
from lrsearch.engine.setup import SetupRequest, open_task
from lrsearch.engine.stopping import Stopper
from lrsearch.execution.packing import Failure
from lrsearch.execution.ranks import ProcessGroup, RankExecutor
from lrsearch.task import Task
from lrsearch.training.data import BatchSource
from lrsearch.training.job import Job


def launch_on_ranks(order: Launch) -> Launched:
    """Every rank gets rank 0's runs, or its error. Another machine may not see the folder."""
    with closing(ProcessGroup(_timeout(order.source))) as group:
        return _lead(group, order) if group.leads else _follow(group, order.source)


def _lead(group: ProcessGroup, order: Launch) -> Launched:
    def open_executor(job: Job, batch_source: BatchSource, info: RunInfo) -> Executor:
        group.broadcast(info)
        group.check(is_patient=True)  # the others prepare now, after any download by rank 0
        return RankExecutor(job, batch_source, group)

    ending: Launched | Failure = Launched(is_interrupted=True)
    try:
        with order.source.locating():
            _check_settings(order.source.validate())
        with _stopping_if_orphaned():
            launched = launch(order, open_executor)
        ending = replace(launched, task=None)
        return launched
    except (Exception, SystemExit) as error:
        ending = Failure.of(error)
        raise
    finally:
        if not group.is_broken:
            group.broadcast(ending)


@contextmanager
def _stopping_if_orphaned() -> Iterator[None]:
    """torchrun dies of SIGUSR1 without passing it on, and its ranks would train on unseen."""
    launcher, has_ended = psutil.Process(os.getppid()), threading.Event()

    def watch() -> None:
        while not has_ended.wait(0.5):
            if os.getppid() != launcher.pid or not launcher.is_running():
                signal.raise_signal(signal.SIGTERM)
                return

    if torch.distributed.is_torchelastic_launched():
        threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()


def _follow(group: ProcessGroup, source: StudySource) -> Launched:
    task = None
    # torchrun signals every rank, and rank 0 needs the others for its checkpoint.
    with Stopper(None).listening():
        while isinstance(message := group.broadcast(), RunInfo):
            try:
                task = _serve(group, source, message)
            except Exception:  # rank 0 has it too, and will end the launch with it
                if group.is_broken:
                    raise
    if isinstance(message, Launched):
        return replace(message, task=task)
    error = message.rebuilt("rank 0")
    error.add_note(RELAYED)
    raise error


def _serve(group: ProcessGroup, source: StudySource, info: RunInfo) -> Task:
    """Set up the task as rank 0 has, and train for it. Only rank 0 plans and checks the run."""
    with source.locating(), imports.scope(), ExitStack() as stack:
        with group.together(is_patient=True):
            request = SetupRequest.of(source, Inherited.going_on(info), info.fold)
            setup = stack.enter_context(open_task(request))
        RankExecutor(setup.job, setup.batch_source, group).serve()
        return setup.job.task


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
