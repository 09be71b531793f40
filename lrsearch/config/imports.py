"""Turning the import paths in a study into objects. This runs the user's code."""

import functools
import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from lrsearch.config.settings import Spec
from lrsearch.core.errors import Fault, Key, StudyError, did_you_mean

_UNDO: ContextVar[ExitStack] = ContextVar("undo")


@contextmanager
def scope() -> Iterator[ExitStack]:
    """Until the outermost block ends, a study's code can import the files beside it, and is sent
    to workers by value. After that, `sys.path` and cloudpickle are as they were."""
    if undo := _UNDO.get(None):
        yield undo
        return
    with ExitStack() as undo:
        undo.callback(_UNDO.reset, _UNDO.set(undo))
        yield undo


@scope()
def resolve(path: Any, base: Path, key: Key) -> Any:
    """The object at "file.py:name", "package.module:name" or "package.module.name".

    Anything but a string is already the object. `key` is where the study names it.
    """
    if not isinstance(path, str):
        return path
    file, _, name = path.rpartition(":")
    if path.endswith(".py"):
        raise StudyError.at(key, f"name what to take from the file, as in {path}:make_task")
    if file.endswith(".py"):
        module = _import_file((base / Path(file).expanduser()).resolve(), key)
        if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)  # cluster workers may not have the file
            _UNDO.get().callback(cloudpickle.unregister_pickle_by_value, module)
        if not hasattr(module, name):
            public = [known for known in vars(module) if not known.startswith("_")]
            raise StudyError.at(key, f"{file} has no {name!r}{did_you_mean(name, public)}")
        return getattr(module, name)
    _search_in(base)
    try:
        with _without_arguments(path, key):
            return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise StudyError.at(key, f"cannot import {path!r}: {error}") from error


def instantiate(spec: Any, base: Path, key: Key) -> Any:
    """Build the class that a spec names. A function is bound to the spec's arguments instead."""
    if not isinstance(spec, Spec):
        return spec
    target = resolve(spec.name, base, key)
    if inspect.isclass(target):
        return call(target, spec.arguments, key)
    return functools.partial(target, **spec.arguments) if spec.arguments else target


def call(function: Callable[..., Any], arguments: Mapping[str, Any], key: Key, *first: Any) -> Any:
    """Call a function with arguments from the study, naming those that it does not take."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return function(*first, **arguments)
    known = signature.parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values())
    if unknown := [name for name in arguments if name not in known and not takes_any]:
        raise StudyError(
            *(Fault((*key, name), "unknown key" + did_you_mean(name, known)) for name in unknown)
        )
    try:
        signature.bind(*first, **arguments)
    except TypeError as error:
        raise StudyError.at(key, str(error)) from None
    source = getattr(inspect.getmodule(function), "__lrsearch_source__", None)
    with _without_arguments(source[0], key) if source else nullcontext():
        return function(*first, **arguments)


@contextmanager
def _without_arguments(script: Path | str, key: Key) -> Iterator[None]:
    """Hide the command line, which a script would take for its own, unless it is its own."""
    given = sys.argv
    if not (given and Path(given[0]).resolve() == script):
        sys.argv = [str(script)]
    try:
        yield
    except SystemExit as error:
        raise StudyError.at(
            key,
            f"{script} ended the program (exit status {error.code}). A study passes it no "
            "command-line arguments: give those defaults, or move the script's own work under "
            "`if __name__ == '__main__':`",
        ) from None
    finally:
        sys.argv = given


def _search_in(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
        _UNDO.get().callback(_stop_searching_in, folder)


def _stop_searching_in(folder: Path) -> None:
    with suppress(ValueError):  # the user's code may have taken it out
        sys.path.remove(str(folder))


def _import_file(file: Path, key: Key) -> ModuleType:
    if not file.is_file():
        near = did_you_mean(file.name, [other.name for other in file.parent.glob("*.py")])
        raise StudyError.at(key, f"there is no file {file}{near}")
    _search_in(file.parent)
    code = file.read_bytes()
    name = file.stem
    known = sys.modules.get(name)
    if known and getattr(known, "__lrsearch_source__", None) == (file, code):
        return known
    # Under its own name, spawned loader workers can import the file too; but it must not take the
    # place of a module that something else has imported.
    if (
        known
        and not hasattr(known, "__lrsearch_source__")
        and known.__dict__.get("__file__") != str(file)
    ):
        name = f"_lrsearch_{name}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        with _without_arguments(file, key):
            exec(compile(code, file, "exec"), vars(module))  # cached bytecode can be stale
    except BaseException:
        del sys.modules[name]
        raise
    vars(module)["__lrsearch_source__"] = (file, code)
    return module
