"""An optimizer around another, made anew in each epoch; errors in steps; checkpointed layers."""

import sys

import torch
from torch.utils.checkpoint import checkpoint


class Wrapper(torch.optim.Optimizer):
    """Its own group has a rate that does nothing."""

    def __init__(self, parameters, rate):
        super().__init__(parameters, {"lr": rate})
        self.inner, self.fails = torch.optim.Adam(parameters, rate), False

    def step(self):
        if self.fails:
            raise RuntimeError("a fault that the script knows")
        self.inner.step()


torch.manual_seed(0)
first, second = torch.nn.Linear(8, 16), torch.nn.Linear(16, 1)
for _ in range(6):
    optimizer = Wrapper([*first.parameters(), *second.parameters()], float(sys.argv[1]))
    for step in range(10):
        x = torch.randn(16, 8)
        loss = (checkpoint(second, first(x).relu(), use_reentrant=True) - x[:, :1]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.fails = step == 4
        try:
            optimizer.step()
        except BaseException:
            optimizer.fails = False
            optimizer.step()
        print("loss", loss.item())
