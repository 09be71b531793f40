"""A worker's side of the pool: a local executor that answers requests."""

import multiprocessing
import pickle
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any

import cloudpickle
import joblib

from lrsearch.core.errors import InputError
from lrsearch.core.records import Branch
from lrsearch.execution.local import LocalExecutor
from lrsearch.execution.packing import Failure, pack, unpack
from lrsearch.execution.serialized_job import SerializedJob
from lrsearch.execution.workers import WorkerLostError
from lrsearch.training import runtime
from lrsearch.training.batches import BatchSource
from lrsearch.training.job import Job

_GIVE_TENSORS = ("snapshot", "finalize", "export")
_TURN = threading.Lock()
"""Training seeds the global generators, so hosts that share a process must take turns."""


@dataclass(frozen=True)
class _Shift:
    job: Job
    batch_source: BatchSource
    executor: LocalExecutor


class Host:
    """A request is ("open", arguments), or the name and arguments of an `Executor` method."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._shift: _Shift | None = None

    def answer(self, request: bytes) -> bytes:
        """The pickled result, or a `Failure`."""
        with _TURN:
            try:
                method, arguments = pickle.loads(request)
                return pickle.dumps(self._carry_out(method, arguments))
            except (Exception, SystemExit) as error:
                return pickle.dumps(Failure.of(error))

    def _carry_out(self, method: str, arguments: Sequence[Any]) -> Any:
        if method == "open":
            return self._open(*arguments)
        if method == "close":
            return self._close()
        if (shift := self._shift) is None:
            raise WorkerLostError("was restarted")
        # Some of torch's switches belong to a thread, and Dask picks one for each request.
        with runtime.configured(shift.job.runtime, shift.job.study.deterministic):
            if method == "place":
                return _place(shift.executor, *arguments)
            result = getattr(shift.executor, method)(*arguments)
        return pack(result) if method in _GIVE_TENSORS else result

    def _open(self, parcel: SerializedJob, device: str) -> None:
        self._close()
        _let_loaders_have_workers()
        doing = "load the task"
        try:
            job, batch_source = parcel.opened(runtime.choose_device(device).value)
            if job.runtime.threads and not job.study.threads:
                threads = min(job.runtime.threads, joblib.cpu_count())
                job = replace(job, runtime=replace(job.runtime, threads=threads))
            self._shift = _Shift(job, batch_source, LocalExecutor(job, batch_source))
            doing = "read the data"
            with runtime.configured(job.runtime, job.study.deterministic):
                getattr(job.task.train_loader, "check_readable", lambda: batch_source.opening(1))()
                getattr(job.task.valid_loader, "check_readable", batch_source.first_validation)()
        except Exception as error:
            kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
            raise InputError(f"The {self._name} cannot {doing}: {kind}{error}") from error

    def _close(self) -> None:
        if shift := self._shift:
            self._shift = None
            shift.executor.close()
            shift.batch_source.close()


def _place(executor: LocalExecutor, branches: Sequence[Branch], snapshot: bytes | None) -> None:
    executor.place(branches, None if snapshot is None else unpack(snapshot))


def _let_loaders_have_workers() -> None:
    """A DataLoader's processes need a parent that is no daemon, and the data set's code.

    Classes from a notebook or a task file came here by value, so they have to go on by value.
    """
    multiprocessing.current_process().daemon = False
    ForkingPickler.reducer_override = _by_value_if_unknown  # type: ignore[method-assign]


def _by_value_if_unknown(_: pickle.Pickler, value: Any) -> Any:
    if not isinstance(value, type | FunctionType):
        return NotImplemented
    path, module = value.__qualname__.split("."), sys.modules.get(value.__module__)
    if reduce(lambda owner, name: getattr(owner, name, None), path, module) is value:
        return NotImplemented
    return pickle.loads, (cloudpickle.dumps(value),)
