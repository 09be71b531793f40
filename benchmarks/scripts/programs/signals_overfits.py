"""An MLP on 4,000 signals, which overfits under a linear decay. It keeps its best weights."""

import torch
from common import batches, score, start
from torch import nn

rate, train, valid, test = start(0.03, "signals")
train = [column[:4000] for column in train]
model = nn.Sequential(
    nn.Linear(40, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
)
optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(0, 1 - step / 2400))


def loss(signals, labels):
    return nn.functional.cross_entropy(model(signals), labels)


scores = []
for _ in range(30):
    for batch in batches(train, 50):
        optimizer.zero_grad()
        loss(*batch).backward()
        optimizer.step()
        scheduler.step()
    scores.append((score(model, loss, valid), score(model, loss, test)))
    print("val loss", scores[-1][0])
print("result", *min(scores))
