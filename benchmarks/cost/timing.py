"""CPU time, bytes written and samples validated, each beside a plain loop's."""

import time
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import psutil
import torch
from torch import nn

import lrsearch
from benchmarks.cost.workloads import make_task, plain_loop, searched
from lrsearch.engine.rounds import RoundPlayer
from lrsearch.store import files


def cpu_seconds(action: Callable[[], Any]) -> float:
    """Those of all threads, so that writing in the background counts."""
    began = time.process_time()
    action()
    return time.process_time() - began


def search(task: lrsearch.Task, epochs: int, **settings: Any) -> dict[str, Any]:
    with searched(task, epochs, device="cpu", **settings) as result:
        return result.summary


def warm_up() -> None:
    """The first run of a process also pays for imports."""
    search(make_task(8), 2)


def large_model() -> dict[str, float]:
    """25 M parameters, for 4 epochs of 10 steps."""
    warm_up()
    tasks, process = [make_task(2040), make_task(2040)], psutil.Process()
    plain = cpu_seconds(lambda: plain_loop(tasks.pop(), 4))
    before = process.io_counters().write_chars
    seconds = cpu_seconds(lambda: search(tasks.pop(), 4))
    return {
        "25 M parameters: CPU time over a plain loop's": seconds / plain,
        "25 M parameters: GB written": (process.io_counters().write_chars - before) / 1e9,
    }


def checkpoints() -> dict[str, float]:
    """6 M parameters for about two minutes: the time to take checkpoints, and to write them."""
    spent: list[float] = []

    def timed(owner: Any, name: str) -> Any:
        function = getattr(owner, name)

        def wrapper(*arguments: Any) -> Any:
            began = time.thread_time()
            try:
                return function(*arguments)
            finally:
                spent.append(time.thread_time() - began)

        return patch.object(owner, name, wrapper)

    warm_up()
    task = make_task(1000, train=50)
    with timed(files, "write_atomically"), timed(RoundPlayer, "_checkpoint"):
        seconds = cpu_seconds(lambda: search(task, 40))
    return {
        "checkpoints: length of the run in CPU seconds": seconds,
        "checkpoints: their share of it in percent": 100 * sum(spent) / seconds,
    }


def validation() -> dict[str, float]:
    """Twice as much validation data as training data."""
    figures = {}
    for epochs in (4, 16):
        task, count = make_task(16, train=40, valid=80), [0]

        def note(module: nn.Module, *_: Any, count: list[int] = count) -> None:
            count[0] += isinstance(module, nn.Sequential) and not module.training

        with torch.nn.modules.module.register_module_forward_hook(note):
            search(task, epochs)
        figures[f"validated over a plain loop's, {epochs} epochs"] = count[0] / (80 * epochs)
    return figures


def many_epochs() -> dict[str, float]:
    warm_up()

    def cost(epochs: int) -> tuple[float, float]:
        began, summary = time.process_time(), search(make_task(8, train=2, valid=1), epochs)
        return time.process_time() - began, summary["cost_epochs"]

    before, long, after = cost(300), cost(3000), cost(300)  # the machine's speed may drift
    return {
        "3,000 epochs over 300: CPU time": 2 * long[0] / (before[0] + after[0]),
        "3,000 epochs over 300: steps that the search took": long[1] / before[1],
    }


def one_step() -> dict[str, float]:
    """The quickstart's model and batch size. Two lengths are timed, so that set-up cancels."""

    def task(steps: int) -> lrsearch.Task:
        torch.manual_seed(0)
        model = nn.Sequential(*quickstart_layers())
        batches = [(torch.randn(64, 64), torch.randint(10, (64,)))] * steps
        optimizer = torch.optim.AdamW(model.parameters())
        return lrsearch.Task(model, optimizer, nn.CrossEntropyLoss(), batches, batches[:1])

    def per_step(train: Callable[[lrsearch.Task], Any]) -> float:
        short, long = (cpu_seconds(lambda n=n: train(task(n))) for n in (200, 2200))  # type: ignore[misc]
        return (long - short) / 2000

    warm_up()
    pairs = [
        (per_step(lambda t: search(t, 1, strategy="fixed")), per_step(lambda t: plain_loop(t, 1)))
        for _ in range(3)
    ]
    ours, plain = map(min, zip(*pairs, strict=True))
    return {"one step over a plain loop's": ours / plain}


def quickstart_layers() -> list[nn.Module]:
    return [nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)]
