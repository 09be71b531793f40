"""The rate that trials choose, on formulas in place of a script."""

import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lrsearch.config.study import Study
from lrsearch.core.protocols import Fork
from lrsearch.core.records import EvalResult, Objective, TrainRequest
from lrsearch.core.script_facts import ScriptFacts
from tests.controller.quadratic import build


def chosen(own, scores, decays=True, monitor="valid_loss"):
    """The rate, and the steps of all trials. `scores(rate, step)` gives a loss and a metric."""
    study = Study.model_validate({"task": "a.py:b", "epochs": 50, "search": {"budget": 1.6}})
    controller = build(study, 50, 40, {"lr": own}, Objective(monitor), trials_only=True)
    controller.info = replace(controller.info, script=ScriptFacts(decays=decays))
    rates = {}

    def result(id, step, kinds):
        loss, metric = scores(rates[id], step)
        noisy = tuple(loss + 0.003 * math.sin(batch * math.log(rates[id])) for batch in range(9))
        valid = {kind: {"loss": loss, "metric": metric} for kind in kinds}
        return EvalResult(id, step, valid=valid, batch_losses=dict.fromkeys(kinds, noisy))

    while round := controller.next_round():
        requests, answer = round.play(), None
        try:
            while True:
                request, answer = requests.send(answer), ()
                if isinstance(request, Fork):
                    rates |= {branch.id: branch.lr for branch in request.branches}
                elif isinstance(request, TrainRequest):
                    answer = [result(id, request.until, request.kinds) for id in request.branches]
        except StopIteration as end:
            controller.history.add(end.value)
    return controller.history.rounds[-1].next_values["lr"], controller.history.spent


def with_a_cliff(rate, step):
    """The best rate is 0.01. From 0.03 on the model collapses, and all rates end about alike."""
    if step and rate > 0.03:
        return (2.3 + 0.001 * math.sin(7 * math.log(rate)),) * 2
    return (2.4 - bool(step) * 2 / (1 + math.log(rate / 0.01) ** 2),) * 2


@given(st.floats(-6, 0.5))
def test_the_best_rate_is_found_from_far_away_within_the_budget(exponent):
    rate, steps = chosen(10**exponent, with_a_cliff)
    assert round(abs(math.log2(rate / 0.01)), 1) <= 1
    assert steps <= 1200


def test_the_scripts_own_rate_stays_if_no_other_is_clearly_better():
    def nearly_level(rate, step):
        return (2.4 - bool(step) * (2 - 1e-4 * math.log(rate / 0.01) ** 6 / 30),) * 2

    assert chosen(0.00777 / 2, nearly_level)[0] == 0.00777 / 2


def test_a_rate_that_never_decays_is_lowered_for_the_longer_run():
    assert chosen(0.00125, with_a_cliff, decays=False)[0] == pytest.approx(0.0046, rel=0.1)


@pytest.mark.parametrize(("share_kept", "low", "high"), [(1, 0.01, 0.01), (0.3, 0.0005, 0.001)])
def test_a_model_that_overfits_already_gets_a_rate_that_goes_no_further(share_kept, low, high):
    def scores(rate, step):
        loss = with_a_cliff(rate, step)[0]
        return loss, loss if loss > 1.5 else 1.5 - share_kept * (1.5 - loss)

    assert low <= chosen(0.01, scores, monitor="valid_metric")[0] <= high


def test_of_two_rates_that_tie_the_lower_wins():
    def with_a_tie(rate, step):
        return with_a_cliff(0.00995 if rate == 0.005 else rate, step)

    assert chosen(0.000625, with_a_tie)[0] == 0.005
