"""Three small models that fit themselves to any input. The last layer of each is `head`."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional


def _dense(widths: Sequence[int], dropout: float) -> list[nn.Module]:
    # The dropout layers are there even at 0, so that a search can move their rate.
    return [
        layer
        for inputs, outputs in itertools.pairwise(widths)
        for layer in (nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(dropout))
    ]


def _convolution(inputs: int, outputs: int) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
    ]


class MLP(nn.Module):
    def __init__(
        self, shape: Sequence[int], outputs: int, hidden: Sequence[int], dropout: float
    ) -> None:
        super().__init__()
        widths = [math.prod(shape), *hidden]
        self.body = nn.Sequential(nn.Flatten(), *_dense(widths, dropout))
        self.head = nn.Linear(widths[-1], outputs)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.body(inputs))


class CNN(nn.Module):
    GRID = 7
    """Larger feature maps are averaged down to this many cells a side, or fewer."""

    def __init__(
        self,
        shape: Sequence[int],
        outputs: int,
        channels: Sequence[int],
        hidden: Sequence[int],
        dropout: float,
    ) -> None:
        super().__init__()
        depth, *sides = shape
        layers = []
        for inputs, width in itertools.pairwise([depth, *channels]):
            layers += _convolution(inputs, width)
            if min(sides) >= 4:
                layers.insert(-2, nn.MaxPool2d(2))  # before the norm, which then has less to do
                sides = [side // 2 for side in sides]
        if max(sides) > self.GRID:
            rows, columns = (math.ceil(side / self.GRID) for side in sides)
            layers.append(nn.AvgPool2d((rows, columns), ceil_mode=True))
            sides = [math.ceil(sides[0] / rows), math.ceil(sides[1] / columns)]
        widths = [channels[-1] * math.prod(sides), *hidden]
        self.body = nn.Sequential(*layers, nn.Flatten(), *_dense(widths, dropout))
        self.head = nn.Linear(widths[-1], outputs)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.body(images))


class UNet(nn.Module):
    def __init__(self, shape: Sequence[int], outputs: int, channels: Sequence[int]) -> None:
        super().__init__()

        def block(inputs: int, width: int) -> nn.Module:
            return nn.Sequential(*_convolution(inputs, width), *_convolution(width, width))

        self.down = nn.ModuleList(
            itertools.starmap(block, itertools.pairwise([shape[0], *channels]))
        )
        self.up = nn.ModuleList(
            block(coarse + fine, fine) for coarse, fine in itertools.pairwise(reversed(channels))
        )
        self.head = nn.Conv2d(channels[0], outputs, 1)

    def forward(self, images: Tensor) -> Tensor:
        scales: list[Tensor] = []
        for block in self.down:
            finer = functional.max_pool2d(scales[-1], 2, ceil_mode=True) if scales else images
            scales.append(block(finer))
        features = scales.pop()
        for block, skip in zip(self.up, reversed(scales), strict=True):
            features = block(torch.cat([functional.interpolate(features, skip.shape[2:]), skip], 1))
        return self.head(features)
