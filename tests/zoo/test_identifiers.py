"""Columns that number the rows are left out, whatever they are called, and measurements stay."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lrsearch.core.errors import StudyError
from lrsearch.zoo.tables.identifiers import _is_a_count
from tests.zoo.samples import build

ROWS = np.arange(200)
NOISE, OTHER_NOISE = np.random.default_rng(0).normal(size=(2, 200))
GAPPY = np.random.default_rng(0).integers(1, 6, 200).cumsum()
SPARSE = np.sort(np.random.default_rng(0).choice(10**8, 200, replace=False))


def features(base, column, target, order=ROWS, **keys):
    rows = pd.DataFrame({"n": column, "x": NOISE, "y": target}).iloc[order]
    rows.to_csv(base / "t.csv")  # with an unnamed index
    task = build(base, data={"name": "table", "path": "t.csv", "target": "y", **keys})
    return [each["name"] for each in task.about["table"]["features"]]


@pytest.mark.parametrize(
    "column",
    [ROWS, 5000 - 10.0 * ROWS, GAPPY, ROWS + 9000 * (ROWS > 90), [f"P{n:04}" for n in ROWS]],
    ids=["count", "descending floats", "deleted rows", "two series", "text"],
)
@pytest.mark.parametrize("target", [ROWS // 70, np.sort(OTHER_NOISE)], ids=["classes", "sorted"])
def test_row_numbers_that_give_the_target_away_are_left_out(tmp_path, column, target):
    assert features(tmp_path, column, target, order=NOISE.argsort()) == ["x"]


def test_row_numbers_that_tell_nothing_are_left_out_unless_asked_for(tmp_path):
    assert features(tmp_path, ROWS, OTHER_NOISE) == ["x"]
    assert features(tmp_path, ROWS, OTHER_NOISE, features=["n", "x"]) == ["n", "x"]


@pytest.mark.parametrize("column", [ROWS + 1820, ROWS // 3, SPARSE, ROWS / 8])
def test_measurements_stay_even_in_rising_order(tmp_path, column):
    assert features(tmp_path, column, ROWS + 20 * OTHER_NOISE) == ["n", "x"]


@pytest.mark.parametrize(("column", "target"), [(ROWS, ROWS + 20 * NOISE), (SPARSE, ROWS // 70)])
def test_what_may_be_either_and_matters_is_refused(tmp_path, column, target):
    with pytest.raises(StudyError, match=r"'n' seems to number the rows.*data\.numeric"):
        features(tmp_path, column, target)
    assert features(tmp_path, column, target, numeric="n") == ["n", "x"]


@settings(max_examples=200)
@given(st.integers(20, 3000), st.floats(0, 7), st.integers(0, 1000))
def test_rounded_measurements_are_no_count(rows, digits, seed):
    values = np.random.default_rng(seed).normal(0, 10**digits, rows).round()
    assert not _is_a_count(values)
