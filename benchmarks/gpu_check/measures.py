"""Time and peak memory of searches, beside a plain mixed-precision loop."""

import gc
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

import lrsearch
from tests.devices.limits import memory_limited_to

_TIGHT = 1.125
"""A search should finish in this much of a plain loop's memory: 4.5 parameter sizes to its 4."""


class Row(NamedTuple):
    what: str
    result: str
    ratio: str = ""


class Usage(NamedTuple):
    """`runs` is the number of training steps, in plain loops. `reserved` includes cached blocks."""

    seconds: float
    peak: int
    reserved: int
    runs: float


def plain_loop(task: lrsearch.Task, epochs: int) -> float:
    """A well-tuned loop, in the precision that `auto` takes. It validates but saves nothing."""
    major, _ = torch.cuda.get_device_capability()
    dtype = torch.bfloat16 if major >= 8 else torch.float16
    model = task.model.to("cuda", memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), task.optimizer.defaults["lr"], fused=True)
    scaler = torch.amp.GradScaler(enabled=major == 7)

    def loss_of(batch: Any) -> torch.Tensor:
        x, y = (each.pin_memory().to("cuda", non_blocking=True) for each in batch)
        with torch.autocast("cuda", dtype, enabled=major >= 7):
            return task.loss(model(x), y)

    for _ in range(epochs):
        model.train()
        for batch in task.train_loader:
            scaler.scale(loss_of(batch)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        model.eval()
        with torch.no_grad():
            torch.stack(list(map(loss_of, task.valid_loader))).mean().item()
    return 1.0


def search(task: lrsearch.Task, epochs: int, **settings: Any) -> float:
    with tempfile.TemporaryDirectory() as folder:
        result = lrsearch.search(task=task, epochs=epochs, output=folder, quiet=True, **settings)
        return result.summary["cost_runs"]


def usage_of(train: Callable[..., float], task: lrsearch.Task, epochs: int, **more: Any) -> Usage:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    began = time.perf_counter()
    runs = train(task, epochs, **more)
    torch.cuda.synchronize()
    peaks = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    return Usage(time.perf_counter() - began, *peaks, runs)


def measure(name: str, make: Callable[[], lrsearch.Task], epochs: int) -> Iterator[Row]:
    """A failure is a row like any other, so that one run shows all that is wrong."""
    try:
        search(make(), 1, strategy="fixed")  # these load kernels and modules
        plain_loop(make(), 1)
        plain = usage_of(plain_loop, make(), epochs)
    except Exception as error:
        yield _failure(name, error)
        return
    yield Row(f"{name}, plain loop: time", f"{plain.seconds:.1f} s")
    yield Row(f"{name}, plain loop: peak memory", f"{plain.peak / 2**20:.1f} MiB")
    cases = {
        "one branch": ({"strategy": "fixed"}, None),
        "default search": ({}, None),
        f"default search in {_TIGHT}x the memory": ({}, int(_TIGHT * plain.reserved)),
    }
    for case, (settings, limit) in cases.items():
        try:
            with memory_limited_to(limit):
                own = usage_of(search, make(), epochs, **settings)
        except Exception as error:
            yield _failure(f"{name}, {case}", error)
            continue
        took = f"{own.seconds:.1f} s for the steps of {own.runs:.1f} runs"
        yield Row(f"{name}, {case}: time", took, f"{own.seconds / plain.seconds:.2f}x")
        peak = f"{own.peak / 2**20:.1f} MiB"
        yield Row(f"{name}, {case}: peak memory", peak, f"{own.peak / plain.peak:.2f}x")


def _failure(what: str, error: Exception) -> Row:
    traceback.print_exception(error)
    return Row(what, f"FAILED: {type(error).__name__}")
