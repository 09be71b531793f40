"""Variants of a task, dropped by successive halving."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.controller.quadratic import (
    CURVATURES,
    Quadratic,
    Scripted,
    controller_for,
    near,
    play,
)

SIZE = "task.size"


class Capacities(Quadratic):
    """A model of size n learns only the n steepest directions, and takes longer over each."""

    def curvatures(self, branch):
        size, directions = branch.values[SIZE], np.arange(len(CURVATURES))
        return CURVATURES * (directions < size) * np.where(directions, 3 / size, 1)


def sizes_in(round):
    return {outcome.branch.values[SIZE] for outcome in round.outcomes}


def scores_of(round):
    return {o.branch.values[SIZE]: o.score for o in round.outcomes}


def on_capacities(sizes, **settings):
    controller, clock = controller_for(space={SIZE: sizes}, epochs=20, **settings)
    return play(controller, trainer := Capacities(clock)), trainer.steps / clock.total


def test_a_large_model_that_starts_behind_wins_on_the_quadratic():
    sizes = [3, 6, 40]
    rounds, cost = on_capacities(sizes, budget=2)
    alone = {size: on_capacities([size])[0][-1].winner.score for size in sizes}
    assert min(alone, key=alone.get) == rounds[-1].winner.branch.values[SIZE] == 40
    early = scores_of(rounds[1])
    assert rounds[1].end > 0.1 * rounds[-1].end and min(early, key=early.get) != 40
    assert cost <= 2


def test_each_round_drops_half_and_the_rest_train_longer():
    controller, clock = controller_for(space={SIZE: list(range(1, 9))}, epochs=40, budget=3)
    rounds = play(controller, Scripted(lambda b, step: near(0.1)(b, step) + 1 / b.values[SIZE]))
    halving = [round for round in rounds if round.phase == "train" and len(sizes_in(round)) > 1]
    assert [sizes_in(round) for round in halving] == [{*range(1, 9)}, {5, 6, 7, 8}, {7, 8}]
    lengths = [round.end - round.start for round in halving]
    assert lengths == sorted(lengths) and halving[-1].end > clock.total / 3
    assert sizes_in(rounds[-1]) == {8}


@pytest.mark.parametrize("budget", [2, 4])
def test_each_variant_is_judged_at_its_own_best_rate(budget):
    best = {1: 0.1, 2: 0.002}

    def score(branch, step):
        size = branch.values[SIZE]
        bias = 3 if step < 50 else 1  # probes favour high rates
        return near(best[size] * bias)(branch, step) - 0.9 * size if step else 9.0

    controller, _ = controller_for(space={SIZE: [1, 2]}, epochs=40, budget=budget)
    last = play(controller, Scripted(score))[-1].winner.branch
    assert last.values[SIZE] == 2
    assert best[2] / 4 < last.lr < best[2] * 2


def test_a_variant_that_diverges_gets_a_lower_rate():
    def score(branch, step):
        return 2.0 if branch.values[SIZE] == 1 else None if branch.lr > 0.05 else 1.0

    controller, _ = controller_for(space={SIZE: [1, 2]}, epochs=20, bracket=False)
    assert play(controller, Scripted(score))[-1].winner.branch.values[SIZE] == 2


def test_other_dimensions_are_searched_once_the_variant_is_chosen():
    def score(branch, step):
        return near(0.1)(branch, step) + 1 / branch.values[SIZE] - branch.values["momentum"]

    space = {SIZE: [1, 2], "momentum": [0.5, 0.9]}
    controller, _ = controller_for(space=space, epochs=40, own={"momentum": 0.5}, bracket=False)
    values = play(controller, Scripted(score))[-1].winner.branch.values
    assert (values[SIZE], values["momentum"]) == (2, 0.9)


@settings(max_examples=30)
@given(
    count=st.integers(2, 12),
    budget=st.floats(1, 8),
    epochs=st.integers(1, 12),
    steps=st.integers(1, 30),
)
def test_any_number_of_variants_stays_within_the_budget(count, budget, epochs, steps):
    space = {SIZE: list(range(1, count + 1))}
    controller, clock = controller_for(space=space, epochs=epochs, steps=steps, budget=budget)
    trainer = Scripted(lambda b, step: near(0.03)(b, step) + 1 / b.values[SIZE])
    rounds = play(controller, trainer)
    assert trainer.steps <= budget * clock.total
    assert rounds[-1].end == clock.total
