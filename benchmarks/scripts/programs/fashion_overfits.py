"""An MLP on 2,000 images, which overfits. Its result is its last weights."""

import torch
from common import batches, score, start
from torch import nn

rate, train, valid, test = start(1e-3, "fashion")
train = [column[:2000] for column in train]
model = nn.Sequential(nn.Linear(196, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)


def loss(images, labels):
    return nn.functional.cross_entropy(model(images), labels)


for _ in range(50):
    for batch in batches(train, 50):
        optimizer.zero_grad()
        loss(*batch).backward()
        optimizer.step()
    print("val loss", score(model, loss, valid))
print("result", score(model, loss, valid), score(model, loss, test))
