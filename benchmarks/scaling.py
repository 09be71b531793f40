"""A model of a round's time and traffic on many workers, and real runs to check it against.

python -m benchmarks.scaling [--device cuda]    # predicted beside measured, 1 and 2 workers
"""

import argparse
import logging
import math
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lrsearch
from lrsearch.execution.packing import pack, unpack
from lrsearch.store.reader import StoredRun

GAMMAS, ROUNDS, STEPS, BATCH = (0.5, 0.8, 1.25, 2), 4, 100, 128
SLICE_SECONDS = 0.25


@dataclass(frozen=True)
class Workload:
    """One round without pruning. Times are in seconds and sizes in bytes.

    Attributes:
        branch: Training and validating one branch on one device.
        snapshot: Weights and optimizer state. The export of a new best is as large.
        bandwidth: Bytes per second through the main process.
        request: What one request to one worker costs the main process.
    """

    branches: int
    branch: float
    snapshot: float
    bandwidth: float
    request: float = 0.001


def spread(load: Workload, workers: int) -> tuple[float, float]:
    """Seconds and bytes per round, with whole branches on each worker."""
    busy = min(load.branches, workers)
    training = math.ceil(load.branches / workers) * load.branch
    traffic = (busy + 2) * load.snapshot  # the parent goes out; the winner and the best come back
    requests = busy * training / SLICE_SECONDS
    return training + requests * load.request + traffic / load.bandwidth, traffic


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


class _TrafficLog(logging.Handler):
    """The pool logs its `Traffic` when it closes."""

    bytes = 0

    def emit(self, record: logging.LogRecord) -> None:
        for argument in record.args or ():
            self.bytes += getattr(argument, "sent", 0) + getattr(argument, "received", 0)


@dataclass(frozen=True)
class Measured:
    """The median round but the first, the mean traffic of a round, and the whole run's time."""

    round: float
    traffic: float
    total: float
    run: StoredRun


def measure(folder: Path, workers: int | None, device: str) -> Measured:
    logger, traffic = logging.getLogger("lrsearch.execution.pool"), _TrafficLog()
    logger.setLevel(logging.DEBUG)
    logger.addHandler(traffic)
    search = {"strategy": "greedy", "gammas": GAMMAS, "pruner": "none", "epochs": ROUNDS}
    where = {"device": device, "workers": workers, "threads": 1, "stack": False}
    if device == "cuda" and workers:
        where["devices"] = [f"cuda:{n % torch.cuda.device_count()}" for n in range(workers)]
    began = time.perf_counter()
    lrsearch.search(task=make_task, output=folder, quiet=True, **search, **where)
    total, run = time.perf_counter() - began, StoredRun.read(folder)
    logger.removeHandler(traffic)
    seconds = statistics.median(round.seconds for round in run.rounds[1:])
    return Measured(seconds, traffic.bytes / ROUNDS, total, run)


def calibrated(alone: Measured) -> Workload:
    """The model's inputs, from a run in one process. Nothing is fitted to runs with workers."""
    snapshot, began = alone.run.latest(), time.perf_counter()
    for _ in range(10):
        unpack(packed := pack(snapshot))
    bandwidth = 10 * len(packed) / (time.perf_counter() - began)
    branch = alone.round / len(GAMMAS)
    return Workload(len(GAMMAS), branch, len(packed), bandwidth)


def comparison(device: str) -> str:
    rows = [["workers", "round, predicted", "measured", "traffic, predicted", "measured"]]
    rows[0] += ["speed-up", "whole run"]
    with tempfile.TemporaryDirectory(prefix="lrsearch-scaling-") as scratch:
        alone = measure(Path(scratch, "alone"), None, device)
        load = calibrated(alone)
        runs = {n: measure(Path(scratch, str(n)), n, device) for n in (1, 2)}
    rows.append(["none", "", f"{alone.round:.2f} s", "", "", "", f"{alone.total:.1f} s"])
    for workers, run in runs.items():
        seconds, traffic = spread(load, workers)
        traffic -= workers * load.snapshot / ROUNDS  # the first round has no parent to send
        cells = [f"{seconds:.2f} s", f"{run.round:.2f} s", _size(traffic), _size(run.traffic)]
        gain = f"{runs[1].round / run.round:.2f}x"
        rows.append([str(workers), *cells, gain, f"{run.total:.1f} s"])
    return _table(rows)


def _size(count: float) -> str:
    return f"{count / 1e6:,.1f} MB"


def _table(rows: list[list[str]]) -> str:
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    print(comparison(parser.parse_args().device))


if __name__ == "__main__":
    main()
