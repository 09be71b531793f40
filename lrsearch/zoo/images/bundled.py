"""The well-known small image sets, which are held in memory whole."""

import gzip
import pickle
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lrsearch.config.data import Bundled
from lrsearch.core.errors import InputError, StudyError
from lrsearch.zoo.data.loader import DataSource, Rows
from lrsearch.zoo.data.prepared import PreparedData, digest_of, loader_for
from lrsearch.zoo.data.splits import Splitter
from lrsearch.zoo.data.targets import Targets
from lrsearch.zoo.data.tensors import TensorSource
from lrsearch.zoo.images.pipeline import Pipeline
from lrsearch.zoo.images.preprocessing import ExpectedInput, Preprocessing
from lrsearch.zoo.images.steps import FixedTransform, ImageBatch
from lrsearch.zoo.transfers import send

_TORCHVISION = {
    "mnist": "MNIST",
    "fashion_mnist": "FashionMNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
}
_DEBIAN = {"fashion_mnist": Path("/usr/share/datasets/fashion-mnist")}
_DIGITS = [str(digit) for digit in range(10)]
_FASHION = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"

Part = tuple[NDArray[np.uint8], Sequence[int]]
"""Images as (n, channels, height, width), and their labels."""
Contents = tuple[dict[str, Part], Sequence[str]]
"""The parts by split, and the names of the classes."""


@dataclass(frozen=True)
class ImageTensorSource(DataSource):
    """Images in memory, augmented on the device that holds them."""

    tensors: TensorSource
    pipeline: Pipeline

    def finish(self, fetched: Rows, seed: int, device: torch.device) -> tuple[Tensor, Tensor]:
        # torchvision's transforms run on the host, which would have to wait for a GPU's images.
        on_host = any(isinstance(step, FixedTransform) for step in self.pipeline.steps)
        images, targets = self.tensors.finish(
            fetched, seed, torch.device("cpu") if on_host else device
        )
        images = self.pipeline.apply([ImageBatch(images)], seed).images
        return self.pipeline.normalized(send(images, device)), send(targets, device)

    def leave_device(self) -> None:
        self.tensors.leave_device()


def prepare(
    settings: Bundled, base: Path, splitter: Splitter, expected: ExpectedInput
) -> PreparedData:
    parts, names = _digits() if settings.name == "digits" else _obtain(settings, base)
    images = torch.from_numpy(np.concatenate([part[0] for part in parts.values()]))
    labels = torch.from_numpy(np.concatenate([part[1] for part in parts.values()])).long()
    given = [split for split, part in parts.items() for _ in range(len(part[1]))]
    splits = splitter.split(given, labels=labels.numpy())

    examples = (ImageBatch(images[row][None]) for row in splits["train"])
    plan = Preprocessing.plan(settings, expected, ImageBatch(images).size, False, base, examples)
    count = max(16, 2**20 // (plan.valid.size[0] * plan.valid.size[1]))
    plan = plan.calibrated(settings, expected, [ImageBatch(images[splits["train"][:count]])])
    tensors, targets = TensorSource(images, labels), Targets("classification", names)
    loaders = {
        split: loader_for(split, ImageTensorSource(tensors, plan.of(split)), rows, settings)
        for split, rows in splits.items()
    }
    counts, digest = targets.count(labels, splits), digest_of(images, labels)
    about = plan.about(grey=images.shape[1] == 1)
    return PreparedData(loaders, targets, plan.shape, counts, digest, [plan.note], about)


def _digits() -> Contents:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = (digits.images[:, None] * (255 / 16)).round().astype(np.uint8)
    return {"train": (images, digits.target)}, _DIGITS


def _obtain(settings: Bundled, base: Path) -> Contents:
    """Read `data.path`, or else Debian's package or the user's cache. Download what is missing."""
    name = settings.name
    read: Callable[[Path, str], Contents | None] = _cifar if name.startswith("cifar") else _mnist
    if settings.path:
        folders = [base / Path(settings.path).expanduser()]
    else:
        folders = [_DEBIAN[name]] if name in _DEBIAN else []
        folders.append(Path.home() / ".cache" / "lrsearch")
    for folder in folders:
        if contents := read(folder, name):
            return contents

    from torchvision import datasets

    try:
        getattr(datasets, _TORCHVISION[name])(folder, download=True)
    except (OSError, RuntimeError) as error:
        message = f"{folder} lacks the files of {name}, and downloading them failed: {error}"
        raise StudyError.at(("data", "path"), message) from error
    contents = read(folder, name)
    assert contents
    return contents


def _mnist(root: Path, name: str) -> Contents | None:
    kinds = ("images-idx3", "labels-idx1")
    stems = [f"{part}-{kind}-ubyte" for part in ("train", "t10k") for kind in kinds]
    for folder in (root / _TORCHVISION[name] / "raw", root / "raw", root):
        plain = [folder / stem for stem in stems]
        files = [file if file.is_file() else file.with_suffix(".gz") for file in plain]
        if all(file.is_file() for file in files):
            arrays = [_idx(file) for file in files]
            parts = {"train": arrays[:2], "test": arrays[2:]}
            names = _FASHION.split(",") if name == "fashion_mnist" else _DIGITS
            return {split: (x[:, None], y.tolist()) for split, (x, y) in parts.items()}, names
    return None


def _idx(file: Path) -> NDArray[np.uint8]:
    try:
        raw = file.read_bytes()
        raw = gzip.decompress(raw) if file.suffix == ".gz" else raw
        shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
        return np.frombuffer(raw, np.uint8, offset=4 + shape.nbytes).reshape(shape)
    except (OSError, EOFError, ValueError, IndexError, zlib.error) as error:
        raise InputError(f"{file}: is damaged or incomplete: {error}") from error


def _cifar(root: Path, name: str) -> Contents | None:
    if name == "cifar10":
        inner, meta, prefix = "cifar-10-batches-py", "batches.meta", ""
        files = {"train": [f"data_batch_{n}" for n in range(1, 6)], "test": ["test_batch"]}
    else:
        inner, meta, prefix = "cifar-100-python", "meta", "fine_"
        files = {"train": ["train"], "test": ["test"]}
    for folder in (root / inner, root):
        if all((folder / file).is_file() for file in (meta, *files["train"], *files["test"])):
            parts: dict[str, Part] = {}
            for split, names in files.items():
                batches = [_unpickle(folder / file) for file in names]
                images = np.concatenate([batch["data"] for batch in batches]).reshape(-1, 3, 32, 32)
                parts[split] = images, [y for batch in batches for y in batch[f"{prefix}labels"]]
            return parts, _unpickle(folder / meta)[f"{prefix}label_names"]
    return None


class _ArraysOnly(pickle.Unpickler):
    """CIFAR comes as pickles, which could run any code. This one only builds NumPy arrays."""

    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "numpy" and name == "_reconstruct":
            return np.empty(0).__reduce__()[0]  # NumPy has moved it since the files were made
        if (module, name) in (("numpy", "ndarray"), ("numpy", "dtype"), ("_codecs", "encode")):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it names {module}.{name}")


def _unpickle(file: Path) -> Any:
    try:
        with file.open("rb") as stream:
            return _ArraysOnly(stream, encoding="latin1").load()
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        raise InputError(f"{file}: is not one of CIFAR's files: {error}") from error
