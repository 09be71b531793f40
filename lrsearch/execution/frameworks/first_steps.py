"""A few steps of a framework's loop before the run, to time it and to tell its code apart."""

import math
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lrsearch.core.envelope import Ramp
from lrsearch.core.records import Branch, Values
from lrsearch.execution.frameworks.executor import FrameworkExecutor
from lrsearch.execution.frameworks.live_branch import LiveBranch
from lrsearch.execution.frameworks.scores import Evaluation
from lrsearch.training.checks import ValueTrials
from lrsearch.training.device import wait_for
from lrsearch.training.job import Job
from lrsearch.training.nested import is_equal, to_host
from lrsearch.training.optimizers import own_rates


@dataclass(frozen=True)
class LoopTrial:
    """`seconds` has the time for a batch in each step of the optimizer."""

    loss: float
    distance: float
    seconds: list[float]


@contextmanager
def _trial_branch(job: Job, values: Values) -> Iterator[LiveBranch]:
    """One at the task's own rate, without the study's callbacks, which may write files."""
    job = replace(job, task=replace(job.task, callbacks=()))
    values = {"lr": next(filter(None, own_rates(job.task.optimizer)))} | values
    with closing(FrameworkExecutor(job)) as executor:
        executor.place([Branch(0, None, values, ramp=Ramp(0, 1, 1.0, 1.0))], None)
        yield executor.replica(0)


def _advance(live: LiveBranch, updates: int) -> None:
    """A trial stops short of the hooks that end the run."""
    live.advance(min(updates * live.job.study.accumulate, live.job.clock.total - 1))


def _loss(live: LiveBranch) -> float:
    return live.loop.row.means().get("loss", math.nan)


def try_steps(job: Job, updates: int = 1) -> LoopTrial:
    """Train for so many steps of the optimizer."""
    size, seconds = job.study.accumulate, []
    with _trial_branch(job, {}) as live:
        for update in range(1, updates + 1):
            began = time.perf_counter()
            _advance(live, update)
            wait_for(job.runtime.device)
            seconds.append((time.perf_counter() - began) / size)
        start = dict(job.task.model.named_parameters())
        moves = [
            float((p.detach().cpu() - start[name].detach()).float().norm())
            for name, p in live.loop.model.named_parameters()
            if p.requires_grad and name in start
        ]
        return LoopTrial(_loss(live), math.hypot(*moves), seconds)


def loops_first_step(job: Job) -> dict[str, float]:
    found: dict[str, float] = {}
    with suppress(Exception):  # training itself will show the error
        trial = try_steps(job)
        found = {"the first step's loss": trial.loss, "the size of the first step": trial.distance}
    return {name: value for name, value in found.items() if math.isfinite(value)}


class LoopValueTrials(ValueTrials):
    """Tries searched values in the framework's loop, on its own data."""

    def _replica(self, values: Values) -> Any:
        with _trial_branch(self.job, values):
            return None

    def _train(self, values: Values, steps: int) -> tuple[list[list[Tensor]], bool]:
        with _trial_branch(self.job, values) as live:
            states = []
            for updates in (1, steps):
                _advance(live, updates)
                attributes = live.state.capture()["attributes"]
                states.append(to_host({n: v for n, v in attributes.items() if n[:1] != "("}))
            weights = live.evaluate(evaluation := Evaluation(wanted=lambda index: not index))
            losses = [_loss(live), *evaluation.batch_losses]
            return [[torch.tensor(losses)], list(weights.values())], not is_equal(*states)
