"""Public data that Debian packages: dataset-fashion-mnist and bible-kjv."""

import functools
import gzip
import os
import subprocess
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

FASHION = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


@functools.cache
def fashion_mnist() -> tuple[Tensor, Tensor]:
    """The 60,000 training images (N x 1 x 28 x 28, standardised) and their labels."""

    def read(name: str, header: int) -> Tensor:
        raw = gzip.decompress((FASHION / f"train-{name}-ubyte.gz").read_bytes())
        return torch.from_numpy(np.frombuffer(raw, np.uint8, offset=header).copy())

    images = read("images-idx3", 16).reshape(-1, 1, 28, 28).float()
    return (images - images.mean()) / images.std(), read("labels-idx1", 8).long()


@functools.cache
def bible() -> Tensor:
    """The King James Bible as character numbers."""
    text = subprocess.run(
        ["bible", "-f", "gen1:1-rev22:21"], capture_output=True, check=True
    ).stdout
    return torch.from_numpy(np.unique(np.frombuffer(text, np.uint8), return_inverse=True)[1])
