"""The quality benchmark's judges: its plain loop, its sweep and its arithmetic."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import lrsearch
from benchmarks.quality import plain, report
from benchmarks.quality.cells import Cache, Cell
from benchmarks.quality.outcomes import Outcome
from benchmarks.quality.peers import sweep
from benchmarks.quality.splits import Splits
from benchmarks.quality.tasks import PROBLEMS, TASK_GROUPS, Problem


def toy_problem(epochs=2):
    """Its batches keep their order, so that any correct loop trains alike."""
    values = torch.randn(28, 8, 3, generator=torch.Generator().manual_seed(0))
    batches = [(each[:, :2], each[:, :1].sin() + each[:, 2:]) for each in values]
    return Problem(
        lambda: nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1)),
        lambda: Splits(batches[:12], batches[12:20], batches[20:]),
        torch.optim.SGD,
        {"momentum": 0.9},
        centre=0.1,
        epochs=epochs,
        loss=nn.MSELoss(),
    )


@pytest.mark.parametrize("epochs", [4, 20])  # raw weights win the first, mean ones the second
def test_the_plain_loop_validates_the_same_weights_as_lrsearch(epochs):
    problem = toy_problem()
    model = problem.new_model(0)
    result = lrsearch.search(
        *(model, problem.new_optimizer(model, 0.1), problem.loss, *problem.splits()[:2]),
        epochs=epochs,
        strategy="fixed",
        envelope={"name": "linear", "warmup": plain.WARMUP},
        score="mean",
        horizon=epochs,
        device="cpu",
        quiet=True,
    )
    best = plain.train(problem, model, problem.new_optimizer(model, 0.1), epochs)
    assert best == pytest.approx(result.summary["best_value"], rel=1e-4)
    assert problem.test_loss(model) == pytest.approx(problem.test_loss(result.model), rel=1e-4)


@given(optimum=st.integers(-6, 6), margin=st.integers(0, 3), first=st.integers(-6, 6))
def test_the_sweep_finds_the_best_rate_even_from_where_all_diverge(optimum, margin, first):
    tried = []

    def run_at(rate):
        tried.append(power := round(math.log2(rate / 0.003)))
        loss = math.inf if power > optimum + margin else abs(power - optimum)
        return Outcome(loss, -loss, 1, 0, 0, {"power": power})

    best = sweep(run_at, 0.003, 0.003 * 2.0**first)
    assert best.chosen == {"power": optimum}
    assert best.cost == len(tried) == len(set(tried))
    assert set(range(optimum - 2, optimum + 3)) <= set(tried)


@pytest.mark.slow
def test_the_report_compares_each_cell_with_its_own_oracle(tmp_path, monkeypatch):
    monkeypatch.setitem(PROBLEMS, "toy", problem := toy_problem())
    other = replace(problem, held_out=True, loss=None, step=problem.batch_loss)
    monkeypatch.setitem(PROBLEMS, "other", other)
    monkeypatch.setitem(TASK_GROUPS, "short", ["toy", "other"])
    cache = Cache(tmp_path, "now")
    cells = [Cell("default", "toy", 0), Cell("default", "other", 1, 20.0, ("gammas=[1, 2]",))]
    ratios = [cache.outcome(c).test_loss / cache.outcome(c.of("oracle")).test_loss for c in cells]
    wild = Cell("greedy", "toy", 0, 1e20)
    assert cache.outcome(wild).test_loss > 10

    results = report.results(cache, ["toy", "other"], [0, 1], None)
    rows = results.set_index("method")
    assert list(rows.ratio[["default", "default gammas=[1, 2]", "greedy"]]) == [*ratios, 10]
    lines = report.tables(results).splitlines()
    assert any(line.startswith("| short | greedy") and line.endswith("1 of 1 |") for line in lines)
    assert {cell.method for cell in Cache(tmp_path, "later").finished()} == {"oracle"}


def test_a_plain_run_goes_on_after_a_trial_as_if_there_had_been_none():
    problem, scores = toy_problem(), []
    for trial in (0, 17):
        model = problem.new_model(0)
        training = plain.Training(problem, model, problem.new_optimizer(model, 0.1), 3)
        assert not trial or training.trial(trial) < math.inf
        scores.append(training.finish())
    assert scores[0] == scores[1]
