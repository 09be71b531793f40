import itertools
import math
import random
import re
import statistics

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.linear_model import LinearRegression

import lrsearch
from lrsearch.analysis.effects import ScoredBranch, fit
from tests.analysis import real
from tests.analysis.simulated import simulate
from tests.tiny import greedy, make_task


def fitted(samples, reference=None):
    found = fit(samples, [reference or {}])
    return {(each.dimension, each.value): (each.effect, each.noise) for each in found}


def bowl(values):
    return 3 * (values["a"] - 1) ** 2 + 0.5 * (values["b"] + 2) ** 2 + len(values["c"])


@given(st.lists(st.floats(-100, 100), min_size=2, max_size=2), st.randoms())
def test_the_effects_in_a_known_quadratic_whatever_the_parents_levels(levels, random):
    grid = [
        dict(zip("abc", values, strict=True))
        for values in itertools.product([0, 1, 3], [-2, 0], [[8], [8, 8]])
    ]
    samples = [
        ScoredBranch(parent, values, level + bowl(values))
        for parent, level in enumerate(levels)
        for values in random.sample(grid, 10)
    ]
    found = {(e.dimension, str(e.value)): e.effect for e in fit(samples, [grid[0]])}
    assert found == pytest.approx(
        {("a", "1"): -3, ("a", "3"): 9, ("b", "0"): 2, ("c", "[8, 8]"): 1}
    )


def test_moves_that_only_come_together_are_not_told_apart():
    rows = [(0, 0, 0), (1, 1, 0), (0, 0, 1), (1, 1, 1)]
    samples = [ScoredBranch(None, dict(zip("abc", row, strict=True)), sum(row)) for row in rows]
    assert fitted(samples).keys() == {("c", 1)}


def test_branches_of_different_parents_are_not_compared():
    assert not fitted([ScoredBranch(parent, {"a": parent}, parent) for parent in range(3)])


def test_drawn_numbers_show_a_best_value_in_the_middle_of_their_range():
    draw = random.Random(0)
    rates, idle = np.geomspace(1e-4, 1, 24).tolist(), [*range(24)]
    scores = [(math.log10(rate) + 2) ** 2 + draw.gauss(0, 0.1) for rate in rates]
    draw.shuffle(idle)
    rows = [{"lr": rate, "idle": other} for rate, other in zip(rates, idle, strict=True)]
    found = list(
        fit([ScoredBranch(0, *pair) for pair in zip(rows, scores, strict=True)], rows[12:])
    )
    low, high = (each for each in found if each.dimension == "lr")
    assert (low.value, low.reference, high.value) == (rates[3], rates[11], rates[19])
    assert low.is_clear and high.is_clear and min(low.effect, high.effect) > 0
    assert not any(each.is_clear for each in found if each.dimension == "idle")
    thirds = np.array([[n < 8, n >= 16, i < 8, i >= 16] for n, i in enumerate(idle)], float)
    expected = LinearRegression().fit(thirds, scores).coef_[:2]
    assert [low.effect, high.effect] == pytest.approx(expected)


def test_few_draws_claim_no_clear_effect():
    rows = [{"a": a, "b": b} for a, b in ((1, 4), (2, 1), (3, 3), (4, 2))]
    found = list(fit([ScoredBranch(0, row, row["a"], (0, 1, 2)) for row in rows], rows))
    assert found and not any(each.is_clear for each in found)


def test_the_noise_is_how_far_the_effect_moves_with_other_validation_data():
    draw, found = random.Random(0), []
    rows = [{"a": a, "b": b, "c": a ^ b} for a in (0, 1) for b in (0, 1)]
    for _ in range(200):
        hard = [draw.gauss(0, 5) for _ in range(12)]  # the same batches are hard for all siblings
        losses = [tuple(h + row["a"] + draw.gauss(0, 0.3) for h in hard) for row in rows]
        samples = [
            ScoredBranch(0, r, statistics.fmean(x), x) for r, x in zip(rows, losses, strict=True)
        ]
        found.append(fitted(samples)["a", 1])
    effects, errors = zip(*found, strict=True)
    assert statistics.fmean(effects) == pytest.approx(1, abs=0.025)
    assert statistics.fmean(errors) == pytest.approx(statistics.stdev(effects), rel=0.15)


def test_moves_that_interact_are_not_taken_for_noise():
    rows = [{"a": a, "b": b} for a in (0, 1) for b in (0, 1)]
    scores = [row["a"] * (1 + 4 * row["b"]) for row in rows]
    samples = [ScoredBranch(0, r, s, (s - 1, s, s + 1)) for r, s in zip(rows, scores, strict=True)]
    assert fitted(samples)["a", 1] == pytest.approx((3, 0))


def test_a_sampler_gives_each_dimension_an_effect_from_one_step(runs):
    effects = runs("ranges").effects
    assert set(effects.dimension) == {"lr", *real.RANGES}
    assert set(effects.groupby(["round", "dimension"]).epoch.nunique()) == {1}


def test_the_effect_and_noise_are_those_of_two_plain_runs():
    result = greedy(epochs=1, gammas=[0.01, 0.1, 1], pruner="none")

    def losses(rate):
        model = lrsearch.search(task=make_task(rate), epochs=1, strategy="fixed", quiet=True).model
        with torch.no_grad():
            each = [(model(x), y) for x, y in make_task().valid_loader]
        return [torch.nn.functional.cross_entropy(*pair, reduction="none") for pair in each]

    row = result.effects.set_index("value").loc[0.0005]
    gaps = [low - high for low, high in zip(losses(0.0005), losses(row.reference), strict=True)]
    assert row.effect == pytest.approx(torch.cat(gaps).mean().item(), rel=1e-4)
    assert row.noise == pytest.approx(stats.sem([gap.mean() for gap in gaps]), rel=1e-3)


def test_pruned_moves_are_measured_where_they_were_pruned():
    result = greedy(epochs=1, gammas=[0.1, 0.3, 1, 3], pruner="median")
    branches, effects = result.branches, result.effects
    assert "pruned" in set(branches.state)
    assert len(effects) == len(branches) - 1
    assert set(effects.epoch) <= set(branches.end_epoch)


def test_a_setting_that_does_nothing_has_no_effect_and_the_verdict_says_so(runs):
    result = runs("hostile")
    idle = result.effects.query("dimension != 'lr'")
    assert len(idle) == 2 and not idle.effect.any()
    card = result._repr_html_()
    assert re.search(r"lr, at epoch 1: [^<]* did clearly (better|worse) than", card)
    assert re.search(
        r"<div>=1\+1.*made no clear difference.*all 2 rounds, it made a clear difference in 0", card
    )


def test_variants_are_compared_at_their_best_rates(runs):
    result = runs("optimizers")
    best = result.branches.query("round == 2").groupby("optimizer.name").score.min()
    rows = list(result.effects.query("dimension == 'optimizer.name'").itertuples())
    assert [row.effect for row in rows] == pytest.approx(
        [best[r.value] - best[r.reference] for r in rows]
    )
    assert len(rows) == len(best) - 1 > 0


def test_the_effect_of_a_rate_is_measured_within_one_variant(runs):
    result = runs("optimizers")
    for row in result.effects.query("dimension == 'lr'").itertuples():
        branches = result.branches.query(f"round == {row.round}")
        winner = branches.query("state == 'won'")["optimizer.name"].item()
        assert {row.reference, row.value} <= set(branches.lr[branches["optimizer.name"] == winner])
    assert "lr" in set(result.effects.dimension)


def test_a_run_that_never_forked_has_no_effects():
    result = simulate(strategy="fixed")
    assert result.effects.empty and "noise" in result.effects
    with pytest.raises(lrsearch.InputError, match="no round in which"):
        result.plot.effects()
