"""Objects and errors as bytes for another process, which may not have their code."""

import copyreg
import io
import pickle
import traceback
from collections.abc import Collection
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Self

import cloudpickle
import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lrsearch.config.builtin import BuiltinSettings
from lrsearch.config.settings import Settings
from lrsearch.config.study import Study
from lrsearch.config.tracking import TrackingSettings
from lrsearch.training.state import (
    gradient_hooks,
    own_attributes,
    register_gradient_hooks,
)

_TASK_KEYS = ("task", "step", "eval_step", "callbacks", *BuiltinSettings.model_fields)
_SECRET_KEYS = ("cluster", *TrackingSettings.model_fields)
"""These may hold passwords and tokens, which a worker has no use for."""


def pack(value: Any) -> bytes:
    """`torch.save` writes a storage once, where a plain pickle would repeat it for each view."""
    stream = io.BytesIO()
    module: Any = SimpleNamespace(__name__=__name__, Pickler=_Pickler)
    torch.save(value, stream, pickle_module=module, pickle_protocol=pickle.HIGHEST_PROTOCOL)
    return stream.getvalue()


def unpack(packed: bytes, device: str = "cpu") -> Any:
    """Tensors that were on the sender's GPU come to `device`; the rest stay on the host."""

    def restored(storage: Any, location: str) -> Any:
        home = location if location == "cpu" else device
        return torch.serialization.default_restore_location(storage, home)

    return torch.load(io.BytesIO(packed), map_location=restored, weights_only=False)


def slimmed(study: Study, keep: Collection[str] = ()) -> Study:
    """The study without the objects that only the controller needs, such as a pruner."""
    values = {name: v for name, v in _scalars(study).items() if name not in _SECRET_KEYS}
    values["search"] = type(study.search).model_construct(**_scalars(study.search))
    return Study.model_construct(**values | {name: getattr(study, name) for name in keep})


def _scalars(settings: Settings) -> dict[str, Any]:
    return {name: v for name, v in settings if isinstance(v, str | int | float | None)}


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        blank = copyreg.__newobj__, (type(value),)  # type: ignore[attr-defined]
        if isinstance(value, Optimizer):
            return *blank, own_attributes(value), None, None, _set_attributes
        if type(value) is torch.nn.Parameter and any(hooks := gradient_hooks(value)):
            arguments = value.data, value.requires_grad
            return torch.nn.Parameter, arguments, hooks, None, None, register_gradient_hooks
        # Persistent workers stay behind. DataLoader has no public name for their iterator.
        if isinstance(value, DataLoader) and getattr(value, "_iterator", None) is not None:
            return *blank, vars(value) | {"_iterator": None}
        if isinstance(value, Study):
            return *blank, slimmed(value, _TASK_KEYS).__getstate__()
        return super().reducer_override(value)


def _set_attributes(optimizer: Optimizer, attributes: dict[str, Any]) -> None:
    vars(optimizer).update(attributes)


class RemoteTracebackError(Exception):
    """Where an error was raised in another process. It is shown as that error's cause."""


@dataclass(frozen=True)
class Failure:
    """An exception on its way to another process, with its traceback as text."""

    error: bytes
    trace: str

    @classmethod
    def of(cls, error: BaseException) -> Self:
        try:
            unpack(packed := pack(error))
        except Exception:  # it holds a lock, say, or its constructor takes other arguments
            packed = pack(RuntimeError(f"{type(error).__name__}: {error}"))
        return cls(packed, "".join(traceback.format_exception(error)))

    def rebuilt(self, where: str) -> BaseException:
        error = unpack(self.error)
        error.__cause__ = RemoteTracebackError(f"on {where}:\n{self.trace.rstrip()}")
        return error
