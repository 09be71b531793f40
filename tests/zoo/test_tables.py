import io
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lrsearch.core.errors import InputError
from lrsearch.zoo.tables.cells import Cells
from lrsearch.zoo.tables.sheet import Sheet
from tests.zoo.samples import build, everything, fit, houses, same

CLEAN = houses()
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def table(tmp_path):
    def task(content=CLEAN, study=None, **keys):
        raw = content if isinstance(content, bytes) else content.encode()
        (tmp_path / "x.csv").write_bytes(raw)
        data = {"name": "table", "path": "x.csv", "target": "price", **keys}
        return build(tmp_path, data=data, **study or {})

    return task


def column(*cells, delimiter=",", decimal=None):
    return Cells(Sheet(Path("x.csv"), {"a": cells}, range(2, 2 + len(cells)), delimiter), decimal)


def parquet():
    return pd.read_csv(io.StringIO(CLEAN)).to_parquet()


def test_a_regression_is_learnt_and_measured_in_its_own_units(table):
    task = table(study={"optimizer": {"lr": 0.01}})
    predictions, prices = task.postprocess(*fit(task, 60))
    assert (task.about["kind"], task.metrics) == ("regression", ["mae", "r2"])
    assert prices.min() > 60_000
    assert (predictions - prices).abs().mean() < 0.2 * prices.std()


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(lambda: GERMAN, id="semicolons and decimal commas"),
        pytest.param(lambda: CLEAN.replace(",", "\t"), id="tabs"),
        pytest.param(lambda: "\ufeff" + CLEAN.replace("\n", "\r\n"), id="BOM and CRLF"),
        pytest.param(lambda: CLEAN.encode("cp1252"), id="Windows-1252"),
        pytest.param(lambda: CLEAN.encode("utf-16"), id="UTF-16"),
        pytest.param(lambda: "sep=;\n" + GERMAN, id="Excel's hint"),
        pytest.param(lambda: "House price list;;;;\nMay, 2024\n\n" + GERMAN, id="titles"),
        pytest.param(lambda: CLEAN.replace("\nh3,", "\n\n,,,,\nh3,") + "\n\n", id="empty rows"),
        pytest.param(lambda: CLEAN.replace("\n", ",,\n"), id="empty columns"),
        pytest.param(lambda: CLEAN.replace(",", " , "), id="spaces"),
        pytest.param(lambda: CLEAN.replace(",,", ",N/A,"), id="N/A"),
        pytest.param(lambda: CLEAN.replace("price", "Price").replace("Ulm", "ULM", 2), id="case"),
        pytest.param(lambda: re.sub(r"(\d+)(\d{3}\.\d\d)", r'"$\1,\2"', CLEAN), id="money"),
        pytest.param(parquet, id="Parquet"),
    ],
)
def test_files_as_people_have_them_give_the_result_of_a_clean_one(table, content):
    assert same(everything(table(content()).train_loader), everything(table().train_loader))


def test_statistics_come_from_the_training_rows_alone(table, tmp_path):
    (tmp_path / "v.csv").write_text("town,area,age,price\nParis,1e6,,5\nBonn,50,3,7\n")
    task = table(valid="v.csv")
    area, age, town = task.about["table"]["features"]
    assert area["mean"] == pytest.approx(pd.read_csv(io.StringIO(CLEAN))["area"].mean())
    assert age["gaps"]
    assert town["levels"] == ["bonn", "köln", "ulm"]
    inputs = everything(task.valid_loader)[0]
    assert inputs[inputs[:, 0].argmax(), 1:].tolist() == [0, 1, 0, 0, 0]


def test_columns_take_the_roles_they_are_given(table):
    def types(**keys):
        return {each["name"]: each["type"] for each in table(**keys).about["table"]["features"]}

    assert types() == {"area": "number", "age": "number", "town": "category"}
    assert types(ignore="area", categorical="age", group="town") == {"age": "category"}
    assert types(features=["area"]) == {"area": "number"}


def test_a_column_that_is_left_out_is_reported(table):
    assert "different in every row: name." in table(CLEAN.replace("id", "name")).about["notes"][-1]


def test_whole_numbers_are_classes_unless_said_otherwise(table):
    content = "x,price\n" + "".join(f"{row},{row % 11}\n" for row in range(66))
    assert list(table(content).class_to_index) == [str(number) for number in range(11)]
    assert table(content, kind="regression").class_to_index is None
    assert table(content, {"loss": "mse"}).about["kind"] == "regression"
    assert table(study={"loss": "mse"}, target="town").about["kind"] == "classification"


def test_a_split_in_time_order(table):
    days = np.random.default_rng(0).permutation(30) + 1
    content = "day,x,price\n" + "".join(f"{day}.01.2024,1,{day}.5\n" for day in days)
    task = table(content, time="day")
    prices = task.postprocess(*[everything(task.valid_loader)[1]] * 2)[0].flatten()
    assert torch.allclose(prices.sort().values, torch.arange(25.5, 31))


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        (CLEAN, {"target": "prize"}, "data.target: .* no column 'prize'; did you mean 'price'"),
        ("Title\n\n" + GERMAN, {"target": "cost"}, "choose from age, area, id, price, town"),
        (CLEAN, {"features": ["price"]}, "'price' is a target"),
        (CLEAN + "h,1,2,Ulm,\n", {}, "x.csv:62: has no value in column 'price'"),
        (CLEAN + "h,big,2,Ulm,3\n", {}, "x.csv:62: 'big' in column 'area' is not a number"),
        (CLEAN + "h,inf,2,Ulm,3\n", {}, "x.csv:62: 'inf' in column 'area'"),
        (CLEAN + "Total,1,2,,3\n", {}, "x.csv:62: looks like a row of totals"),
        (CLEAN + "h,1,2\n", {}, "x.csv:62: has 3 cells, but the header on line 1 has 5"),
        (CLEAN + "h,1,5,2,Ulm,3\n", {}, "x.csv:62: has 6 cells"),
        (CLEAN.replace(",Bonn,", ',"Bonn,', 1), {}, "x.csv:3: a quote is never closed"),
        (CLEAN.replace("age", "area"), {}, "two columns are called 'area'"),
        (CLEAN.replace("Ulm", "ulm", 1), {"target": "town"}, "x.csv:7: class 'Ulm' is spelt 'ulm'"),
        ("area,price\n", {}, "has a header but no rows"),
        ("", {}, "is empty"),
        (b"PK\x03\x04", {}, "save the table as CSV"),
        (b"PAR1", {}, "damaged Parquet"),
        (b"a,price\n\x81\x8d,1\n", {}, "x.csv:2: is not UTF-8 text; set data.encoding"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_what_is_broken_is_named_with_its_line(table, content, keys, message):
    with pytest.raises(InputError, match=message):
        table(content, **keys)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.integers(-(10**9), 10**9), min_size=1, max_size=5),
    st.sampled_from([".,", ",.", ", ", ".'"]),
)
def test_numbers_read_back_in_any_country(cents, marks):
    cells = [f"{each / 100:,.2f}".translate(str.maketrans(".,", marks)) for each in cents]
    assert column(*cells, delimiter=";").numbers("a").tolist() == [each / 100 for each in cents]


def test_an_accountants_numbers():
    cells = column("(1,200.50)", "3.5-", "\u22122", "12%", "€ 7", "\uff11\uff12")
    assert cells.numbers("a").tolist() == [-1200.5, -3.5, -2, 0.12, 7, 12]


def test_a_class_with_one_sample_is_pointed_out(table):
    notes = table(CLEAN.replace("Bonn", "Bon", 1), target="town").about["notes"]
    assert "At most one training sample, so perhaps misspelt: 'Bon'." in notes


def test_an_ambiguous_number_is_refused_until_the_study_decides():
    with pytest.raises(InputError, match=r"x.csv:3: '1,234' .* set data.decimal"):
        column("12", "1,234").numbers("a")
    assert column("1,234", decimal=",").numbers("a") == [1.234]
    assert column("1,234", decimal=".").numbers("a") == [1234]


def test_an_ambiguous_date_is_refused():
    with pytest.raises(InputError, match=r"x.csv:3: '01/02/2024' .* day or month first"):
        column("01/01/2024", "01/02/2024").dates("a")
    assert np.diff(column("01/02/2024", "13/02/2024").dates("a")) == [12]
