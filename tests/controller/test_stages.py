"""What every stage owes: the pruner decides, each key takes effect, and the budget is used."""

import math

import optuna
import pytest

from lrsearch import InputError
from tests import tiny
from tests.controller.quadratic import Scripted, controller_for, on_quadratic, play, states
from tests.controller.test_learning import bowl

RUN = {"epochs": 16, "steps": 50}
RANGES = {name: {"low": 0.0, "high": 1.0} for name in "ab"}
OWN = dict.fromkeys(RANGES, 0.5)


def off_centre(branch, step):
    """Best at a = 0.9 and b = 0.1, far from where the task starts."""
    distance = math.dist([branch.values["a"], branch.values["b"]], [0.9, 0.1])
    return bowl(branch, step) + distance if step else 9.0


def with_ranges(**settings):
    controller, clock = controller_for(space=RANGES, own=OWN, **RUN, **settings)
    return play(controller, trainer := Scripted(off_centre)), trainer.steps / clock.total


def drawn(rounds):
    return [outcome for round in rounds for outcome in round.outcomes if outcome.branch.draw]


class Everything(optuna.pruners.BasePruner):
    def prune(self, study, trial):
        return True


def test_the_default_pruner_cuts_a_rate_that_is_too_high_and_spares_a_slow_one():
    def race(best):
        controller, _ = controller_for(bracket=False, **RUN)
        score = Scripted(lambda b, step: abs(math.log(b.lr / best)) + 100 / (step + 10))
        return states(play(controller, score)[0])[:2]

    assert race(best=0.08) == ["won", "pruned"]
    assert race(best=0.17) == ["lost", "won"]


def test_a_named_pruner_changes_the_pruning_and_nothing_else():
    usual, unpruned, strict = (
        on_quadratic(**RUN, **given)[0]
        for given in ({}, {"pruner": "none"}, {"pruner": Everything()})
    )
    assert [round.end for round in unpruned] == [round.end for round in usual]
    assert "pruned" not in states(unpruned[1])
    assert states(strict[1]).count("pruned") > states(usual[1]).count("pruned")


@pytest.mark.parametrize("branches", [3, 4])
def test_branches_is_the_number_of_rates_that_start(branches):
    controller, _ = controller_for(bracket=False, branches=branches, **RUN)
    play(controller, trainer := Scripted(bowl))
    assert len(trainer.groups[0]) == branches


def test_branches_is_the_number_of_a_samplers_draws():
    assert len(drawn(with_ranges(sampler="random", branches=5, budget=4)[0][:2])) == 5


def test_a_beam_lets_the_runner_up_go_on():
    rounds, _, cost = on_quadratic(beam=2, **RUN)
    assert {o.branch.parent for o in rounds[2].outcomes} == set(rounds[1].survivors)
    assert len(rounds[1].survivors) == 2 and cost <= 2


def test_a_sampler_covers_each_range_and_a_larger_budget_buys_more():
    (few, cost_of_few), (many, cost) = with_ranges(budget=3), with_ranges(budget=8)
    assert cost_of_few <= 3 and 7 < cost <= 8
    assert len(drawn(many)) > 2 * len(drawn(few))
    for name in RANGES:
        values = [outcome.branch.values[name] for outcome in drawn(many)]
        assert min(values) < 0.2 and max(values) > 0.8
    assert sum(outcome.state == "pruned" for outcome in drawn(many)) >= len(drawn(many)) / 4
    assert many[-1].winner.score < min(few[-1].winner.score, 1.3)  # the start's values give 1.57


def test_a_horizon_forks_in_every_epoch_within_the_default_budget():
    rounds, loss, cost = on_quadratic(horizon=1, **RUN)
    assert [sorted(states(round)) for round in rounds[1:]] == [["pruned", "pruned", "won"]] * 16
    assert cost <= 2
    assert loss < 0.002  # it starts at 4.3, and the best linear decay ends at 0.006


def test_in_mid_run_a_small_lead_does_not_lower_the_rate():
    def lowest_rate(**settings):
        controller, _ = controller_for(horizon=1, bracket=False, **RUN, **settings)
        rounds = play(controller, Scripted(lambda b, step: 100 / (step + 50) + b.gamma / 1000))
        return min(round.winner.branch.lr for round in rounds[:8])

    assert lowest_rate() == 0.1
    assert lowest_rate(tie=0) < 1e-3


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"space": RANGES, "budget": 6},
    ],
    ids=["rate", "ranges"],
)
def test_an_executor_that_cannot_fork_gets_single_trials_from_the_start(settings):
    controller, clock = controller_for(trials_only=True, own=OWN, **RUN, **settings)
    rounds = play(controller, trainer := Scripted(bowl))
    assert {(round.phase, round.start) for round in rounds} == {("probe", 0)}
    assert set(map(len, trainer.groups)) == {1}
    assert trainer.steps <= (settings.get("budget", 2) - 1) * clock.total
    assert 0.05 <= rounds[-1].next_values["lr"] <= 0.2


@pytest.mark.parametrize(
    ("key", "settings"),
    [
        ("branches", {"branches": 5, "gammas": [1, 2]}),
        ("truncation", {"truncation": 0.5}),
        ("skip_group", {"skip_group": 2}),
        ("candidates", {"candidates": "grid", "sampler": "tpe"}),
        ("pruner", {"pruner": "median", "strategy": "pbt"}),
    ],
)
def test_a_key_that_nothing_would_read_is_refused(key, settings):
    with pytest.raises(InputError, match=f"{key}: "):
        tiny.search(**settings)
