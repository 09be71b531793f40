"""An MLP on Fashion-MNIST, with SGD at a rate that never changes."""

import torch
from common import batches, score, start
from torch import nn

rate, train, valid, test = start(0.003, "fashion")
model = nn.Sequential(
    nn.Linear(196, 96), nn.ReLU(), nn.Linear(96, 96), nn.ReLU(), nn.Linear(96, 10)
)
optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9)


def loss(images, labels):
    return nn.functional.cross_entropy(model(images), labels)


for _ in range(4):
    for batch in batches(train, 64):
        optimizer.zero_grad()
        loss(*batch).backward()
        optimizer.step()
    print("val loss", score(model, loss, valid))
print("result", score(model, loss, valid), score(model, loss, test))
