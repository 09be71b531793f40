"""CPU time, bytes written and samples validated, each beside a plain loop's."""

import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

import lrsearch
from benchmarks.cost.workloads import make_task, plain_loop, searched
from lrsearch.config.source import StudySource
from lrsearch.core.records import Branch, TrainRequest
from lrsearch.engine.setup import SetupRequest, TaskSetup, open_task
from lrsearch.execution.local import LocalExecutor
from lrsearch.store import files
from lrsearch.training.state.copying import copy_task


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
    written, write = [], files.write_atomically

    def counted(path: Path, content: Any) -> int:
        checksum = write(path, content)
        written.append(path.stat().st_size)
        return checksum

    before = cpu_seconds(partial(plain_loop, make_task(2040), 4))
    with patch.object(files, "write_atomically", counted):
        seconds = cpu_seconds(partial(search, make_task(2040), 4))
    plain = (before + cpu_seconds(partial(plain_loop, make_task(2040), 4))) / 2
    return {
        "25 M parameters: CPU time over a plain loop's": seconds / plain,
        "25 M parameters: GB written": sum(written) / 1e9,
    }


def checkpoints() -> dict[str, float]:
    """6 M parameters for 400 steps: the time to copy and write snapshots and best weights."""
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
    task = make_task(1000, train=25)
    with ExitStack() as stack:
        stack.enter_context(timed(files, "write_atomically"))
        for name in ("snapshot", "finalize", "export"):
            stack.enter_context(timed(LocalExecutor, name))
        seconds = cpu_seconds(lambda: search(task, 16))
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

    before, long, after = cost(100), cost(1000), cost(100)  # the machine's speed may drift
    return {
        "1,000 epochs over 100: CPU time": 2 * long[0] / (before[0] + after[0]),
        "1,000 epochs over 100: steps that the search took": long[1] / before[1],
    }


def one_step() -> dict[str, float]:
    """The quickstart's model and batches. The two take turns, since a machine's speed drifts."""
    study = {"epochs": 1000, "data": {"name": "digits", "batch_size": 64}, "model": "mlp"}
    study["optimizer"] = {"name": "adamw", "lr": 1e-3}
    figures = {}
    for label, settings in (("", {"train_metrics": []}), (", with training accuracy", {})):
        source = StudySource(study | settings | {"device": "cpu"}, Path.cwd())
        with (
            open_task(SetupRequest.of(source)) as run,
            closing(LocalExecutor(run.job, run.batch_source)) as executor,
        ):
            executor.place([Branch(0, None, {"lr": 1e-3})], None)
            figures[f"one step over a plain loop's{label}"] = _step_ratio(run, executor)
    return figures


def _step_ratio(run: TaskSetup, executor: LocalExecutor) -> float:
    task, steps = copy_task(run.job.task), run.job.clock.steps_per_epoch

    def plain() -> None:
        for inputs, targets, *_ in task.train_loader:
            task.optimizer.zero_grad()
            task.loss(task.model(inputs), targets).backward()
            task.optimizer.step()

    ratios = []
    for epoch in range(1, 41):
        train = partial(executor.train, TrainRequest((0,), epoch * steps), steps)
        ratios.append(cpu_seconds(train) / cpu_seconds(plain))
    return statistics.median(ratios)
