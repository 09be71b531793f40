"""An MLP that predicts the next character, with AdamW at a rate that never changes."""

import torch
from common import score, start
from torch import nn

rate, train, valid, test = start(5e-4, "text")
model = nn.Sequential(
    nn.Embedding(96, 16), nn.Flatten(), nn.Linear(96, 128), nn.Tanh(), nn.Linear(128, 96)
)
optimizer = torch.optim.AdamW(model.parameters(), rate, (0.9, 0.99), fused=True)


def loss(text):
    windows = text.unfold(1, 7, 5).flatten(0, 1)
    return nn.functional.cross_entropy(model(windows[:, :-1]), windows[:, -1])


for _ in range(4000):
    optimizer.zero_grad()
    loss(train[0][torch.randint(len(train[0]), (24,))]).backward()
    optimizer.step()
print("result", score(model, loss, valid), score(model, loss, test))
