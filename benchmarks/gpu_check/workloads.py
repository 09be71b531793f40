"""Two models on random data, large enough to keep a GPU busy and small enough for 6 GB."""

import torch
from torch import nn

import lrsearch


def _task(model: nn.Module, inputs: torch.Tensor, steps: int) -> lrsearch.Task:
    """The few batches in `inputs` are repeated, to keep the host's memory small."""
    batches = [(x, torch.randint(10, (len(x),))) for x in inputs]
    train = [batches[step % len(batches)] for step in range(steps)]
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    return lrsearch.Task(model, optimizer, nn.CrossEntropyLoss(), train, batches[:2])


def convolutional(is_tiny: bool) -> lrsearch.Task:
    torch.manual_seed(0)
    if is_tiny:
        layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(8 * 36, 100)
        return _task(nn.Sequential(*layers), torch.randn(1, 2, 3, 8, 8), steps=2)
    from torchvision.models import resnet18

    return _task(resnet18(num_classes=10), torch.randn(8, 128, 3, 96, 96), steps=50)


class _Classifier(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(100, width), nn.Linear(width, 10)
        options = {"batch_first": True, "norm_first": True}
        layers = (nn.TransformerEncoderLayer(width, 8, 4 * width, **options) for _ in range(depth))
        self.layers = nn.Sequential(*layers)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers(self.embedding(tokens)).mean(1))


def transformer(is_tiny: bool) -> lrsearch.Task:
    torch.manual_seed(0)
    if is_tiny:
        return _task(_Classifier(8, 1), torch.randint(100, (1, 16, 8)), steps=2)
    return _task(_Classifier(512, 8), torch.randint(100, (8, 32, 128)), steps=50)


WORKLOADS = {"convolutional network": convolutional, "transformer": transformer}
