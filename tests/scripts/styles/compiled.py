"""A whole step that is compiled, with a rate that is a tensor, under OneCycle."""

import sys

import torch

rate = float(sys.argv[1])
torch.manual_seed(0)
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.Adam(model.parameters(), torch.tensor(rate))
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, 60, cycle_momentum=False)


@torch.compile(backend="eager")
def step(x):
    loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


for _ in range(60):
    print("loss", step(torch.randn(16, 8)).item())
    scheduler.step()
