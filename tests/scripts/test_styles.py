"""Scripts of six styles under the hook, against the same script run by hand at twice the rate."""

import shutil
from pathlib import Path

import pytest

from benchmarks.scripts.forked import by_hand
from lrsearch.execution.scripts.own_run import run_to_the_end
from lrsearch.execution.scripts.survey import survey
from tests.scripts.tools import (
    copy_style,
    files,
    launcher_of,
    losses_of_a_trial,
    printed_losses,
    scored,
)

pytestmark = pytest.mark.usefixtures("forks")
RATE = 2**-6


@pytest.mark.parametrize(
    ("style", "optimizers", "length"),
    [
        ("by_steps", ("AdamW",), None),
        ("by_epochs", ("SGD",), 60),
        ("adversarial", ("RMSprop", "Adam"), None),
        ("closure", ("LBFGS",), None),
        ("wrapped", ("Adam",), None),
        pytest.param("compiled", ("Adam",), 60, marks=pytest.mark.slow),
    ],
)
def test_a_factor_gives_the_run_of_that_rate(style, optimizers, length, capfd):
    copy_style(style)
    before = files()
    with launcher_of("python", "train.py", RATE) as launcher:
        facts = survey(launcher, {})
        trial_losses = losses_of_a_trial(launcher, 30, factor=2)
        half, whole = scored(launcher, facts, 2 * RATE, 20, 50)
    assert files() == before
    assert (facts.own_rate, facts.optimizers) == (pytest.approx(RATE, rel=1e-2), optimizers)
    assert (facts.steps if facts.steps_from != "nothing" else None) == length
    assert whole.valid["mean"]["loss"] < half.valid["mean"]["loss"] or style == "adversarial"

    last = run_to_the_end(launcher.study, facts, {"lr": 2 * facts.own_rate}, Path.cwd())
    last_losses = printed_losses(capfd.readouterr().out)
    shutil.rmtree("out", ignore_errors=True)
    expected = printed_losses(by_hand("train.py", 2 * RATE))
    assert (last.exit_code, last.steps) == (0, 60)
    assert last_losses == expected
    assert trial_losses == pytest.approx(expected[:30], rel=1e-5, abs=1e-6)
