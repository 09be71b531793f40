"""The smallest searches, for tests whose subject is the folder."""

from dataclasses import replace

from tests import tiny


def make_task(**keys):
    """Three training batches, and one of validation."""
    loaders = {"train_loader": tiny.batches(96, 32, 0), "valid_loader": tiny.batches(64, 64, 1)}
    return replace(tiny.make_task(**keys), **loaders)


def greedy(task=None, **settings):
    return tiny.greedy(task or make_task(), **{"gammas": [1, 2]} | settings)
