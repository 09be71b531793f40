import gzip
import os
import pickle
import struct

import numpy as np
import pytest

from lrsearch.core.errors import InputError
from tests.zoo.samples import build, everything, fit

PIXELS = np.random.default_rng(0).integers(0, 256, (40, 3072), dtype=np.uint8)
LABELS = [index % 10 for index in range(40)]


def write_mnist(folder, zipped):
    folder.mkdir(parents=True)
    files = {
        "images-idx3": struct.pack(">4I", 0x803, 40, 28, 28) + PIXELS[:, :784].tobytes(),
        "labels-idx1": struct.pack(">2I", 0x801, 40) + bytes(LABELS),
    }
    for part in ("train", "t10k"):
        for name, raw in files.items():
            path = folder / f"{part}-{name}-ubyte{'.gz' * zipped}"
            path.write_bytes(gzip.compress(raw) if zipped else raw)


def test_digits_are_learnt(tmp_path):
    outputs, targets = fit(build(tmp_path, data="digits"), 5)
    assert (outputs.argmax(1) == targets).float().mean() > 0.9


@pytest.mark.parametrize(("inner", "zipped"), [("", True), ("FashionMNIST/raw", False)])
def test_mnist_files_are_read_where_they_are(tmp_path, inner, zipped):
    write_mnist(tmp_path / "files" / inner, zipped)
    before = sorted(tmp_path.rglob("*"))
    data = {"name": "fashion_mnist", "path": "files", "normalize": {"mean": 0, "std": 1}}
    task = build(tmp_path, data=data)
    images, labels = everything(task.test_loader)
    rows = task.test_loader.rows - 40
    assert np.array_equal((images.flatten(1) * 255).round(), PIXELS[rows, :784])
    assert labels.tolist() == [LABELS[row] for row in rows]
    assert task.class_to_index["Ankle boot"] == 9
    assert sorted(tmp_path.rglob("*")) == before


def test_a_damaged_file_is_named(tmp_path):
    write_mnist(tmp_path / "files", zipped=True)
    path = tmp_path / "files/t10k-images-idx3-ubyte.gz"
    path.write_bytes(path.read_bytes()[:99])
    with pytest.raises(InputError, match=r"t10k-images-idx3-ubyte\.gz: is damaged"):
        build(tmp_path, data={"name": "mnist", "path": "files"})


@pytest.mark.parametrize(
    ("name", "inner", "files", "prefix"),
    [
        ("cifar10", "cifar-10-batches-py", "batches.meta test_batch", ""),
        ("cifar100", "cifar-100-python", "meta train test", "fine_"),
    ],
)
def test_cifar_is_read_without_running_its_pickles(tmp_path, name, inner, files, prefix):
    (folder := tmp_path / inner).mkdir()
    content = {"data": PIXELS, f"{prefix}labels": LABELS, f"{prefix}label_names": [*"abcdefghij"]}
    for file in [*files.split(), *(f"data_batch_{n}" for n in range(1, 6))]:
        (folder / file).write_bytes(pickle.dumps(content, protocol=2))
    task = build(tmp_path, data={"name": name, "path": "."})
    assert everything(task.test_loader)[0].shape == (40, 3, 32, 32)
    assert task.class_to_index["c"] == 2

    (folder / files.split()[-1]).write_bytes(pickle.dumps(os.getcwd))
    with pytest.raises(InputError, match=r"is not one of CIFAR's files: it names \w+.getcwd"):
        build(tmp_path, data={"name": name, "path": "."})
