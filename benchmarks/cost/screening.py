"""What comparing branches on a part of the validation data does to the result."""

import statistics

import torch
from torch import nn

import lrsearch
from benchmarks.cost.workloads import searched
from benchmarks.data import fashion_mnist

SEEDS, EPOCHS, BATCH = 12, 8, 32
SPLIT = [1280, 2560, 10_000]
"""Training, validation and test images."""


def make_task(seed: int) -> lrsearch.Task:
    """An MLP on Fashion-MNIST. The seed draws its weights and the images of each split."""
    torch.manual_seed(seed)
    images, labels = fashion_mnist()
    train, valid, test = (
        [(images[rows], labels[rows]) for rows in part.split(BATCH)]
        for part in torch.randperm(len(labels))[: sum(SPLIT)].split(SPLIT)
    )
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.AdamW(model.parameters())
    return lrsearch.Task(model, optimizer, nn.CrossEntropyLoss(), train, valid, test_loader=test)


def screening() -> dict[str, float]:
    """Pairs of searches that differ only in `rung_data`."""

    def test_loss(seed: int, **settings: float) -> float:
        with searched(make_task(seed), EPOCHS, device="cpu", seed=seed, **settings) as result:
            return result.summary["test"]["test_loss"]

    changes = [100 * (test_loss(s) / test_loss(s, rung_data=1) - 1) for s in range(SEEDS)]
    return {
        "screening: test loss above all the data's, percent": statistics.mean(changes),
        "screening: its standard error": statistics.stdev(changes) / SEEDS**0.5,
        "screening: the worst seed": max(changes),
        "screening: the best seed": min(changes),
    }
