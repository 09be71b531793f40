"""Learning-rate and hyperparameter search for PyTorch, for the price of less than two runs."""

import importlib
from typing import TYPE_CHECKING, Any

from lrsearch.core.version import __version__ as __version__

if TYPE_CHECKING:
    from lrsearch.adapters.huggingface import from_trainer as from_trainer
    from lrsearch.adapters.lightning import from_lightning as from_lightning
    from lrsearch.api.comparing import compare as compare
    from lrsearch.api.exporting import export as export
    from lrsearch.api.extending import extend as extend
    from lrsearch.api.predicting import predict as predict
    from lrsearch.api.profiling import profile as profile
    from lrsearch.api.replaying import find_lr as find_lr
    from lrsearch.api.replaying import replay as replay
    from lrsearch.api.result import Result as Result
    from lrsearch.api.result import load as load
    from lrsearch.api.searching import run as run
    from lrsearch.api.searching import search as search
    from lrsearch.api.testing import test as test
    from lrsearch.api.tuning import tune as tune
    from lrsearch.api.verifying import verify as verify
    from lrsearch.core.errors import InputError as InputError
    from lrsearch.core.errors import RunError as RunError
    from lrsearch.core.schedule import Schedule as Schedule
    from lrsearch.engine.stopping import Interrupted as Interrupted
    from lrsearch.task import Callback as Callback
    from lrsearch.task import Task as Task

# Names are imported when first used, since torch alone takes seconds.
_HOMES = {
    "adapters.huggingface": ("from_trainer",),
    "adapters.lightning": ("from_lightning",),
    "api.exporting": ("export",),
    "api.extending": ("extend",),
    "api.verifying": ("verify",),
    "core.schedule": ("Schedule",),
    "api.comparing": ("compare",),
    "api.predicting": ("predict",),
    "api.profiling": ("profile",),
    "api.replaying": ("find_lr", "replay"),
    "api.result": ("Result", "load"),
    "api.searching": ("run", "search"),
    "engine.stopping": ("Interrupted",),
    "api.testing": ("test",),
    "api.tuning": ("tune",),
    "core.errors": ("InputError", "RunError"),
    "task": ("Callback", "Task"),
}
if not TYPE_CHECKING:  # type checkers cannot read a computed list, and go by the imports above
    __all__ = sorted(["__version__", *(name for names in _HOMES.values() for name in names)])
    __dir__ = __all__.copy


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
