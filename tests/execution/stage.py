"""Jobs for executors to run, and workers and processes to run them in."""

import os
import pickle
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path
from unittest.mock import patch

import psutil

from lrsearch.child_process import WorkerLostError
from lrsearch.config.source import StudySource
from lrsearch.core.records import Branch
from lrsearch.engine.setup import SetupRequest, open_task
from lrsearch.execution import choice
from lrsearch.execution.local import LocalExecutor
from lrsearch.execution.workers.backend import Worker
from lrsearch.execution.workers.server import WorkerServer
from tests.tiny import ROOT, make_task

ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}


class LocalWorker(Worker):
    """A real server in this process. It is lost, after the work, on requests that are fatal."""

    def __init__(self, name, is_fatal):
        self.name, self._server, self._is_fatal = name, WorkerServer(name, "cpu"), is_fatal
        self.requests, self.traffic, self.is_closed = [], 0, False

    def send(self, request):
        self.requests.append(pickle.loads(request))
        self.reply = self._server.answer(request)
        self.traffic += len(request) + len(self.reply)

    def receive(self, timeout):
        if self._is_fatal(*self.requests[-1]):
            raise WorkerLostError("died")
        return self.reply

    def close(self):
        self.is_closed = True


class LocalBackend:
    """Everything is pickled as for real workers, but no process has to import torch."""

    def __init__(self, count=2, is_fatal=lambda method, arguments: False):
        self.count, self._is_fatal, self.all = count, is_fatal, []

    def workers(self):
        while len(alive := [each for each in self.all if not each.is_closed]) < self.count:
            self.all.append(LocalWorker(f"worker {len(self.all)}", self._is_fatal))
        return alive

    def close(self):
        pass


def workers_from(backend=None):
    """In this context, `workers=2` takes the workers of `backend`: by default, local ones."""
    return patch.object(choice, "ProcessBackend", lambda *_: backend or LocalBackend())


def source_for(task=None, **settings):
    keywords = {"task": task or make_task(), "epochs": 3, "strategy": "greedy", "stack": False}
    return StudySource({}, Path.cwd()).with_keywords(keywords | settings)


def prepared(task=None, **settings):
    return open_task(SetupRequest.of(source_for(task, **settings)))


@contextmanager
def local(task=None, **settings):
    with (
        prepared(task, **settings) as run,
        closing(LocalExecutor(run.job, run.batch_source)) as executor,
    ):
        yield executor


@contextmanager
def chosen(task=None, **settings):
    """The executor that a study with these settings asks for."""
    with (
        prepared(task, **settings) as run,
        closing(choice.open_executor(run.job, run.batch_source)) as executor,
    ):
        yield executor


def branches(*rates, first=0, parent=None):
    return [Branch(first + place, parent, {"lr": lr}) for place, lr in enumerate(rates)]


def finish(executor, request, limit=5):
    while not all(position.done for position in executor.train(request, limit).values()):
        pass
    return executor.score(request)


def wait_until(is_so, seconds=90):
    deadline = time.monotonic() + seconds
    while not is_so():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def python(*words, **options):
    """A Python process, which is ended with all that it started."""
    options = {"env": ENVIRONMENT, "text": True} | options
    with subprocess.Popen([sys.executable, *map(str, words)], **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for each in psutil.Process(process.pid).children(recursive=True):
                    if not is_gone(each):
                        each.kill()
                process.kill()
