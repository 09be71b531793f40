"""The ways to train, each tried and made ready behind one interface: `Setup`."""

from contextlib import AbstractContextManager

from lrsearch.engine.setup.base import Fingerprint, Setup, SetupRequest
from lrsearch.engine.setup.script import open_script
from lrsearch.engine.setup.task import TaskSetup, open_task
from lrsearch.engine.setup.timing import time_steps

__all__ = [
    "Fingerprint",
    "Setup",
    "SetupRequest",
    "TaskSetup",
    "open_setup",
    "open_task",
    "time_steps",
]


def open_setup(request: SetupRequest) -> AbstractContextManager[Setup]:
    return open_script(request) if request.study.command else open_task(request)
