"""The default search and its peers. All keep their best checkpoint, and pick by validation."""

import functools
import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import optuna
import torch
from torch import nn

import lrsearch
from benchmarks.quality.tasks import Problem

UNIT = "one run"
GRID = [2.0**power for power in range(-6, 7)]
DECAY = {"name": "linear", "warmup": 0.05}


@dataclass(frozen=True)
class Trained:
    model: nn.Module | None
    valid_loss: float
    cost: float


@dataclass(frozen=True)
class Method:
    """A method that does not `use_start` is given the oracle's range of rates, or needs none."""

    train: Callable[[Problem, int, float], Trained]
    uses_start: bool = True


def _search(problem: Problem, task: lrsearch.Task, seed: int, **settings: Any) -> Trained:
    with tempfile.TemporaryDirectory() as folder:
        common = {"epochs": problem.epochs, "seed": seed, "checkpoint_every": 60}
        common |= {"fused": True, "channels_last": False, "stack": False}  # alike for all methods
        try:
            result = lrsearch.search(task=task, output=folder, quiet=True, **common, **settings)
        except lrsearch.RunError:  # it diverged; whatever it had validated before still counts
            result = lrsearch.load(folder, task=task)
        if (best := result.summary["best_value"]) is None:
            return Trained(None, math.inf, result.summary["cost_runs"])
        return Trained(result.model, best, result.summary["cost_runs"])


def _one_run(problem: Problem, task: lrsearch.Task, seed: int, **settings: Any) -> Trained:
    """Linear decay, with the same weight averaging that the default search has."""
    fixed = {"strategy": "fixed", "envelope": DECAY, "score": "mean", "horizon": problem.epochs}
    return _search(problem, task, seed, **fixed | settings)


def searching(**settings: Any) -> Method:
    return Method(lambda p, seed, rate: _search(p, p.at_rate(seed, rate), seed, **settings))


def single(problem: Problem, seed: int, rate: float) -> Trained:
    return _one_run(problem, problem.at_rate(seed, rate), seed)


def oracle(problem: Problem, seed: int, _: float) -> Trained:
    runs = [single(problem, seed, problem.centre * factor) for factor in GRID]
    return replace(min(runs, key=lambda run: run.valid_loss), cost=len(GRID))


class _Reporter(lrsearch.Callback):
    def __init__(self, is_over: Callable[[int, float], bool]) -> None:
        self._is_over = is_over

    def on_epoch_end(self, state: Any) -> None:
        if self._is_over(state.epoch, state.scores.get("valid_loss", math.inf)):
            state.stop()


def tpe(problem: Problem, seed: int, _: float, budget: float) -> Trained:
    """Trials in turn until the budget is spent, each pruned by successive halving over epochs."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=4)
    pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=3)
    study = optuna.create_study(sampler=sampler, pruner=pruner)
    runs: list[Trained] = []
    while (left := (budget - sum(run.cost for run in runs)) * problem.epochs) >= 0.999:
        trial = study.ask()
        rate = problem.centre * trial.suggest_float("rate", GRID[0], GRID[-1], log=True)

        def is_over(epoch: int, loss: float, trial: Any = trial, left: float = left) -> bool:
            trial.report(loss, epoch)
            return trial.should_prune() or epoch + 0.999 > left

        task = problem.at_rate(seed, rate)
        runs.append(run := _one_run(problem, task, seed, callbacks=[_Reporter(is_over)]))
        if run.cost == 1:
            study.tell(trial, run.valid_loss)
        else:
            study.tell(trial, state=optuna.trial.TrialState.PRUNED)
    return replace(min(runs, key=lambda run: run.valid_loss), cost=sum(run.cost for run in runs))


def range_test(problem: Problem, seed: int, _: float) -> Trained:
    """torch-lr-finder's sweep of 100 steps, then one run where its loss fell most steeply."""
    from torch_lr_finder import LRFinder
    from torch_lr_finder.lr_finder import TrainDataLoaderIter

    task = problem.at_rate(seed, problem.centre / 1000)
    finder = LRFinder(task.model, task.optimizer, task.loss, device="cpu")
    batches = TrainDataLoaderIter(task.train_loader)
    finder.range_test(batches, end_lr=problem.centre * 100, num_iter=100)
    rates, losses = finder.history["lr"], finder.history["loss"]
    steepest = int(np.gradient(losses[10:-5]).argmin()) + 10  # the ends that its own plot cuts
    run = single(problem, seed, rates[steepest])
    steps = problem.epochs * len(task.train_loader)  # type: ignore[arg-type]
    return replace(run, cost=run.cost + len(rates) / steps)


def prodigy(problem: Problem, seed: int, _: float) -> Trained:
    from prodigyopt import Prodigy

    shared = {k: v for k, v in problem.settings.items() if k in ("betas", "weight_decay")}
    task = problem.task(seed, lambda p: Prodigy(p, lr=1.0, safeguard_warmup=True, **shared))
    return _one_run(problem, task, seed)


def schedule_free(problem: Problem, seed: int, rate: float) -> Trained:
    import schedulefree

    is_sgd = problem.optimizer is torch.optim.SGD
    kind = schedulefree.SGDScheduleFree if is_sgd else schedulefree.AdamWScheduleFree
    warm = round(0.05 * problem.epochs * len(problem.loaders()[0]))
    task = problem.task(seed, lambda p: kind(p, lr=rate, warmup_steps=warm, **problem.settings))
    return _one_run(problem, task, seed, envelope="constant", score="raw", precise_bn=10)


METHODS = {
    "lookahead": searching(),
    "lookahead + weight decay": searching(
        budget=4, space={"weight_decay": {"gammas": [0.25, 1, 4]}}
    ),
    "oracle": Method(oracle, uses_start=False),
    "greedy": searching(strategy="greedy"),
    "pbt": searching(strategy="pbt", score="mean", budget=2),
    "TPE + halving, 2 runs": Method(functools.partial(tpe, budget=2), uses_start=False),
    "TPE + halving, 8 runs": Method(functools.partial(tpe, budget=8), uses_start=False),
    "range test + 1 run": Method(range_test, uses_start=False),
    "Prodigy": Method(prodigy, uses_start=False),
    "Schedule-Free": Method(schedule_free),
    UNIT: Method(single),
}
