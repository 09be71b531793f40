"""Lightning's own objects, found by name. It is published twice, and the copies share no class."""

import importlib
from typing import Any

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def package_of(kind: Any) -> str | None:
    """The package that defines a class or function itself, if that is Lightning."""
    home = f"{getattr(kind, '__module__', None)}."
    return next((name for name in _PACKAGES if home.startswith(f"{name}.")), None)


def lightning_bases(value: Any) -> dict[str, type]:
    """Those of an object's classes that are Lightning's own, the most specific first."""
    return {kind.__name__: kind for kind in type(value).__mro__ if package_of(kind)}


def import_from(package: str, module: str) -> Any:
    return importlib.import_module(f"{package}.{module}")


def defines(holder: Any, hook: str) -> bool:
    """Whether a module or datamodule has its own version of one of Lightning's methods."""
    method = getattr(holder, hook, None)
    is_default = ".core." in f"{getattr(method, '__module__', None)}." and package_of(method)
    return callable(method) and (hook in vars(holder) or not is_default)
