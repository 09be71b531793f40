import dataclasses
import functools
import itertools

import pytest

from lrsearch import InputError
from lrsearch.core.records import Objective
from tests.controller.quadratic import (
    Scripted,
    controller_for,
    near,
    on_quadratic,
    play,
    play_round,
    scripted,
)

RUN = {"epochs": 16, "steps": 50}


@functools.cache
def tuned():
    """The best of a sweep under the same envelope."""
    decay = {"name": "wsd", "warmup": 0.1, "decay": 0.5}
    fixed = {"strategy": "fixed", "envelope": decay, "score": "mean", "horizon": 16}
    runs = [on_quadratic(lr=2.0**k, **fixed, **RUN) for k in range(-4, 1)]
    return min(loss for _, loss, _ in runs)


@pytest.mark.parametrize("lr", [1e-5, 1e-3, 0.1, 3, 1e3])
def test_from_any_start_it_comes_near_the_tuned_schedule_within_its_budget(lr):
    rounds, loss, cost = on_quadratic(lr=lr, **RUN)
    assert cost <= 2
    assert loss < 1.6 * tuned()  # both are under 0.01, from a start of 4.3
    assert rounds[0].phase == "probe"
    assert rounds[-1].end == 16 * 50
    assert all(round.reason for round in rounds)


def test_it_beats_greedy_which_lowers_the_rate_too_early():
    _, greedy, greedy_cost = on_quadratic(lr=0.02, strategy="greedy", **RUN)
    _, lookahead, cost = on_quadratic(lr=0.02, **RUN)
    assert lookahead < greedy
    assert cost < greedy_cost


@pytest.mark.parametrize(
    ("epochs", "steps"), [(1, 1), (1, 5), (3, 5), (300, 5), (1, 50_000), (3, 100)]
)
def test_it_works_for_runs_of_any_length(epochs, steps):
    rounds, trainer = scripted(near(1), strategy="lookahead", epochs=epochs, steps=steps)
    assert rounds[-1].end == epochs * steps
    assert trainer.steps <= 2 * epochs * steps
    assert steps == 1 or rounds[-1].winner.branch.lr > 0.1


def test_listed_gammas_fork_in_each_quarter_but_the_last_and_first_beyond_the_warm_up():
    rounds, _, _ = on_quadratic(gammas=[0.5, 1, 2], **RUN)
    assert [len(round.outcomes) for round in rounds[1:]] == [3, 3, 3, 1]
    assert rounds[1].end > 0.1 * rounds[-1].end


def test_probes_that_are_stopped_by_a_bound_start_the_run_at_it():
    rounds, _ = scripted(near(10), strategy="lookahead", max_lr=0.3, epochs=20, steps=50)
    assert rounds[1].winner.branch.lr == 0.3


def test_a_budget_of_one_means_no_search():
    rounds, _, cost = on_quadratic(budget=1, **RUN)
    assert cost == 1
    assert {outcome.branch.lr for round in rounds for outcome in round.outcomes} == {0.1}


def test_given_gammas_are_all_tried_in_shorter_rounds():
    gammas = [0.25, 0.5, 0.7, 1, 1.4, 2, 4]
    rounds, _, cost = on_quadratic(gammas=gammas, **RUN)
    assert [outcome.branch.gamma for outcome in rounds[1].outcomes] == gammas
    assert cost <= 2


@pytest.mark.parametrize(("seconds", "forks"), [(1, False), (1e6, True)])
def test_a_duration_is_planned_from_the_time_that_rounds_took(seconds, forks):
    controller, clock = controller_for(budget=f"{seconds}s", **RUN)
    trainer = Scripted(near(0.1))
    while planned := controller.next_round():
        round = play_round(planned, trainer)
        controller.history.add(dataclasses.replace(round, seconds=round.steps * 0.01))
    assert controller.history.step == clock.total
    assert bool(controller.history.forks) == forks


def test_a_rising_monitor_below_zero_is_searched_alike():
    _, falling, _ = on_quadratic(**RUN)
    _, rising, _ = on_quadratic(objective=Objective("valid_gain", "max"), **RUN)
    assert rising == falling


def test_the_bracket_leaves_a_plateau_of_wrecked_weights():
    def fine_tuning(branch, step):
        if not step:
            return 1.0
        return 2.3 + branch.id % 3 / 100 if branch.lr > 2e-3 else 0.5 + abs(branch.lr - 1e-3) * 400

    rounds, _ = scripted(fine_tuning, strategy="lookahead", lr=0.1, **RUN)
    assert 3e-4 < rounds[0].winner.branch.lr < 2e-3


def test_the_horizon_may_be_part_of_an_epoch():
    rounds, _ = scripted(near(0.1), horizon=0.25, epochs=2)
    assert [round.end for round in rounds] == list(range(5, 41, 5))


def test_a_beam_forks_from_several_parents():
    rounds, _ = scripted(near(0.1), beam=2, pruner="none")
    assert {outcome.branch.parent for outcome in rounds[1].outcomes} == set(rounds[0].survivors)
    assert len(rounds[0].survivors) == 2


def test_patience_under_an_envelope_ends_with_a_short_decay():
    controller, _ = controller_for(epochs=100, patience=4)
    rounds = play(controller, Scripted(lambda _, step: 1 + abs(step - 200) / 1000))
    stopped, last = rounds[-2:]
    assert (stopped.stop, stopped.end) == ("patience", 200 + 4 * 20)
    assert last.winner.branch.ramp.at(last.end) == 0
    assert last.end == stopped.end + 28


def test_pbt_replaces_the_worst_with_changed_copies_of_the_best():
    rounds, _ = scripted(near(5), strategy="pbt", branches=4, epochs=8)
    for before, after in itertools.pairwise(rounds):
        parents = [outcome.branch.parent for outcome in after.outcomes]
        assert parents == [*before.survivors, before.survivors[0]]
        assert [outcome.branch.gamma == 1 for outcome in after.outcomes] == [True] * 3 + [False]
    assert rounds[-1].winner.score < rounds[0].winner.score


def test_a_budget_in_epochs_has_the_limit_of_epochs():
    with pytest.raises(InputError, match="at most 1,000,000 epochs"):
        controller_for(budget="2000000 epochs")
