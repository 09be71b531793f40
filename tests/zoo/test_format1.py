"""Runs of format 1 keep the reading of their built-in data.

Version 0.1.0 made `format-1`, which must never be made again or edited. Its table has a unit,
bounds, grades, mixed currencies, months, a constant column and a class "NA". `run` and `folds` were
stopped in their second round. The CSV files hold that version's predictions for `new.csv`: by `run`
as it is (`interrupted`), and by the same studies run without a stop (`finished`, `folds`).

`format-1-release` is as fixed. Its three runs were stopped after their first round: on a table
whose row numbers were learnt from, on masks whose value 255 was ignored, and on images whose
inversion was left out of validation. The CSV files hold the predictions of their latest weights.
"""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import lrsearch


@pytest.fixture(autouse=True)
def stored(tmp_path):
    shutil.copytree(Path(__file__).with_name("format-1"), tmp_path, dirs_exist_ok=True)


def assert_predicts(run, file):
    expected = pd.read_csv(file, keep_default_na=False)
    for inputs in ("new.csv", pd.read_csv("new.csv", keep_default_na=False)):
        pd.testing.assert_frame_equal(lrsearch.predict(run, inputs), expected, atol=1e-5)


def test_it_predicts_as_it_did():
    assert_predicts("run", "interrupted.csv")


def test_it_resumes_is_tested_and_is_replayed():
    result = lrsearch.run("study.yaml", output="run", quiet=True)
    assert_predicts(result, "finished.csv")
    scores = lrsearch.test("run", split="valid")
    assert scores["valid_loss"] == pytest.approx(result.summary["best_value"], rel=1e-4)
    assert_predicts(lrsearch.replay("run", quiet=True), "finished.csv")


@pytest.mark.slow
def test_folds_that_had_not_started_read_the_table_like_the_first():
    assert_predicts(lrsearch.run("study.yaml", folds=3, output="folds", quiet=True), "folds.csv")


def test_other_data_is_still_noticed():
    table = Path("table.csv")
    table.write_bytes(table.read_bytes().replace(b"r7,107", b"r7,108"))
    with pytest.raises(lrsearch.InputError, match="different run"):
        lrsearch.run("study.yaml", output="run", quiet=True)


def test_a_new_run_reads_by_todays_rules():
    with pytest.raises(lrsearch.InputError, match=r"'<0\.5' in column 'level'"):
        lrsearch.run("study.yaml", output="new", quiet=True)


@pytest.mark.parametrize(
    ("name", "inputs"),
    [("table", "table.csv"), ("masks", "scenes/images"), ("transform", "photos")],
)
def test_a_run_that_today_would_read_other_data_goes_on_as_it_began(name, inputs):
    shutil.copytree(Path(__file__).with_name("format-1-release"), ".", dirs_exist_ok=True)

    def assert_predicts_as(state, **types):
        found = lrsearch.predict(name, inputs, weights="latest")
        expected = pd.read_csv(f"{name}-{state}.csv", dtype=types)
        pd.testing.assert_frame_equal(found, expected, atol=1e-5, check_dtype=False)

    assert_predicts_as("interrupted", label=str)
    assert lrsearch.run(f"{name}.yaml", output=name, quiet=True).summary["status"] == "finished"
    assert_predicts_as("finished", label=int if name == "table" else str)
