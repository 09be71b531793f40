"""The training loop of all peers. It is plain PyTorch, so that lrsearch is not its own judge."""

import copy
import itertools
import math
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import update_bn

from benchmarks.quality.tasks import Problem

WARMUP = 0.05
_WINDOWS, _SAMPLES_PER_WINDOW, _NORM_BATCHES = 16, 32, 10
"""How lrsearch's `score: mean` averages weights. The peers get the same help."""


def linear_decay(step: int, total: int) -> float:
    warm = round(WARMUP * total)
    return (step + 1) / warm if step < warm else (total - step) / (total - warm)


def windows(epochs: int, per_epoch: int) -> dict[int, range]:
    """The steps whose weights are averaged, by the end of the epoch where the mean is validated."""
    total = epochs * per_epoch
    length = max(1, total // _WINDOWS)
    found, previous = {}, 0
    for end in range(per_epoch, total + 1, per_epoch):
        if end == total or previous + length <= end <= total - length:
            found[end] = range(end, end - length, -max(1, length // _SAMPLES_PER_WINDOW))
            previous = end
    return found


class _Best:
    """The weights with the lowest validation loss so far."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self.loss, self.weights = math.inf, {}

    def offer(self, model: nn.Module) -> float:
        loss = self._problem.mean_loss(model, self._problem.splits().valid)
        if loss < self.loss:
            self.loss = loss
            self.weights = {name: value.clone() for name, value in model.state_dict().items()}
        return loss

    def restore(self, model: nn.Module) -> float:
        if self.weights:
            model.load_state_dict(self.weights)
        return self.loss


def train(
    problem: Problem, model: nn.Module, optimizer: torch.optim.Optimizer, epochs: int
) -> float:
    """Leave `model` with its best validated weights, and give their loss; inf if there are none."""
    batches = problem.splits().train
    total, means = epochs * len(batches), windows(epochs, len(batches))
    sampled = set(itertools.chain(*means.values()))
    rates = [group["lr"] for group in optimizer.param_groups]
    best, averaged = _Best(problem), copy.deepcopy(model)
    weights, mean = ([p.detach() for p in each.parameters()] for each in (model, averaged))
    step = samples = 0
    for _ in range(epochs):
        model.train()
        for batch in batches:
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * linear_decay(step, total)
            optimizer.zero_grad()
            problem.batch_loss(model, batch).backward()
            optimizer.step()
            step += 1
            if step in sampled:
                samples += 1
                torch._foreach_lerp_(mean, weights, 1 / samples)
        if not math.isfinite(best.offer(model)):
            break
        if step in means:
            update_bn(itertools.islice(batches, _NORM_BATCHES), averaged)
            best.offer(averaged)
            samples = 0
    return best.restore(model)


def train_schedule_free(problem: Problem, model: nn.Module, optimizer: Any, epochs: int) -> float:
    """The same for an optimizer that needs no schedule and averages the weights itself."""
    batches, best = problem.splits().train, _Best(problem)
    for _ in range(epochs):
        model.train()
        optimizer.train()
        for batch in batches:
            optimizer.zero_grad()
            problem.batch_loss(model, batch).backward()
            optimizer.step()
        optimizer.eval()
        update_bn(itertools.islice(batches, _NORM_BATCHES), model)
        if not math.isfinite(best.offer(model)):
            break
    return best.restore(model)
