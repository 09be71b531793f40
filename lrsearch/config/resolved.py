"""A study as plain data, for the run folder, and the differences between two of them."""

import functools
import inspect
import math
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

from pydantic import BaseModel

from lrsearch.config.secrets import hidden, is_same_but_for_secrets, scrub
from lrsearch.config.study import ExecutionSettings, Study
from lrsearch.config.tracking import TrackingSettings
from lrsearch.core.errors import StudyError

OBJECT = "<python>"
"""The key under which an object from Python is described; it cannot be built from that."""

_SHAPING = {"precision", "deterministic", "sync_batchnorm"}
HARMLESS = frozenset(
    {"name", "search.pause", "step_timeout", "allow", "data.workers", "data.cache"}
    | set(TrackingSettings.model_fields)
    | set(ExecutionSettings.model_fields) - _SHAPING
)
"""The keys that may change when a run resumes."""


def resolved(study: Study) -> dict[str, Any]:
    """Every key with the value in force, and no secret."""
    given = plain(study)
    data = hidden(given)
    for name in study.search.dimensions:
        if data["search"]["space"][name] != given["search"]["space"][name]:
            raise StudyError.at(
                ("search", "space", name),
                "has a secret among its values, which every table and plot would show; put the "
                "secret in an environment variable and write its ${NAME}, or search a plain name",
            )
    first = ("name", "seed", "epochs", "task")
    return {key: data[key] for key in (*first, *data)}


def as_written(value: Any) -> Any:
    """Settings as their user would write them: as JSON data, without keys that have the default."""
    if isinstance(value, list | tuple):
        return [as_written(item) for item in value]
    if not isinstance(value, BaseModel):
        return plain(value)
    defaults = {key: field.default for key, field in type(value).model_fields.items()}
    written = {key: as_written(item) for key, item in value}
    kept = {
        key: item
        for key, item in written.items()
        if key == "name" or key not in defaults or item != as_written(defaults[key])
    }
    return kept["name"] if kept.keys() == {"name"} else kept


def plain(value: Any) -> Any:
    """`value` as JSON data."""
    if isinstance(value, BaseModel | Mapping):
        return {str(key): plain(item) for key, item in dict(value).items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, PurePath):
        return value.as_posix()
    if hasattr(value, "to_dict"):
        return plain(value.to_dict())
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return kind(value)
    return None if value is None else _described(value)


def _described(value: Any) -> dict[str, Any]:
    if isinstance(value, functools.partial):
        return _described(value.func) | plain(value.keywords)
    named = value if inspect.isroutine(value) or inspect.isclass(value) else type(value)
    description = {OBJECT: named.__name__}
    # They are not stored, but an error may quote a token among them, so `scrub` must know it.
    hidden({k: v for k, v in getattr(value, "__dict__", {}).items() if isinstance(v, str)})
    if type(value).__module__.startswith("optuna.pruners"):  # these are nothing but settings
        numbers = {k: v for k, v in vars(value).items() if isinstance(v, int | float)}
        return description | {name.lstrip("_"): number for name, number in numbers.items()}
    return description


def needs_python(data: Any) -> bool:
    """Whether a part of a resolved study stands for an object that came from Python."""
    if isinstance(data, dict):
        return OBJECT in data or any(map(needs_python, data.values()))
    return isinstance(data, list) and any(map(needs_python, data))


def differences(old: Any, new: Any, key: str = "", tolerance: float = 0.0) -> Iterator[str]:
    """A line for each key that differs, harmless ones apart."""
    if key in HARMLESS:
        return
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            inner = f"{key}.{name}" if key else name
            yield from differences(old.get(name), new.get(name), inner, tolerance)
    elif isinstance(old, float) and isinstance(new, float):
        if not math.isclose(old, new, rel_tol=tolerance):
            yield f"{key}: was {old!r}, is now {new!r}"
    elif old != new and not is_same_but_for_secrets(old, new):
        yield f"{key}: was {scrub(repr(old)):.100}, is now {scrub(repr(new)):.100}"
