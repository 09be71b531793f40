"""How long a round and a whole search take with no, one and two workers.

python -m benchmarks.scaling [--device cuda]
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lrsearch

GAMMAS, ROUNDS, STEPS, BATCH = (0.5, 0.8, 1.25, 2), 4, 100, 128


def make_task() -> lrsearch.Task:
    x = torch.randn(BATCH * (STEPS + 10), 256)
    y = (x @ torch.randn(256, 10)).argmax(1)
    train, valid = (
        DataLoader(TensorDataset(x[rows], y[rows]), BATCH, shuffle=rows.start == 0)
        for rows in (slice(0, BATCH * STEPS), slice(BATCH * STEPS, None))
    )
    layers = [nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)]
    model = nn.Sequential(*layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.003, momentum=0.9)
    return lrsearch.Task(model, optimizer, nn.CrossEntropyLoss(), train, valid)


def measure(folder: Path, workers: int | None, device: str) -> tuple[float, float]:
    """The seconds of the median round after the first, and of the run with its workers' start."""
    search = {"strategy": "greedy", "gammas": GAMMAS, "pruner": "none", "epochs": ROUNDS}
    where = {"device": device, "workers": workers, "threads": 1, "stack": False}
    if device == "cuda" and workers:
        where["devices"] = [f"cuda:{n % torch.cuda.device_count()}" for n in range(workers)]
    began = time.perf_counter()
    result = lrsearch.search(task=make_task, output=folder, quiet=True, **search, **where)
    total = time.perf_counter() - began
    return statistics.median(result.rounds.seconds[1:]), total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    print("| workers | a round | the whole run |\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory(prefix="lrsearch-scaling-") as scratch:
        for workers in (None, 1, 2):
            round, total = measure(Path(scratch, str(workers)), workers, device)
            print(f"| {workers or 'none'} | {round:.2f} s | {total:.1f} s |")


if __name__ == "__main__":
    main()
