"""The tiny task, for tests that run many searches."""

from dataclasses import replace

from torch.utils.data import DataLoader

from tests import tiny


def make_task(**options):
    """Its validation data comes in two batches, which takes a third off a search."""
    task = tiny.make_task(**options)
    return replace(task, valid_loader=DataLoader(task.valid_loader.dataset, 80))
