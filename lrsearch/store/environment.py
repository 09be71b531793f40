"""The Python, package versions and device that a run used."""

import functools
import platform
from contextlib import suppress
from importlib import metadata
from typing import Any

from lrsearch.core.records import RunInfo
from lrsearch.core.version import __version__

_PACKAGES = ("torch", "torchvision", "torchmetrics", "optuna", "numpy", "pandas", "timm")


def describe(info: RunInfo) -> dict[str, Any]:
    if info.script:  # it has a Python, packages and a device of its own
        return {"system": f"{platform.system()} {platform.machine()}", "lrsearch": __version__}
    import torch

    device = info.choices["device"].value
    return {
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "packages": _versions(),
        "device": device,
        "gpu": torch.cuda.get_device_name(device) if device.startswith("cuda") else None,
    }


@functools.cache
def _versions() -> dict[str, str]:
    packages = {"lrsearch": __version__}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            packages[name] = metadata.version(name)
    return packages
