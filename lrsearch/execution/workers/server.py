"""A worker's side of the pool: a local executor that answers requests."""

import multiprocessing
import os
import pickle
import threading
import traceback
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any
from unittest.mock import patch

import cloudpickle
import joblib

from lrsearch.child_process import WorkerLostError, children_allowed
from lrsearch.core.errors import InputError
from lrsearch.core.records import Scores
from lrsearch.core.trackers import Alive
from lrsearch.execution.local import evaluate_once, local_executor
from lrsearch.execution.packing import Failure, pack, unpack
from lrsearch.execution.workers.packed_job import PackedJob, batches_for
from lrsearch.training.device import choose_device, configured, is_device_lost

_REQUEST_LOCK = threading.Lock()
"""Training seeds the global generators, so servers that share a process must take turns."""


class WorkerServer:
    """A request is the name and arguments of an `Executor` method, or of "open"."""

    def __init__(self, name: str, device: str) -> None:
        self._name, self._device, self._cleanup = name, device, ExitStack()
        self._executor: Any = None
        self._thread: ThreadPoolExecutor | None = None

    def answer(self, request: bytes, _: Alive | None = None) -> bytes:
        """The pickled result, or a `Failure`."""
        if threading.current_thread() is threading.main_thread():
            return self._answer(request)
        # Dask may pick another thread for each request, but a paused loop cannot change threads.
        self._thread = self._thread or ThreadPoolExecutor(1, thread_name_prefix="lrsearch-server")
        return self._thread.submit(self._answer, request).result()

    def _answer(self, request: bytes) -> bytes:
        # A DataLoader's processes need the data set's class, which may exist in no module here.
        # A Dask worker is the user's own process, so these changes last for one request only.
        by_value = patch.object(ForkingPickler, "reducer_override", _reduce_by_value, create=True)
        with _REQUEST_LOCK, children_allowed(), by_value:
            try:
                return pickle.dumps(self._dispatch(*pickle.loads(request)))
            except (Exception, SystemExit) as error:
                # Only a new process can use the GPU again, and our parent will start one.
                if is_device_lost(error) and multiprocessing.parent_process():
                    traceback.print_exception(error)
                    os._exit(1)
                return pickle.dumps(Failure.of(error))

    def _dispatch(self, method: str, arguments: Sequence[Any]) -> Any:
        if method in ("open", "close"):
            self._executor = None
            self._cleanup.close()
            return self._open(*arguments) if method == "open" else None
        if self._executor is None:
            raise WorkerLostError("was restarted")
        # Some of torch's settings hold for the whole process, which may be the user's own.
        with configured(self._job.runtime, self._job.study.deterministic):
            if method == "place":
                return self._executor.place(arguments[0], arguments[1] and unpack(arguments[1]))
            if method == "evaluate":
                return self._evaluate(self._executor, *unpack(arguments[0], self._device))
            result = getattr(self._executor, method)(*arguments)
        return pack(result) if method in ("snapshot", "finalize", "export") else result

    def _open(self, packed: PackedJob) -> None:
        doing = "load the task"
        try:
            self._device = choose_device(self._device).value
            job, batches = packed.load(self._device)
            self._cleanup.callback(batches.close)
            if job.runtime.threads and not job.study.threads:
                threads = min(job.runtime.threads, joblib.cpu_count())
                job = replace(job, runtime=replace(job.runtime, threads=threads))
            self._job, self._executor = job, local_executor(job, batches)
            self._cleanup.callback(self._executor.close)
            doing = "read the data"
            with configured(job.runtime, job.study.deterministic):
                getattr(job.task.train_loader, "check_readable", lambda: batches.opening(1))()
                getattr(job.task.valid_loader, "check_readable", batches.first_validation)()
        except Exception as error:
            kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
            raise InputError(f"The {self._name} cannot {doing}: {kind}{error}") from error

    def _evaluate(self, executor: Any, test_loader: Any, *arguments: Any) -> Scores:
        """Test data is not sent with the job, but only to the one worker that needs it."""
        if test_loader is None:
            return executor.evaluate(*arguments)
        executor.release_if_idle()
        job = replace(self._job, task=replace(self._job.task, test_loader=test_loader))
        with closing(batches_for(job)) as batches:
            return evaluate_once(job, batches, *arguments)


def _reduce_by_value(_: pickle.Pickler, value: Any) -> Any:
    """Pickle a class or function by value if it cannot be imported, as one from a notebook."""
    try:
        if isinstance(value, type | FunctionType):
            pickle.dumps(value)
    except (pickle.PicklingError, AttributeError):
        return pickle.loads, (cloudpickle.dumps(value),)
    return NotImplemented
