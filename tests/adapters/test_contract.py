"""The executor of a framework's loop under the clauses that every executor must meet."""

from contextlib import closing, contextmanager

import lightning.pytorch as pl
import pytest
import torch

import lrsearch
from lrsearch.execution.choice import open_executor
from tests.execution import contract
from tests.execution.stage import branches, finish, local, prepared
from tests.tiny import make_task

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning"),
]

_OF_THE_RUNNER = ("it_agrees_with_one_process", "training_returns_within_its_limit")
"""They ask for a runner's own task, and for branches that advance together."""


class Wrapped(pl.LightningModule):
    """A plain task's model as a module with the same `state_dict`."""

    def __init__(self, task):
        super().__init__()
        for name, layer in task.model.named_children():
            self.add_module(name, layer)
        self.kind, self.defaults = type(task.optimizer), task.optimizer.state_dict()

    def training_step(self, batch, batch_idx):
        return torch.nn.functional.cross_entropy(
            torch.nn.Sequential(*self.children())(batch[0]), batch[1]
        )

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        (optimizer := self.kind(self.parameters())).load_state_dict(self.defaults)
        return optimizer


@contextmanager
def opened(task=None, **settings):
    task = task or make_task()
    loaders = {
        name: getattr(task, name) for name in ("train_loader", "valid_loader", "test_loader")
    }
    with (
        prepared(lrsearch.from_lightning(Wrapped(task), **loaders), **settings) as run,
        closing(open_executor(run.job, run.batch_source)) as executor,
    ):
        yield executor


@pytest.mark.parametrize("name", [name for name in contract.CLAUSES if name not in _OF_THE_RUNNER])
def test_clause(name):
    contract.CLAUSES[name](contract.Subject(opened))


def test_it_agrees_with_the_runner():
    """Both seed each step alike, so a rung, a fork and all three kinds of weights must agree."""
    found = []  # the first rung is left out: only the runner validates it on a part of the data
    for executor_of in (local, opened):
        with executor_of(make_task(dropout=0.2), ema=0.9) as executor:
            numbers, exports = contract.two_rounds(executor)
            found.append(([each[:5] for each in numbers[3:]], exports))
    torch.testing.assert_close(*found, rtol=1e-5, atol=1e-6)


def test_training_returns_within_its_limit_and_always_gets_further():
    with opened() as executor:
        executor.place(branches(0.01, 0.1), None)
        calls = [executor.train(contract.epoch(1, 0, 1), 5) for _ in range(6)]
        assert [sum(at.step for at in each.values()) for each in calls] == [5, 10, 12, 17, 22, 24]
        assert [result.step for result in finish(executor, contract.epoch(1, 0, 1))] == [12, 12]
