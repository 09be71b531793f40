"""A task whose training loader claims 2,001 batches and has 60. The run stopped after an epoch."""

import torch

import lrsearch

BATCHES = [(x, x.sum(1, keepdim=True)) for x in torch.linspace(-1, 1, 240).reshape(60, 2, 2)]


class Stream:
    def __len__(self):
        return 2001

    def __iter__(self):
        return iter(BATCHES)


def make_task():
    model = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    return lrsearch.Task(model, optimizer, torch.nn.MSELoss(), Stream(), BATCHES[:4])
