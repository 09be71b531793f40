"""Jobs for executors to run, and workers that outlast one test."""

import os
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

import psutil

from lrsearch.config.source import StudySource
from lrsearch.core.records import Branch
from lrsearch.engine.setup import SetupRequest, open_task
from lrsearch.execution.local import LocalExecutor
from lrsearch.execution.workers import ProcessBackend
from tests.tiny import ROOT, make_task

ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}


class LastingBackend(ProcessBackend):
    """Each process takes seconds to import torch, so tests share them."""

    def close(self):
        pass

    def end(self):
        super().close()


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
