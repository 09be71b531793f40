"""Searches for other processes to run, and be killed in."""

import os
from dataclasses import replace

import torch
from torch.utils.data import DataLoader, Dataset

from tests import tiny


class Augmented(Dataset):
    def __init__(self):
        self.x, self.y = tiny.points(184, 0)

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return self.x[index] + torch.randn(8) / 10, self.y[index]


def make_task(loader_workers=0):
    context = "fork" if loader_workers else None
    loader = DataLoader(
        Augmented(), 16, shuffle=True, num_workers=loader_workers, multiprocessing_context=context
    )
    return replace(tiny.make_task(dropout=0.2, norm=True), train_loader=loader)


STUDIES = {
    "greedy, fp16, ema": {
        "strategy": "greedy",
        "gammas": [0.3, 0.5, 1, 2, 3],
        "precision": "fp16",
        "ema": 0.9,
    },
    "lookahead, loader workers": {"accumulate": 2, "loader_workers": 1},
    "sampler": {"sampler": "tpe", "space": {"momentum": {"low": 0.5, "high": 0.95}}, "budget": 3},
    "parallel workers": {"strategy": "greedy", "workers": 2},
}


def search(name, output, began=None):
    settings = dict(STUDIES[name])
    task = make_task(settings.pop("loader_workers", 0))
    if began:
        began.set()
    return tiny.search(task, epochs=8, checkpoint_every=0, output=output, **settings)


def search_in_own_group(name, output, began):
    os.setsid()
    search(name, output, began)
