"""A transformer on characters. It sets its rate by hand: a warm-up, then a cosine to a tenth."""

import math

import torch
from common import score, start
from torch import nn

rate, train, valid, test = start(6e-4, "text")
steps, warm_up, width = 2000, 100, 32


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.letters, self.places = nn.Embedding(96, width), nn.Parameter(torch.zeros(16, width))
        self.block = nn.TransformerEncoderLayer(width, 2, 96, 0, batch_first=True, norm_first=True)
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 96))
        self.mask = nn.Transformer.generate_square_subsequent_mask(16)

    def forward(self, text):
        return self.head(self.block(self.letters(text) + self.places, self.mask, is_causal=True))


def loss(text):
    return nn.functional.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())


model = Transformer()
optimizer = torch.optim.AdamW(model.parameters(), rate, (0.9, 0.95), weight_decay=0.1, fused=True)
for step in range(steps):
    cosine = (1 + math.cos(math.pi * max(0, step - warm_up) / (steps - warm_up))) / 2
    for group in optimizer.param_groups:
        group["lr"] = rate * min(1, (step + 1) / warm_up) * (0.1 + 0.9 * cosine)
    if step % 500 == 0:
        print("val loss", score(model, loss, valid))
    loss(train[0][torch.randint(len(train[0]), (12,))]).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
print("result", score(model, loss, valid), score(model, loss, test))
