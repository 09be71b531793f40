"""A task whose data involves no random numbers, so that it is the same everywhere."""

import torch

import lrsearch


def make_task(width=3):
    x = torch.linspace(-1, 1, 192).reshape(2, 96).T.reshape(12, 8, 2)
    batches = [(each, each.sum(1, keepdim=True).sin()) for each in x]
    model = torch.nn.Sequential(
        torch.nn.Linear(2, width), torch.nn.Tanh(), torch.nn.Linear(width, 1)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    return lrsearch.Task(model, optimizer, torch.nn.MSELoss(), batches, batches[::3])
