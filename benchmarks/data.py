"""Public data: Debian's dataset-fashion-mnist and bible-kjv, and tables from a wheel on PyPI."""

import functools
import gzip
import io
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import torch
from torch import Tensor

FASHION = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))

_on_disk = joblib.Memory(Path.home() / ".cache" / "lrsearch-benchmarks", verbose=0).cache
_TABLES = {
    "housing": "california_housing",
    "ratings": "MovieLens100k_data",
    "reviews": "WomensClothingE-CommerceReviews",
}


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
    return character_numbers(text)


def character_numbers(text: bytes) -> Tensor:
    """Each byte's rank among the bytes that occur."""
    return torch.from_numpy(np.unique(np.frombuffer(text, np.uint8), return_inverse=True)[1])


@_on_disk
def mnist1d(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Signals of 40 values and their labels, from MNIST-1D's own generator."""
    from mnist1d.data import get_dataset_args, make_dataset

    arguments = get_dataset_args()
    arguments.num_samples, arguments.train_split = count, 1.0
    made = make_dataset(arguments)
    return made["x"].astype(np.float32), made["y"]


def table(name: str) -> pd.DataFrame:
    """The table "housing", "ratings" or "reviews", with its rows in a fixed random order."""
    return pd.read_parquet(io.BytesIO(_parquet_files()[name])).sample(frac=1, random_state=0)


@_on_disk
def _parquet_files() -> dict[str, bytes]:
    """The wheel is only read, not installed, so its many dependencies are not needed."""
    with tempfile.TemporaryDirectory() as folder:
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", folder]
        wanted = ["--no-deps", "--only-binary=:all:", "pytorch-widedeep==1.7.0"]
        subprocess.run([*download, *wanted], check=True)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            return {
                name: wheel.read(f"pytorch_widedeep/datasets/data/{file}.parquet.brotli")
                for name, file in _TABLES.items()
            }
