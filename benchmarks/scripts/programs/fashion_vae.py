"""A variational autoencoder with Adam, whose rate falls by 0.7 after each epoch."""

import torch
from common import batches, score, start
from torch import nn

rate, train, valid, test = start(1e-3, "fashion")
encoder = nn.Sequential(nn.Linear(196, 96), nn.ReLU(), nn.Linear(96, 16))
decoder = nn.Sequential(nn.Linear(8, 96), nn.ReLU(), nn.Linear(96, 196))
model = nn.ModuleList([encoder, decoder])
optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)


def loss(images, _):
    mean, log_variance = encoder(images).chunk(2, 1)
    drawn = mean + torch.randn_like(mean) * (log_variance / 2).exp()
    divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum() / 2
    return ((decoder(drawn) - images).square().sum() + divergence) / len(images)


for _ in range(3):
    for batch in batches(train, 64):
        optimizer.zero_grad()
        loss(*batch).backward()
        optimizer.step()
    scheduler.step()
print("result", score(model, loss, valid), score(model, loss, test))
