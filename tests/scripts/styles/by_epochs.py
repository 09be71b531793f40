"""A DataLoader with workers, a scheduler for each epoch, and a new working folder for each run."""

import argparse
import os
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("rate", type=float)
    parser.add_argument("--workers", default="fork")
    arguments = parser.parse_args()
    folder = Path("outputs", str(time.time_ns()))
    folder.mkdir(parents=True)
    os.chdir(folder)
    torch.manual_seed(0)
    x = torch.randn(192, 8)
    rows = TensorDataset(x, (x[:, 0] * x[:, 1] > 0).long())
    workers = {"multiprocessing_context": arguments.workers, "persistent_workers": True}
    loader = DataLoader(
        rows, 16, shuffle=True, num_workers=1, worker_init_fn=torch.manual_seed, **workers
    )
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
    optimizer = torch.optim.SGD(model.parameters(), arguments.rate, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)
    for epoch in range(5):
        for inputs, targets in loader:
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(inputs), targets)
            loss.backward()
            optimizer.step()
            print("loss", loss.item())
        scheduler.step()
        torch.save(model.state_dict(), f"epoch-{epoch}.pt")


if __name__ == "__main__":
    main()
