"""A convolutional net with BatchNorm on MNIST-1D, with SGD and a cosine that steps each epoch."""

import torch
from common import batches, score, start
from torch import nn

rate, train, valid, test = start(0.5, "signals")
model = nn.Sequential(
    *(nn.Conv1d(1, 12, 5, 2), nn.BatchNorm1d(12), nn.ReLU()),
    *(nn.Conv1d(12, 12, 3, 2), nn.BatchNorm1d(12), nn.ReLU()),
    *(nn.Flatten(), nn.Linear(96, 10)),
)
optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9, weight_decay=5e-4)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)


def loss(signals, labels):
    return nn.functional.cross_entropy(model(signals[:, None]), labels)


for _ in range(12):
    for batch in batches(train, 64):
        optimizer.zero_grad()
        loss(*batch).backward()
        optimizer.step()
    scheduler.step()
print("result", score(model, loss, valid), score(model, loss, test))
