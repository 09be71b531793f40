"""What holds for any study and any scores."""

import math
import random

from hypothesis import given, settings
from hypothesis import strategies as st

from lrsearch import RunError
from lrsearch.core.lineage import schedule_of
from tests.controller.quadratic import Scripted, controller_for, play

searches = st.fixed_dictionaries(
    {
        "strategy": st.sampled_from(["greedy", "lookahead", "pbt"]),
        "epochs": st.integers(1, 8),
        "steps": st.integers(1, 40),
        "lr": st.floats(1e-6, 10),
        "min_lr": st.just(1e-5),
        "max_lr": st.just(2.0),
    },
    optional={
        "gammas": st.lists(st.sampled_from([0.1, 0.5, 1, 2, 7]), min_size=1, max_size=5),
        "budget": st.floats(1, 6),
        "horizon": st.sampled_from([0.3, 1, 2.5, 20]),
        "branches": st.integers(1, 5),
        "beam": st.integers(1, 3),
        "skip_after": st.integers(1, 3),
        "patience": st.integers(1, 4),
        "rungs": st.lists(st.floats(0.01, 0.99), max_size=3),
        "pruner": st.sampled_from(["none", "median", "hyperband", "patient"]),
        "score": st.sampled_from(["raw", "mean"]),
        "space": st.sampled_from(
            [{"momentum": {"low": 0.5, "high": 0.9}}, {"momentum": [0.5, 0.9], "task.n": [1, 2, 3]}]
        ),
    },
)


def noise(seed, divergence):
    def score(branch, step):
        draw = random.Random(f"{seed} {branch.id} {step}")
        return None if step and draw.random() < divergence else draw.uniform(-1, 2)

    return score


@settings(max_examples=80)
@given(searches, st.integers(), st.sampled_from([0, 0, 0.1]))
def test_any_search(search, seed, divergence):
    controller, clock = controller_for(**search)
    trainer = Scripted(noise(seed, divergence))
    try:
        rounds = play(controller, trainer)
    except RunError:
        assert divergence
        assert trainer.steps <= search.get("budget", math.inf) * clock.total
        return

    survivors = {None}
    for round in rounds:
        assert [o.state for o in round.outcomes].count("won") == 1
        assert "running" not in {o.state for o in round.outcomes}
        assert {o.branch.parent for o in round.outcomes} <= survivors
        survivors = set(round.survivors) if round.phase == "train" else {None}
        assert all(1e-5 <= o.branch.lr <= 2 for o in round.outcomes)
        assert all(0.5 <= o.branch.values.get("momentum", 0.5) <= 0.9 for o in round.outcomes)

    segments = schedule_of(clock, rounds).segments
    assert [s.start for s in segments] == [0] + [s.end for s in segments[:-1]]
    assert "patience" in search or segments[-1].end == clock.total
    assert sum(round.steps for round in rounds) == trainer.steps
    budget = search.get("budget", 2 if search["strategy"] == "lookahead" else None)
    if budget:
        assert trainer.steps <= budget * clock.total
