"""A regression on California housing under OneCycle, which warms up for 30% of the run."""

import torch
from common import batches, score, start
from torch import nn

rate, train, valid, test = start(3e-4, "housing")
model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, 3000)


def loss(features, price):
    return nn.functional.mse_loss(model(features)[:, 0], price)


for _ in range(15):
    for batch in batches(train, 64):
        optimizer.zero_grad()
        loss(*batch).backward()
        optimizer.step()
        scheduler.step()
print("result", score(model, loss, valid), score(model, loss, test))
