"""Models and data for the speed benchmark."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import data

PHOTOS = {"train": 640, "valid": 128}
CLASSES = 4


def cnn(channels: int = 3, classes: int = CLASSES) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in ((channels, 16), (16, 32), (32, 32)):
        stride = 2 if inputs == 3 else 1
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, classes))


def mlp(width: int = 64) -> nn.Module:
    hidden = [nn.Linear(32, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(width, 10))


def tensors(count: int = 12_800) -> tuple[Any, Any]:
    x = torch.randn(count + count // 10, 32, generator=torch.Generator().manual_seed(0))
    return _loaders(x, x[:, :10].argmax(1), count, 64)


def fashion(count: int = 3840) -> tuple[Any, Any]:
    images, labels = data.fashion_mnist()
    return _loaders(images[: count + count // 10], labels[: count + count // 10], count, 64)


def _loaders(x: torch.Tensor, y: torch.Tensor, count: int, size: int) -> tuple[Any, Any]:
    train, valid = TensorDataset(x[:count], y[:count]), TensorDataset(x[count:], y[count:])
    return DataLoader(train, size, shuffle=True), DataLoader(valid, 256)


def write_photos(folder: Path) -> None:
    """JPEGs of 500x375 with smooth shapes and some grain, which decode about as photos do."""
    generator = np.random.default_rng(0)
    for split, count in PHOTOS.items():
        for number in range(count):
            coarse = generator.integers(0, 200, (12, 16, 3), dtype=np.uint8)
            coarse[..., 0] //= 1 + number % CLASSES
            smooth = np.asarray(
                Image.fromarray(coarse).resize((500, 375), Image.Resampling.BICUBIC)
            )
            grain = generator.integers(0, 16, (375, 500, 1), dtype=np.uint8)
            path = folder / split / str(number % CLASSES) / f"{number}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(smooth + grain).save(path, quality=90)


def photos(folder: Path) -> tuple[Any, Any]:
    """torchvision's usual way to read them, with two loader workers."""
    from torchvision import datasets, transforms

    def loader(split: str, crop: Any) -> Any:
        steps = transforms.Compose([crop, transforms.ToTensor()])
        images = datasets.ImageFolder(folder / split, steps)
        return DataLoader(images, 64, shuffle=split == "train", num_workers=2)

    return loader("train", transforms.RandomCrop(64)), loader("valid", transforms.CenterCrop(64))
