"""LBFGS, which calls `torch.autograd.backward` many times in a step."""

import sys

import torch

torch.manual_seed(0)
x = torch.linspace(-2, 2, 64)[:, None]
model = torch.nn.Sequential(torch.nn.Linear(1, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
optimizer = torch.optim.LBFGS(model.parameters(), float(sys.argv[1]), max_iter=3, history_size=3)


def closure():
    optimizer.zero_grad()
    loss = (model(x) - x.mul(3).sin()).square().mean()
    torch.autograd.backward([loss])
    return loss


for _ in range(60):
    print("loss", optimizer.step(closure).item())
