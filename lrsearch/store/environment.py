"""What a run ran on."""

import platform
from contextlib import suppress
from importlib import metadata
from typing import Any

from lrsearch.core.records import RunInfo
from lrsearch.core.version import __version__

_PACKAGES = ("torch", "torchvision", "torchmetrics", "optuna", "numpy", "pandas", "timm")


def describe(info: RunInfo) -> dict[str, Any]:
    import torch

    packages = {"lrsearch": __version__}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            packages[name] = metadata.version(name)
    device = info.choices["device"].value
    return {
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "packages": packages,
        "device": device,
        "gpu": torch.cuda.get_device_name(device) if device.startswith("cuda") else None,
    }
