"""The long race of a pretrained model."""

from dataclasses import replace

import pytest
from torch import nn

import lrsearch
from tests import tiny


def task_with(norm, is_trained):
    task = tiny.make_task(lr=0.003, optimizer="adamw")
    task.model.insert(1, layer := norm(16))
    task.optimizer.param_groups[0]["params"] += layer.parameters()
    return replace(task, pretrained=is_trained)


def race_of(result):
    return result.branches.query("round == 2")


@pytest.mark.parametrize(("budget", "width"), [(2, 2), (2.6, 3)])
def test_a_pretrained_model_races_gentle_rates_for_half_of_the_run(budget, width):
    task = task_with(nn.LayerNorm, is_trained=True)
    result = tiny.search(task, epochs=8, budget=budget)
    start = lrsearch.find_lr(task=task, epochs=8, quiet=True).lr
    expected = [start / 3, start, start * 3][:width]
    assert list(race_of(result).lr) == pytest.approx(expected, rel=0.01)
    assert result.schedule[0]["end_epoch"] == 4
    assert result.summary["cost_runs"] <= budget


@pytest.mark.parametrize(("norm", "is_trained"), [(nn.LayerNorm, False), (nn.BatchNorm1d, True)])
def test_other_models_get_the_short_race(norm, is_trained):
    assert tiny.search(task_with(norm, is_trained), epochs=8).schedule[0]["end_epoch"] < 3


def test_a_resume_keeps_the_race_that_the_run_began_with():
    whole = tiny.search(task_with(nn.LayerNorm, is_trained=True), epochs=8)
    tiny.search(task_with(nn.LayerNorm, is_trained=True), epochs=8, output="cut", max_time=0)
    resumed = tiny.search(task_with(nn.LayerNorm, is_trained=True), epochs=8, output="cut")
    tiny.assert_same_run(resumed, whole)
