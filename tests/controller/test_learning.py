"""The default search always learns, whatever its start and the loss's scale and offset."""

import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lrsearch import RunError
from lrsearch.core.records import EvalResult
from tests.controller.quadratic import Quadratic, Scripted, controller_for, on_quadratic, play

RUN = {"epochs": 16, "steps": 50}


class Measured(Quadratic):
    """The quadratic as validation sees it: on batches that differ, in other units."""

    def __init__(self, clock, scale=1.0, offset=0.0, batches=8):
        super().__init__(clock)
        self.scale, self.offset, self.batches = scale, offset, batches

    def _reading(self, branch, request):
        result = super()._reading(branch, request)
        if result.fault:
            return result
        shares = [random.Random(batch).uniform(0.9, 1.1) for batch in range(self.batches)]
        losses = {
            kind: tuple(self.scale * scores["loss"] * share + self.offset for share in shares)
            for kind, scores in result.valid.items()
        }
        valid = {kind: {"loss": sum(each) / len(each)} for kind, each in losses.items()}
        train = {"loss": self.scale * (self.value(branch, 0, "raw") or 0) + self.offset}
        return EvalResult(**vars(result) | {"valid": valid, "batch_losses": losses, "train": train})


def bowl(branch, step):
    """Best at the rate 0.1 over a whole run, and at higher rates early on."""
    best = 0.1 * max(1, 260 / max(1, step)) ** 0.4
    return 3 - 2 / (1 + math.log(branch.lr / best) ** 2 / 4) if step else 3.0


def rates_and_loss(lr, **units):
    controller, clock = controller_for(lr=lr, **RUN)
    rounds = play(controller, trainer := Measured(clock, **units))
    assert trainer.steps <= 2 * clock.total
    rates = [outcome.branch.lr for round in rounds for outcome in round.outcomes]
    return rates, trainer.value(rounds[-1].winner.branch, 0, "raw")


@settings(max_examples=12)
@given(st.floats(-9, 4), st.floats(-4, 6), st.floats(-100, 100), st.sampled_from([1, 8]))
def test_it_learns_from_any_start_and_decides_alike_in_any_units(power, scale, offset, batches):
    rates, loss = rates_and_loss(10**power, batches=batches)
    assert loss < 0.03  # it starts at 4.3, and the best linear decay ends at 0.006
    units = {"scale": 10**scale, "offset": offset * 10**scale, "batches": batches}
    assert rates_and_loss(10**power, **units)[0] == pytest.approx(rates, rel=0.02)


def test_the_default_stops_searching_once_the_rate_is_settled():
    controller, clock = controller_for(epochs=16, steps=250)
    rounds = play(controller, trainer := Scripted(lambda b, step: bowl(b, step / 5)))
    assert controller.history.forks == 1
    assert trainer.steps <= 1.4 * clock.total
    assert 0.1 <= rounds[-1].winner.branch.lr <= 0.2


@pytest.mark.parametrize(("steps", "level"), [(50, 1), (250, 0.53)])
def test_a_short_run_keeps_its_rate_up_to_the_middle_and_a_long_one_decays_at_once(steps, level):
    _, clock = controller_for(epochs=16, steps=steps)
    assert clock.factor(clock.total // 2) == pytest.approx(level, abs=0.01)


def test_a_rate_that_was_well_chosen_is_kept_exactly():
    controller, _ = controller_for(lr=0.1234, **RUN)
    assert play(controller, Scripted(bowl))[-1].winner.branch.lr == 0.1234


def test_the_winner_of_a_race_that_the_budget_has_shortened_goes_on_at_a_lower_rate():
    controller, _ = controller_for(bracket=False, budget=1.3, **RUN)
    race, *_, last = play(controller, Scripted(lambda b, step: bowl(b, step and 260)))
    assert race.winner.branch.lr == 0.1
    assert last.winner.branch.lr < 0.08


@pytest.mark.parametrize("lr", [0.003, 0.1, 1])
def test_a_run_of_a_dozen_updates_is_not_misled_by_a_single_one(lr):
    def score(branch, step):
        """One huge update happens to help, and ruins what follows."""
        return 3 - min(branch.lr, 2.9) if step == 1 else bowl(branch, step and 260)

    controller, _ = controller_for(lr=lr, epochs=1, steps=12)
    assert 0.04 < play(controller, Scripted(score))[-1].winner.branch.lr < 0.25


def test_a_short_run_validates_little_more_than_once_for_each_branch():
    controller, _ = controller_for(epochs=1, steps=200)
    rounds = play(controller, Scripted(lambda b, step: bowl(b, 4 * step)))
    passes = sum(len(r.valid) for round in rounds[1:] for r in round.readings if not r.partial)
    assert passes == sum(o.state != "pruned" for r in rounds[1:] for o in r.outcomes) + 1


def test_a_larger_budget_takes_several_rates_to_the_end():
    rounds, loss, cost = on_quadratic(budget=6, **RUN)
    assert len(rounds[-1].outcomes) > 2
    assert cost <= 6
    assert loss <= on_quadratic(**RUN)[1]


def test_on_a_flat_start_training_begins_below_the_rates_that_do_harm():
    def saddle(branch, step):
        """Nothing is gained in the first 60 steps, and then only by rates near 0.03."""
        harm = (branch.lr / 0.3) ** 2 * bool(step)
        return 1 + harm - (step > 60) * 0.5 / (1 + math.log(branch.lr / 0.03) ** 4)

    controller, _ = controller_for(lr=1e-4, **RUN)
    rounds = play(controller, Scripted(saddle))
    assert "no probe clearly lowered" in rounds[0].reason
    assert rounds[-1].winner.score < 0.55


class Collapsing(Scripted):
    """After step 300, rates above `limit` throw the loss back to where it began."""

    def __init__(self, limit):
        def score(branch, step):
            is_lost = not step or (step > 300 and branch.lr > limit)
            return 3.0 if is_lost else bowl(branch, step)

        super().__init__(score)

    def _reading(self, branch, request):
        result = super()._reading(branch, request)
        return EvalResult(**vars(result) | {"train": {"loss": self.score(branch, request.until)}})


def test_a_round_that_undoes_the_progress_is_repeated_at_a_lower_rate():
    controller, clock = controller_for(**RUN)
    rounds = play(controller, trainer := Collapsing(limit=0.05))
    [repeated] = [round for round in rounds if "rose steeply" in round.reason]
    assert repeated.winner.branch.lr < 0.05 < repeated.outcomes[0].branch.lr
    assert rounds[-1].winner.score < 2  # without the repeat it is 3
    assert trainer.steps <= 2 * clock.total


def test_a_repeat_that_the_budget_cannot_pay_for_is_refused():
    controller, clock = controller_for(strategy="greedy", budget=1, **RUN)
    trainer = Scripted(lambda branch, step: None if step > 400 and branch.lr > 0.05 else 1.0)
    with pytest.raises(RunError, match="budget leaves no room"):
        play(controller, trainer)
    assert trainer.steps <= clock.total


def test_exact_ties_do_not_raise_the_rate():
    controller, _ = controller_for(bracket=False, gammas=[0.5, 1, 2], **RUN)
    rounds = play(controller, Scripted(lambda branch, step: 1.0))
    assert {round.winner.branch.lr for round in rounds} == {0.1}


@pytest.mark.parametrize(("spread", "winner"), [(0.1, 1), (0.001, 0.5)])
def test_a_gap_within_the_paired_noise_goes_to_the_higher_rate(spread, winner):
    class Noisy(Scripted):
        def _reading(self, branch, request):
            result = super()._reading(branch, request)
            score, sign = self.score(branch, 0), 1 if branch.gamma == 1 else -1
            losses = tuple(score + sign * spread * (-1) ** batch for batch in range(8))
            return EvalResult(
                **vars(result) | {"batch_losses": dict.fromkeys(result.valid, losses)}
            )

    listed = {"gammas": [0.5, 1], "horizon": 4, "pruner": "none"}
    controller, _ = controller_for(bracket=False, **listed, **RUN)
    rounds = play(controller, Noisy(lambda branch, step: 1 + 0.02 * (branch.gamma == 1)))
    assert rounds[0].winner.branch.gamma == winner
