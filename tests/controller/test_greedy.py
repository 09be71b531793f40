import itertools

import pytest

from lrsearch import RunError
from lrsearch.core.records import Objective
from tests.controller.quadratic import near, scripted, states


def winners(rounds):
    return [round.winner.branch.lr for round in rounds]


def test_each_epoch_forks_from_the_last_winner():
    rounds, trainer = scripted(near(0.8))
    assert winners(rounds) == [0.2, 0.4, 0.8, 0.8]
    for before, after in itertools.pairwise(rounds):
        assert {o.branch.parent for o in after.outcomes} == {before.winner.branch.id}
    assert trainer.steps == 3 * 4 * 20


def test_it_goes_on_from_a_winner_that_is_worse_than_the_best():
    rounds, _ = scripted(lambda branch, step: step + branch.gamma)
    assert rounds[2].winner.branch.parent == rounds[1].winner.branch.id
    assert rounds[2].winner.score > rounds[0].winner.score


def test_a_rising_monitor_picks_the_highest():
    rounds, _ = scripted(near(0.4), objective=Objective("valid_gain", "max"))
    assert winners(rounds) == [0.2, 0.4, 0.4, 0.4]


@pytest.mark.parametrize(
    ("gammas", "expected"),
    [
        ({"low": 0.5, "high": 1.5, "count": 3}, [0.5, 1, 1.5]),
        ({"low": 0.25, "high": 4, "count": 5, "log": True}, [0.25, 0.5, 1, 2, 4]),
    ],
)
def test_gammas_as_a_range(gammas, expected):
    assert scripted(near(0.1), gammas=gammas)[1].groups[0] == expected


def test_planned_rates_come_first_and_then_gammas():
    rounds, _ = scripted(near(1), planned_lrs=[[0.01, 0.03], 0.5])
    rates = [[o.branch.lr for o in round.outcomes] for round in rounds[:3]]
    assert rates == [[0.01, 0.03], [0.5], [0.25, 0.5, 1.0]]


def test_exact_ties_do_not_depend_on_the_order_of_gammas():
    for gammas in ([0.5, 1, 2], [2, 1, 0.5], [2, 0.5, 1]):
        assert winners(scripted(lambda *_: 1.0, gammas=gammas)[0]) == [0.1] * 4


def test_bounds_hold_however_often_a_gamma_wins():
    rounds, _ = scripted(lambda branch, _: branch.lr, epochs=12, gammas=[1e-3, 1], min_lr=1e-8)
    assert min(o.branch.lr for round in rounds for o in round.outcomes) == 1e-8
    assert len(rounds[-1].outcomes) == 1  # both gammas came to the same rate


def test_a_diverged_branch_never_wins():
    rounds, _ = scripted(lambda branch, _: None if branch.gamma == 0.5 else branch.gamma)
    assert states(rounds[0]) == ["diverged", "won", "lost"]


def test_when_all_diverge_it_forks_lower_from_the_same_parent():
    rounds, _ = scripted(lambda b, step: None if step > 20 and b.lr > 0.001 else b.gamma)
    assert states(rounds[1]) == ["diverged"] * 4 + ["won"]
    assert rounds[1].winner.branch.parent == rounds[0].winner.branch.id
    assert "diverged" in rounds[1].reason


def test_the_forks_after_divergence_are_bounded():
    with pytest.raises(RunError, match="Every branch of round 1 diverged"):
        scripted(lambda *_: None)


SEVEN = [1, 2, 3, 4, 5, 6, 7]


def test_skip_after_saves_the_rest_of_the_candidates():
    rounds, trainer = scripted(near(0.2), epochs=1, gammas=SEVEN, skip_after=2, pruner="none")
    assert states(rounds[0]) == ["lost", "won", "lost", "lost"] + ["skipped"] * 3
    assert trainer.groups == [[1, 2, 3], [4]]
    assert rounds[0].steps == trainer.steps == 4 * 20


def test_what_a_fixed_group_trained_beyond_the_cut_is_skipped_but_paid_for():
    scores = {1: 2, 2: 3, 3: 1}  # the third would have won
    rounds, trainer = scripted(
        lambda branch, _: scores[branch.gamma],
        epochs=1,
        gammas=SEVEN,
        skip_after=1,
        skip_group=3,
        pruner="none",
    )
    assert states(rounds[0]) == ["won", "lost"] + ["skipped"] * 5
    assert rounds[0].steps == trainer.steps == 3 * 20


def test_diverged_and_pruned_branches_count_as_worse():
    rounds, _ = scripted(lambda b, _: None if b.gamma == 2 else b.gamma, gammas=SEVEN, skip_after=2)
    assert states(rounds[0]) == ["won", "diverged", "pruned"] + ["skipped"] * 4


@pytest.mark.parametrize(("lr", "trained"), [(1e-3, 2), (1e-5, 3)])
def test_skip_after_is_doubled_once_under_the_threshold(lr, trained):
    rounds, _ = scripted(
        lambda b, _: b.gamma, lr=lr, gammas=SEVEN, skip_after=1, skip_doubling=True
    )
    assert [7 - states(round).count("skipped") for round in rounds] == [trained] * 4


@pytest.mark.parametrize(("min_delta", "epochs"), [(0, 20), (0.5, 4)])
def test_patience_counts_epochs_without_a_new_best(min_delta, epochs):
    rounds, _ = scripted(near(0.1), epochs=20, patience=3, min_delta=min_delta)
    assert len(rounds) == epochs


def test_a_budget_spreads_the_forks_that_it_can_pay_for():
    rounds, trainer = scripted(near(0.1), epochs=12, budget=1.3)
    forks = [round.index for round in rounds if len(round.outcomes) > 1]
    assert trainer.steps <= 1.3 * 12 * 20
    assert forks[0] == 1
    assert forks[-1] > 6
