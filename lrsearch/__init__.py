"""Learning-rate and hyperparameter search for PyTorch, for about the price of two runs."""

import importlib
from typing import TYPE_CHECKING, Any

from lrsearch.core.version import __version__

if TYPE_CHECKING:
    from lrsearch.api.comparing import compare
    from lrsearch.api.predicting import predict
    from lrsearch.api.profiling import profile
    from lrsearch.api.replaying import find_lr, replay
    from lrsearch.api.result import Result, load
    from lrsearch.api.searching import run, search
    from lrsearch.api.testing import test
    from lrsearch.core.errors import InputError, RunError
    from lrsearch.core.schedule import Schedule
    from lrsearch.engine.stopping import Interrupted
    from lrsearch.task import Callback, Task

__all__ = [
    "Callback",
    "InputError",
    "Interrupted",
    "Result",
    "RunError",
    "Schedule",
    "Task",
    "__version__",
    "compare",
    "find_lr",
    "load",
    "predict",
    "profile",
    "replay",
    "run",
    "search",
    "test",
]

# Names are imported when first used, since torch alone takes seconds.
_HOMES = {
    "core.schedule": ("Schedule",),
    "api.comparing": ("compare",),
    "api.predicting": ("predict",),
    "api.profiling": ("profile",),
    "api.replaying": ("find_lr", "replay"),
    "api.result": ("Result", "load"),
    "api.searching": ("run", "search"),
    "engine.stopping": ("Interrupted",),
    "api.testing": ("test",),
    "core.errors": ("InputError", "RunError"),
    "task": ("Callback", "Task"),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
