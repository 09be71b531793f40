"""Searches for other processes to run, and be killed in."""

import multiprocessing
import os
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch
from torch.utils.data import DataLoader, Dataset

import lrsearch
from lrsearch.cli import main
from lrsearch.store import pace, writer
from tests import tiny
from tests.engine import quick


def processes():
    """A context whose processes are forked from one that has imported torch already."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [__name__, "lrsearch.engine.launch", "lrsearch.engine.setup.task_setup", "torch._dynamo"]
    )
    return context


def command_in_own_group(*words):
    os.setsid()
    with Path("printed.txt").open("wb") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    main(list(words))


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
    return replace(quick.make_task(dropout=0.2, norm=True), train_loader=loader)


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
    "spaced checkpoints, frozen weights": {"strategy": "greedy", "checkpoint_every": 0.01},
}


class ThawsAndEdits(lrsearch.Callback):
    def on_epoch_end(self, state):
        state.model[0].weight.requires_grad_(state.epoch >= 2)
        if state.epoch == 5:
            state.model[0].bias.data.mul_(0.5)


@contextmanager
def as_if_large(task):
    """Every checkpoint waits for its turn, and best.pt for the end."""
    task.model[0].requires_grad_(False)
    with (
        patch.object(writer, "LARGE_BYTES", 0),
        patch.multiple(pace, LARGE_BYTES=0, _SHARE=0.1),
    ):
        yield replace(task, callbacks=[ThawsAndEdits()])


def search(name, output, began=None):
    settings = {"checkpoint_every": 0} | STUDIES[name]
    if not began:  # workers change no bit, and only those of a victim need to be started
        settings.pop("workers", None)
    task = make_task(settings.pop("loader_workers", 0))
    if began:
        began.set()
    with (as_if_large if settings["checkpoint_every"] else nullcontext)(task) as task:
        return tiny.search(task, epochs=6, output=output, **settings)


def search_in_own_group(name, output, began):
    os.setsid()
    search(name, output, began)
