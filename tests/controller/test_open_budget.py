"""A budget in place of `epochs`, on a trainer whose steps take a known time."""

from dataclasses import replace
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from lrsearch.config.dimensions import Dimension
from lrsearch.config.source import StudySource
from lrsearch.core.records import OPTIMIZER, Timing
from tests.controller.quadratic import Quadratic, build, play_round

PER_EPOCH = 40


def search(budget, epochs, timing=None, step_seconds=None, trainer=Quadratic):
    study = StudySource({"task": lambda: None, "search": {"budget": budget}}, Path()).validate()
    added = {OPTIMIZER: Dimension(choices=("muon", "adamw"))}
    controller = build(study, epochs, PER_EPOCH, {"lr": 0.01}, added=added, timing=timing)
    own = trainer(controller.clock)
    while planned := controller.next_round():
        round = play_round(planned, own)
        took = (o.steps * step_seconds[o.branch.values[OPTIMIZER]] for o in round.outcomes)
        controller.history.add(replace(round, seconds=sum(took) if step_seconds else 0))
    last = controller.history.rounds[-1]
    assert last.winner.branch.ramp.at(last.end) == 0
    return controller.history


@settings(max_examples=10)
@given(st.integers(2, 60))
def test_epochs_are_a_ceiling_and_most_go_to_the_lineage(epochs):
    history = search(f"{epochs} epochs", epochs)
    assert history.spent == epochs * PER_EPOCH
    assert history.step >= 0.45 * history.spent


@settings(max_examples=10)
@given(st.floats(0.5, 2), st.floats(1, 3))
def test_a_duration_is_kept_though_the_first_timing_was_off(error, slowness):
    true = {"muon": 0.01 * slowness, "adamw": 0.01}
    timing = Timing(2.0, {name: seconds * error for name, seconds in true.items()})
    history = search("30s", 600, timing, true)
    assert 27 <= timing.setup_seconds + history.seconds <= 33


def test_a_slow_optimizer_must_be_better_for_its_time():
    class MuonIsABitFaster(Quadratic):
        def value(self, branch, step, kind):
            return 1 / (1 + step * (1.25 if branch.values[OPTIMIZER] == "muon" else 1))

    def winner(slowness):
        seconds = {"muon": 0.01 * slowness, "adamw": 0.01}
        history = search("30s", 600, Timing(0.0, seconds), seconds, MuonIsABitFaster)
        return history.survivors[0].values[OPTIMIZER]

    assert (winner(1.05), winner(3)) == ("muon", "adamw")
