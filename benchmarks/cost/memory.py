"""Memory in parameter bytes. The device is the test suite's pretend GPU, which counts tensors."""

import gc
import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch

import lrsearch
from benchmarks.cost.workloads import make_task, parameter_bytes, plain_loop, searched
from lrsearch.core.errors import RunError
from lrsearch.training import replica
from lrsearch.training.nested import tensors_in
from tests.devices.pretend import pretend_gpu

WIDTH, EPOCHS = 256, 4


def small_task(lr: float = 1e-3) -> lrsearch.Task:
    """Its batches are tiny, so that activations hardly count."""
    return make_task(WIDTH, size=4, lr=lr)


def on_device(task: Any = None, room: float = 1000, **settings: Any) -> tuple[float, Any]:
    """The peak of a search on a device with so much room, and what the search came to."""
    size = parameter_bytes(small_task())
    gc.collect()
    search = searched(task or small_task(), EPOCHS, precision="fp32", **settings)
    with pretend_gpu(int(room * size)) as gpu, search as result:
        weights = {name: tensor.cpu() for name, tensor in result.state_dict().items()}
        return gpu.peak / size, (result.history.to_csv(), weights)


def device() -> dict[str, float]:
    size = parameter_bytes(small_task())
    with pretend_gpu() as gpu:
        plain_loop(small_task(), 1, "cuda")
    peak, (history, weights) = on_device()
    least = math.inf
    for room in (4.5, 4.1):
        try:
            _, (own_history, own) = on_device(room=room)
        except RunError:
            break
        if own_history != history or not all(torch.equal(own[n], weights[n]) for n in weights):
            raise AssertionError(f"With room for {room} times the parameters, the result differs.")
        least = room
    variants: dict[str, Any] = {
        "max_live": 1,
        "space": {"task.lr": {"choices": [5e-4, 1e-3, 2e-3]}},
    }
    return {
        "device: a plain loop's peak": gpu.peak / size,
        "device: least room with the same result": least,
        "device: peak with room to spare": peak,
        "device: peak under optimizer: auto": on_device(replace(small_task(), optimizer="auto"))[0],
        "device: peak with one branch at a time": on_device(max_live=1)[0],
        "device: the same with three variants": on_device(small_task, **variants)[0],
    }


@contextmanager
def counting_host_copies() -> Iterator[list[int]]:
    """The bytes alive after each copy that a replica makes to the host."""
    alive: weakref.WeakSet[Any] = weakref.WeakSet()
    totals, to_host = [0], replica.to_host

    def counted(tree: Any) -> Any:
        copy = to_host(tree)
        alive.update(tensor.untyped_storage() for tensor in tensors_in(copy))
        totals.append(sum(storage.nbytes() for storage in list(alive)))
        return copy

    with patch.object(replica, "to_host", counted):
        yield totals


def host() -> dict[str, float]:
    """With a checkpoint after every epoch, which is when most snapshots exist at once."""
    figures = {}
    cases: dict[str, tuple[lrsearch.Task, dict[str, Any]]] = {
        "AdamW": (small_task(), {}),
        "optimizer: auto": (replace(small_task(), optimizer="auto"), {}),
        "7 branches": (small_task(), {"gammas": [0.2, 0.4, 0.7, 1, 1.5, 2, 3], "budget": 8}),
    }
    for name, (task, settings) in cases.items():
        search = searched(task, 12, device="cpu", checkpoint_every=0, **settings)
        with counting_host_copies() as totals, search:
            peak = max(totals) / parameter_bytes(task)
        figures[f"host: snapshots and kept weights, {name}"] = peak
    return figures
