"""The training loop of all peers. It is plain PyTorch, so that lrsearch is not its own judge."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, update_bn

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
    """The weights that validated best so far."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self.loss, self.weights = math.inf, {}

    def offer(self, model: nn.Module) -> float:
        loss = self._problem.badness(model)
        if loss < self.loss:
            self.loss = loss
            self.weights = {name: value.clone() for name, value in model.state_dict().items()}
        return loss

    def restore(self, model: nn.Module) -> float:
        if self.weights:
            model.load_state_dict(self.weights)
        return self.loss


class Training:
    """A run that can pause. Its random numbers go on as if nothing had happened in between."""

    def __init__(
        self,
        problem: Problem,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        epochs: int,
        envelope: Callable[[int, int], float] = linear_decay,
    ) -> None:
        self._problem, self._model, self._best = problem, model, _Best(problem)
        self._steps = self._each_step(optimizer, epochs, envelope)
        self._random = torch.get_rng_state()

    def trial(self, steps: int) -> float:
        """Train so far, and give the validation loss of the weights' mean over the last half."""
        torch.set_rng_state(self._random)
        mean = AveragedModel(self._model)
        for step in itertools.islice(self._steps, steps):
            if step > steps // 2 and (steps - step) % max(1, steps // 64) == 0:
                mean.update_parameters(self._model)
        self._random, (train, valid, _) = torch.get_rng_state(), self._problem.splits()
        update_bn(itertools.islice(train, _NORM_BATCHES), mean.module)
        loss = self._problem.mean_loss(mean.module, valid)
        return loss if mean.n_averaged and math.isfinite(loss) else math.inf

    def finish(self) -> float:
        """Leave the model with its best validated weights, and give their score; inf if none."""
        torch.set_rng_state(self._random)
        for _ in self._steps:
            pass
        return self._best.restore(self._model)

    def _each_step(
        self, optimizer: torch.optim.Optimizer, epochs: int, envelope: Callable[[int, int], float]
    ) -> Iterator[int]:
        problem, model, batches = self._problem, self._model, self._problem.splits().train
        total, means = epochs * len(batches), windows(epochs, len(batches))
        sampled = set(itertools.chain(*means.values()))
        rates, averaged = [group["lr"] for group in optimizer.param_groups], copy.deepcopy(model)
        weights, mean = ([p.detach() for p in each.parameters()] for each in (model, averaged))
        step = samples = 0
        for _ in range(epochs):
            model.train()
            for batch in batches:
                for group, rate in zip(optimizer.param_groups, rates, strict=True):
                    group["lr"] = rate * envelope(step, total)
                optimizer.zero_grad()
                problem.batch_loss(model, batch).backward()
                optimizer.step()
                step += 1
                if step in sampled:
                    samples += 1
                    torch._foreach_lerp_(mean, weights, 1 / samples)
                yield step
            if not math.isfinite(self._best.offer(model)):
                return
            if step in means:
                update_bn(itertools.islice(batches, _NORM_BATCHES), averaged)
                self._best.offer(averaged)
                samples = 0


def train(
    problem: Problem, model: nn.Module, optimizer: torch.optim.Optimizer, epochs: int
) -> float:
    """Leave `model` with its best validated weights, and give their score; inf if none."""
    return Training(problem, model, optimizer, epochs).finish()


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
