"""The judge of these tests: the loop that a user would write, and small tasks to give to both."""

from dataclasses import replace

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import lrsearch
from tests import tiny

TRAIN, VALID = tiny.batches(56, 16, 0), tiny.batches(40, 16, 1)
EPOCHS = 3


def make_task(**options):
    """That of `tiny`, with its validation data in two batches, which is much quicker."""
    task = tiny.make_task(**options)
    return replace(task, valid_loader=DataLoader(task.valid_loader.dataset, 100))


def network(*middle, outputs=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 6), *middle, nn.Tanh(), nn.Linear(6, outputs))


def sgd(model, lr=0.1):
    return torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)


def task_of(
    model=None, optimizer=None, loss=functional.cross_entropy, train=TRAIN, valid=VALID, **rest
):
    model = network() if model is None else model
    return lrsearch.Task(model, optimizer or sgd(model), loss, train, valid, **rest)


def loss_of(task, batch):
    if task.step:
        return task.step(task.model, batch)
    return task.loss(task.model(batch[0]), batch[1])


def train(task, epochs=EPOCHS, with_closure=False, after_epoch=lambda epoch: None):
    """Train the task's own objects, and give the model's weights."""
    for epoch in range(1, epochs + 1):
        for batch in task.train_loader:

            def closure(batch=batch):
                task.optimizer.zero_grad()
                (loss := loss_of(task, batch)).backward()
                return loss

            if not isinstance(task.optimizer, torch.optim.LBFGS):
                closure()
            task.optimizer.step(*[closure] * with_closure)
        after_epoch(epoch)
    return task.model.state_dict()


def unforked(task, **settings):
    """One branch at the task's own rate."""
    return tiny.greedy(task, **{"gammas": [1], "epochs": EPOCHS} | settings)


def with_losers(task, **settings):
    """The same lineage, but beside siblings that lose, so that it moves between replicas."""

    def own_rate(standings, context):
        return max(standings, key=lambda each: each.branch.gamma)

    return unforked(task, gammas=[0.1, 0.3, 1], selector=own_rate, **settings)


def assert_trains_alike(make, **loop):
    """`make` gives a new task each time. The search must also leave its task untrained."""
    task = make()
    before = {name: value.clone() for name, value in task.model.state_dict().items()}
    result = with_losers(task)
    assert tiny.same_weights(task.model.state_dict(), before)
    assert all(parameter.grad is None for parameter in task.model.parameters())
    torch.testing.assert_close(
        result.state_dict("latest"), dict(train(task, **loop)), rtol=0, atol=0
    )
    return result


def last(result, column="valid_loss"):
    return result.history[column].iloc[-1]
