"""Changing a library's functions once the script imports it, without importing it ourselves."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, cast

_waiting: dict[str, list[Callable[[ModuleType], None]]] = {}


def after_import(name: str, callback: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        callback(sys.modules[name])
        return
    if not _waiting:
        sys.meta_path.insert(0, _Finder())
    _waiting.setdefault(name, []).append(callback)


def wrap(target: str, wrapper: Callable[..., Any]) -> None:
    """Send the calls of "module:Class.function" to `wrapper(original, *args, **kwargs)`.

    A name that this version of the library does not have is left out.
    """
    module_name, _, path = target.partition(":")
    *owners, name = path.split(".")

    def replace(owner: Any) -> None:
        for part in owners:
            owner = getattr(owner, part, None)
        if not (original := getattr(owner, name, None)):
            return

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        wrapped.__module__, wrapped.__qualname__ = module_name, path  # so that it pickles
        setattr(owner, name, wrapped)

    after_import(module_name, replace)


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in _waiting:
            return None
        for finder in sys.meta_path:
            is_other = finder is not self and hasattr(finder, "find_spec")
            if is_other and (spec := finder.find_spec(name, path, target)):
                spec.loader = spec.loader and cast(Any, _Loader(spec.loader))
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for callback in _waiting[name]:
            callback(sys.modules[name])
