"""The baselines: a forking search, and one training run, as people write them."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy

Build = Callable[[], tuple[nn.Module, torch.optim.Optimizer]]


def epoch(model: nn.Module, optimizer: Any, train: Any, valid: Any, device: str) -> float:
    """Train for one epoch and return the validation loss."""
    model.train()
    for x, y in train:
        optimizer.zero_grad()
        cross_entropy(model(x.to(device)), y.to(device)).backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        losses = [cross_entropy(model(x.to(device)), y.to(device)) for x, y in valid]
    return torch.stack(losses).mean().item()


def one_run(build: Build, train: Any, valid: Any, epochs: int, device: str) -> None:
    model, optimizer = build()
    for _ in range(epochs):
        epoch(model, optimizer, train, valid, device)


def search(
    build: Build, train: Any, valid: Any, epochs: int, gammas: Sequence[float], device: str
) -> None:
    """For each candidate: rebuild the model, load the checkpoint file, train, validate."""
    with tempfile.TemporaryDirectory() as folder:
        parent, best = Path(folder, "parent.pt"), Path(folder, "best.pt")
        model, optimizer = build()
        torch.save((model.state_dict(), optimizer.state_dict()), parent)
        for _ in range(epochs):
            lowest = float("inf")
            for gamma in gammas:
                model, optimizer = build()
                weights, state = torch.load(parent)
                model.load_state_dict(weights)
                optimizer.load_state_dict(state)
                optimizer.param_groups[0]["lr"] *= gamma
                if (loss := epoch(model, optimizer, train, valid, device)) < lowest:
                    lowest = loss
                    torch.save((model.state_dict(), optimizer.state_dict()), best)
            best.replace(parent)
