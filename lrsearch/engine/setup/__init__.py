"""The ways to train, each tried and made ready behind one interface: `Setup`.

That of a task is imported only when it is asked for, since a script's set-up needs no torch.
"""

from contextlib import AbstractContextManager
from importlib import import_module
from typing import TYPE_CHECKING, Any

from lrsearch.engine.setup.base import Setup, SetupRequest
from lrsearch.engine.setup.script_setup import is_run_of, open_script

if TYPE_CHECKING:
    from lrsearch.engine.setup.task_setup import TaskSetup, open_task

__all__ = ["Setup", "SetupRequest", "TaskSetup", "is_run_of", "open_setup", "open_task"]


def open_setup(request: SetupRequest) -> AbstractContextManager[Setup]:
    if request.study.command:
        return open_script(request)
    from lrsearch.engine.setup.task_setup import open_task

    return open_task(request)


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(name)
    return getattr(import_module(f"{__name__}.task_setup"), name)
