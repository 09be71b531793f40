"""Small real tasks, and ways to compare runs of them."""

import contextlib
import io
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lrsearch
from lrsearch.cli import main

ROOT = Path(__file__).parent.parent


def points(count, seed):
    """Three noisy classes in eight dimensions."""
    rule = torch.randn(8, 3, generator=torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(seed + 1)
    x = torch.randn(count, 8, generator=generator)
    return x, (x @ rule + torch.randn(count, 3, generator=generator)).argmax(1)


def batches(count, size, seed):
    x, y = points(count, seed)
    return list(zip(x.split(size), y.split(size), strict=True))


def make_task(lr=0.05, width=16, dropout=0.0, norm=False, optimizer="sgd", shuffle=True, **extras):
    """Twelve training batches and ten of validation; the last of each is short."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        middle = [nn.BatchNorm1d(width)] if norm else []
        layers = [nn.Linear(8, width), *middle, nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, 3)]
    model = nn.Sequential(*layers)
    if optimizer == "sgd":
        chosen = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9, weight_decay=1e-4)
    else:
        chosen = torch.optim.AdamW(model.parameters(), lr=lr)
    train = DataLoader(TensorDataset(*points(184, 0)), batch_size=16, shuffle=shuffle)
    valid = DataLoader(TensorDataset(*points(150, 1)), batch_size=16)
    return lrsearch.Task(model, chosen, nn.CrossEntropyLoss(), train, valid, **extras)


def search(task=None, **settings):
    """A quiet search of three epochs, into a new folder unless `output` is given."""
    return lrsearch.search(task=task or make_task(), **{"epochs": 3, "quiet": True} | settings)


def greedy(task=None, **settings):
    return search(task, **{"strategy": "greedy"} | settings)


def same_weights(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


def assert_same_run(one, other):
    """The same history, and the same best and last weights bit for bit."""
    assert one.history.to_csv() == other.history.to_csv()
    for which in ("best", "latest"):
        assert same_weights(one.state_dict(which), other.state_dict(which)), which


def valid_loss(model, task):
    x, y = task.valid_loader.dataset.tensors
    with torch.no_grad():
        return nn.functional.cross_entropy(model.eval()(x), y).item()


@dataclass
class Printed:
    code: int
    out: str
    err: str


def command(*words):
    """Run the command line in this process."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main([str(word) for word in words])
        except SystemExit as exit:
            return Printed(exit.code or 0, out.getvalue(), err.getvalue())
    raise AssertionError("the command did not exit")
