"""The model `tabular`, trained by a plain loop."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lrsearch.zoo.build import rebuild_model
from lrsearch.zoo.models.tabular import NumberEmbedding
from tests.zoo.samples import build, everything, fit, study_of

DATA = {"name": "table", "path": "t.csv", "target": "y", "batch_size": 200}
SMALL = {"name": "tabular", "hidden": [32], "members": 2, "dropout": 0}
ROWS = 1000


@pytest.fixture
def table(tmp_path):
    def task(columns, model=SMALL, **keys):
        pd.DataFrame(columns).to_csv(tmp_path / "t.csv", index=False)
        return build(tmp_path, data=DATA, model=model, optimizer={"lr": 0.02}, **keys)

    return task


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def accuracy(task, epochs=15):
    outputs, targets = fit(task, epochs)
    return (outputs.argmax(1) == targets).float().mean()


def test_it_finds_a_band_in_a_column_whose_outliers_blind_an_mlp(table, rng):
    x = rng.random(ROWS)
    columns = {"x": np.where(rng.random(ROWS) < 0.03, 1e12, x), "y": (x > 0.3) & (x < 0.7)}
    assert accuracy(table(columns)) > 0.9
    assert accuracy(table(columns, "mlp")) < 0.7


def test_it_tells_more_than_a_hundred_levels_and_an_empty_cell_apart(table, rng):
    level, empty = np.arange(3 * ROWS) % 150, rng.random(3 * ROWS) < 0.5
    columns = {"c": [f"c{n}" for n in level], "x": np.where(empty, np.nan, 5.5)}
    assert accuracy(table(columns | {"y": (level % 2 == 0) & empty}), 6) > 0.97


def test_it_does_not_learn_rare_levels_by_heart(table, rng):
    x = rng.normal(size=ROWS)
    columns = {"x": x, "y": x + rng.normal(size=ROWS)}
    junk = {"c": [f"c{n}" for n in rng.integers(0, 250, ROWS)]}
    clean, noisy = (torch.dist(*fit(table(each), 15)) for each in (columns, columns | junk))
    assert noisy < 1.05 * clean


def test_it_finds_the_one_column_that_matters_among_a_hundred(table, rng):
    columns = {f"x{n}": rng.normal(size=300) for n in range(100)}
    assert accuracy(table(columns | {"y": abs(columns["x7"]) > 0.7}), 30) > 0.85


def test_eval_mode_gives_the_mean_of_the_members_that_training_draws(table, rng):
    task = table({"x": rng.random(50), "y": rng.random(50)})
    row = everything(task.valid_loader)[0].abs().amax(0, keepdim=True)
    drawn = task.model.train()(row.expand(64, 1)).detach().flatten()
    assert drawn.max() - drawn.min() > 1e-3
    mean = (drawn.max() + drawn.min()).item() / 2
    assert task.model.eval()(row).item() == pytest.approx(mean, abs=1e-6)


def test_it_is_rebuilt_from_json_and_exported_for_any_batch_size(table, rng):
    task = table({"x": rng.random(60), "c": list("abc") * 20, "y": rng.random(60)})
    expected, inputs = fit(task, 2)[0], everything(task.valid_loader)[0]
    model = rebuild_model(
        study_of(data=DATA, model=SMALL), json.loads(json.dumps(task.about)), None
    )
    model.load_state_dict(task.model.state_dict())
    shapes = ({0: torch.export.Dim("batch")},)
    exported = torch.export.export(model.eval(), (inputs[:2],), dynamic_shapes=shapes).module()
    for count in (1, len(inputs)):
        torch.testing.assert_close(exported(inputs[:count]), expected[:count])
    assert exported(torch.tensor([[torch.inf, -1.0]])).isfinite().all()


@given(st.lists(st.floats(width=32, allow_nan=False), min_size=1, max_size=30), st.integers(1, 8))
def test_the_curve_of_any_column_is_finite_and_rises_with_rising_steps(values, bins):
    inputs = torch.tensor(sorted(values))[:, None]
    embedding = NumberEmbedding([0], bins, width=1).requires_grad_(False)
    embedding.fit(inputs)
    embedding.line.zero_()
    embedding.steps.fill_(1)
    curve = embedding(inputs).flatten()
    assert (curve.diff() >= -1e-6).all()
    assert curve.mean().item() == pytest.approx(0, abs=1e-5)
