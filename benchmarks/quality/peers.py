"""The methods that lrsearch is compared with. All of them pick by validation."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import optuna
import torch
from torch import nn
from torch.optim import Optimizer

from benchmarks.quality import plain
from benchmarks.quality.outcomes import Outcome, Stopwatch, cached
from benchmarks.quality.tasks import PROBLEMS, Problem

_REACH = 12
"""A sweep gives up this many doublings from a task's centre."""
_TRIALS, _TPE_RANGE = 32, 64


def _own(problem: Problem, model: nn.Module, rate: float, **values: float) -> Optimizer:
    """The task's optimizer. `values` are those of its space, and so may set the model's dropout."""
    optimizer = problem.new_optimizer(model, rate)
    (group,) = optimizer.param_groups
    for name, value in values.items():
        if name == "model.dropout":
            for layer in model.modules():
                if isinstance(layer, nn.Dropout):
                    layer.p = value
        elif name == "beta1":
            group["betas"] = (value, group["betas"][1])
        else:
            group[name] = value
    return optimizer


def _muon(problem: Problem, model: nn.Module, rate: float) -> Optimizer:
    from lrsearch.training.optimizers.muon import Muon, muon_groups

    settings = {} if problem.uses_sgd else problem.settings
    return Muon(muon_groups(model), lr=rate, fused=True, **settings)


def _prodigy(problem: Problem, model: nn.Module, rate: float) -> Optimizer:
    from prodigyopt import Prodigy

    shared = {k: v for k, v in problem.settings.items() if k in ("betas", "weight_decay")}
    return Prodigy(model.parameters(), lr=rate, safeguard_warmup=True, **shared)


def _schedule_free(problem: Problem, model: nn.Module, rate: float) -> Optimizer:
    import schedulefree

    kind = schedulefree.SGDScheduleFree if problem.uses_sgd else schedulefree.AdamWScheduleFree
    warm = round(plain.WARMUP * problem.steps)
    return kind(model.parameters(), lr=rate, warmup_steps=warm, **problem.settings)


_OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    "own": _own,
    "muon": _muon,
    "prodigy": _prodigy,
    "schedule-free": _schedule_free,
}


@functools.cache
def warm_up(task: str, optimizer: str) -> None:
    """Reading data, imports and the first calls of kernels are no part of a run's time."""
    problem = PROBLEMS[task]
    model = problem.new_model(0)
    _OPTIMIZERS[optimizer](problem, model, problem.centre)
    problem.batch_loss(model, next(iter(problem.splits().train))).backward()


@dataclass(frozen=True)
class Runs:
    """The plain runs of a task and seed. Each is a file in `folder`, so that methods share them."""

    task: str
    seed: int
    folder: Path

    @property
    def problem(self) -> Problem:
        return PROBLEMS[self.task]

    def get(self, rate: float, optimizer: str = "own", length: int = 1, **values: float) -> Outcome:
        """`length` is a multiple of the task's epochs."""
        chosen = {"lr": rate, **values}
        words = [optimizer, f"x{length}", *(f"{name}={v:.6g}" for name, v in chosen.items())]

        def measure() -> Outcome:
            warm_up(self.task, optimizer)
            problem, model = self.problem, self.problem.new_model(self.seed)
            watch = Stopwatch()
            built = _OPTIMIZERS[optimizer](problem, model, rate, **values)
            loop = plain.train_schedule_free if optimizer == "schedule-free" else plain.train
            valid_loss = loop(problem, model, built, length * problem.epochs)
            times = watch.read()
            test_loss = problem.test_loss(model) if math.isfinite(valid_loss) else math.inf
            return Outcome(valid_loss, test_loss, length, *times, chosen)

        return cached(self.folder / self.task / str(self.seed) / f"{'_'.join(words)}.json", measure)


def _best_of(tried: Sequence[Outcome]) -> Outcome:
    """The best run, charged with the cost of all."""
    totals = {
        name: sum(getattr(run, name) for run in tried)
        for name in ("cost", "seconds", "cpu_seconds")
    }
    return replace(min(tried, key=lambda run: run.valid_loss), **totals)


def sweep(run_at: Callable[[float], Outcome], centre: float, first: float) -> Outcome:
    """Try rates 2x apart, from `first` on, until the best has two worse ones on each side."""
    best = round(math.log2(first / centre))
    tried: dict[int, Outcome] = {}
    while untried := [
        power
        for power in (best, best + 1, best - 1, best + 2, best - 2)
        if power not in tried and abs(power) <= _REACH
    ]:
        tried[untried[0]] = run_at(centre * 2.0 ** untried[0])
        # Among runs that all diverged, the lowest rate leads the way out.
        best = min(tried, key=lambda power: (tried[power].valid_loss, power))
    return _best_of(list(tried.values()))


def oracle(runs: Runs) -> Outcome:
    return sweep(runs.get, runs.problem.centre, runs.problem.centre)


def longer_oracle(runs: Runs) -> Outcome:
    run_at = functools.partial(runs.get, length=2)
    return sweep(run_at, runs.problem.centre, oracle(runs).chosen["lr"])


def tuned_muon(runs: Runs) -> Outcome:
    """Muon takes AdamW's rates, so the oracle's is the place to begin unless that was SGD's."""
    run_at = functools.partial(runs.get, optimizer="muon")
    if runs.problem.uses_sgd:
        return sweep(run_at, 0.01, 0.01)
    return sweep(run_at, runs.problem.centre, oracle(runs).chosen["lr"])


def tpe(runs: Runs) -> Outcome:
    """Full runs, without pruning, over a wide range of rates and the task's space."""
    problem, tried = runs.problem, []

    def objective(trial: optuna.Trial) -> float:
        low, high = problem.centre / _TPE_RANGE, problem.centre * _TPE_RANGE
        rate = trial.suggest_float("lr", low, high, log=True)
        values = {name: trial.suggest_float(name, **own) for name, own in problem.space.items()}
        tried.append(runs.get(rate, **values))
        return tried[-1].valid_loss

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=runs.seed))
    study.optimize(objective, _TRIALS)
    return _best_of(tried)


def prodigy(runs: Runs) -> Outcome:
    return runs.get(1.0, "prodigy")


def schedule_free(runs: Runs, start: float) -> Outcome:
    return runs.get(runs.problem.centre * start, "schedule-free")


class _WithLoss(nn.Module):
    """torch-lr-finder knows no step function, so the model that it is given computes the loss."""

    def __init__(self, problem: Problem, model: nn.Module) -> None:
        super().__init__()
        self.problem, self.model = problem, model

    def forward(self, batch: Any) -> torch.Tensor:
        return self.problem.batch_loss(self.model, batch)


def range_test(runs: Runs) -> Outcome:
    """torch-lr-finder's sweep of 100 steps, then one run where its loss fell most steeply."""
    from torch_lr_finder import LRFinder
    from torch_lr_finder.lr_finder import TrainDataLoaderIter

    class WholeBatches(TrainDataLoaderIter):
        def inputs_labels_from_batch(self, batch: Any) -> Any:
            return batch, batch[1]

    warm_up(runs.task, "own")
    problem, model = runs.problem, runs.problem.new_model(runs.seed)
    watch = Stopwatch()
    optimizer = problem.new_optimizer(model, problem.centre / 1000)
    finder = LRFinder(_WithLoss(problem, model), optimizer, lambda loss, _: loss, device="cpu")
    batches = WholeBatches(problem.splits().train)
    finder.range_test(batches, end_lr=problem.centre * 100, num_iter=100)
    rates, losses = finder.history["lr"], finder.history["loss"]
    steepest = int(np.gradient(losses[10:-5]).argmin()) + 10  # the ends that its own plot cuts
    finding = Outcome(math.inf, math.inf, len(rates) / problem.steps, *watch.read())
    return _best_of([runs.get(float(rates[steepest])), finding])
