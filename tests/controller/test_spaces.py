import math

import optuna
import pytest

from lrsearch import InputError
from tests.controller.quadratic import Scripted, controller_for, near, play, scripted

OWN = {"weight_decay": 0.01, "momentum": 0.9}
SPACE = {"weight_decay": {"gammas": [0.1, 1, 10]}, "momentum": [0.5, 0.9]}


def tried(rounds, name):
    return [outcome.branch.values[name] for round in rounds for outcome in round.outcomes]


@pytest.mark.parametrize(("candidates", "count"), [("grid", 18), ("one_at_a_time", 6)])
def test_candidates_come_from_a_grid_or_one_dimension_at_a_time(candidates, count):
    def score(branch, _):
        return abs(math.log10(branch.values["weight_decay"])) + branch.values["momentum"]

    rounds, _ = scripted(score, space=SPACE, own=OWN, candidates=candidates)
    assert len(rounds[0].outcomes) == count
    assert rounds[-1].winner.branch.values == {"lr": 0.1, "weight_decay": 1.0, "momentum": 0.5}


def test_a_log_range_is_walked_to_its_bound():
    space = {"weight_decay": {"low": 1e-4, "high": 1, "log": True}}
    rounds, _ = scripted(lambda b, _: b.values["weight_decay"], space=space, own=OWN)
    assert sorted(set(tried(rounds, "weight_decay"))) == pytest.approx([1e-4, 1e-3, 1e-2, 0.1])


def test_gammas_on_a_zero_are_refused():
    with pytest.raises(InputError, match=r"search\.space\.momentum: is 0.*give a start"):
        scripted(near(1), space={"momentum": {"gammas": [2]}}, own={"momentum": 0})


@pytest.mark.parametrize("sampler", ["random", "tpe", "qmc", optuna.samplers.TPESampler(seed=1)])
def test_a_sampler_resumes_without_repeating_itself(sampler):
    settings = {"strategy": "greedy", "sampler": sampler, "branches": 4, "epochs": 6, "own": OWN}
    settings["space"] = {"weight_decay": {"low": 1e-4, "high": 1, "log": True}}
    whole, trainer = scripted(near(1), **settings)
    resumed, _ = controller_for(**settings)
    for round in whole[:3]:
        resumed.history.add(round)
    assert play(resumed, trainer) == whole
    values = tried(whole, "weight_decay")
    assert len(set(values)) == len(values) == 24
    assert all(1e-4 <= value <= 1 for value in values)


def test_a_define_by_run_space_sees_the_parents_values():
    def space(trial, parent):
        return {"lr": parent["lr"] * trial.suggest_float("factor", 1.5, 2)}

    rounds, _ = scripted(near(100), space=space, branches=2)
    assert all(1.5 <= o.branch.gamma <= 2 for round in rounds for o in round.outcomes)
    assert rounds[-1].winner.branch.lr > 0.1 * 1.5**4


def test_users_bring_their_own_proposer_and_selector():
    def proposer(parent, context):
        return [{"lr": parent["lr"] + context.round}, {"lr": 1e9}, {}]

    def selector(standings, context):
        return standings[1]

    rounds, _ = scripted(lambda b, _: b.lr, proposer=proposer, selector=selector, max_lr=50)
    assert [round.winner.branch.lr for round in rounds] == pytest.approx([1.1, 3.1, 6.1, 10.1])
    assert max(tried(rounds, "lr")) == 50


def test_what_cannot_change_in_mid_run_is_searched_at_the_root_only():
    controller, _ = controller_for(space={"task.width": [8, 16, 32]}, epochs=16)
    rounds = play(controller, Scripted(lambda b, step: near(0.1)(b, step) / b.values["task.width"]))
    assert set(tried(rounds[1:2], "task.width")) == {8, 16, 32}
    assert set(tried(rounds[2:3], "task.width")) == {16, 32}
    assert set(tried(rounds[3:], "task.width")) == {32}
