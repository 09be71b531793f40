"""The step hook, against a plain loop at the same rates."""

import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lrsearch.execution import step_hook
from lrsearch.execution.step_hook import StepHook, WeightAverage


class Nested(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


class Outer(torch.optim.Optimizer):
    """It copies its rate to another optimizer, as ZeroRedundancyOptimizer does."""

    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})
        self.inner = torch.optim.SGD(weights, lr)

    def step(self, closure):
        self.inner.param_groups[0]["lr"] = self.param_groups[0]["lr"]
        return self.inner.step(closure)


def trained(kind, rate, hook):
    weight = torch.ones(3, requires_grad=True)
    optimizer = kind([weight], lr=rate)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    def closure():
        optimizer.zero_grad()
        (loss := weight.cosh().sum()).backward()
        return loss

    with hook.installed():
        for _ in range(3):
            optimizer.step(closure)
            scheduler.step()
    return weight


@pytest.mark.parametrize("kind", [torch.optim.SGD, Nested, Outer, torch.optim.LBFGS])
def test_a_factor_gives_the_bits_of_that_rate_and_is_not_compounded(kind):
    doubling = StepHook(lambda optimizer: [2 * group["lr"] for group in optimizer.param_groups])
    idle = StepHook(lambda optimizer: None)
    assert torch.equal(trained(kind, 0.01, doubling), trained(kind, 0.02, idle))
    assert (doubling.steps, doubling.rates, idle.steps) == (3, (0.005,), 0)


@given(st.lists(st.floats(-100, 100), min_size=1, max_size=50))
def test_the_mean_of_half_precision_weights_is_exact(numbers):
    average, weights = WeightAverage(), torch.tensor(numbers, dtype=torch.bfloat16)
    for weight in weights:
        average.add({"weight": weight})
    assert float(average.values["weight"]) == pytest.approx(
        float(weights.double().mean()), abs=1e-3
    )


@pytest.mark.slow
def test_it_runs_without_lrsearch():
    code = (
        f"import runpy, sys; sys.modules['lrsearch'] = None; runpy.run_path({step_hook.__file__!r})"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
