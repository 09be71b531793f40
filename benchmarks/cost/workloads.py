"""A task of any size, the search on it, and the plain loop that it is compared with."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

import lrsearch
from benchmarks.speed.by_hand import epoch


def make_task(
    width: int, train: int = 10, valid: int = 2, size: int = 32, lr: float = 1e-3
) -> lrsearch.Task:
    """An MLP of about 6 x width² parameters under fused AdamW, with batches of that size."""
    torch.manual_seed(0)
    hidden = [layer for _ in range(6) for layer in (nn.Linear(width, width), nn.ReLU())]
    model = nn.Sequential(nn.Linear(16, width), nn.ReLU(), *hidden, nn.Linear(width, 4))
    batches = [(x, x[:, :4].argmax(1)) for x in torch.randn(train + valid, size, 16)]
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, fused=True)
    return lrsearch.Task(model, optimizer, nn.CrossEntropyLoss(), batches[:train], batches[train:])


def parameter_bytes(task: lrsearch.Task) -> int:
    return sum(p.numel() * p.element_size() for p in task.model.parameters())


def plain_loop(task: lrsearch.Task, epochs: int, device: str = "cpu") -> None:
    """Train, and validate after each epoch. Nothing is saved."""
    task.model.to(device)
    for _ in range(epochs):
        epoch(task.model, task.optimizer, task.train_loader, task.valid_loader, device)


@contextmanager
def searched(task: Any, epochs: int, **settings: Any) -> Iterator[lrsearch.Result]:
    """The default search, in a folder that lasts as long as the block."""
    with tempfile.TemporaryDirectory() as folder:
        yield lrsearch.search(
            task=task, epochs=epochs, output=f"{folder}/run", quiet=True, **settings
        )
