import bz2
import csv
import gzip
import io
import lzma
import re
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lrsearch.core.errors import InputError
from lrsearch.zoo.serving.description import describe
from lrsearch.zoo.serving.predictions import Predictor, as_csv
from lrsearch.zoo.tables import delimited
from lrsearch.zoo.tables.sheet import ReadOptions
from tests.tiny import command
from tests.zoo.samples import build, everything, fit, houses, same, study_of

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


@pytest.fixture(scope="module")
def clean_batches(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    (folder / "x.csv").write_text(CLEAN, "utf-8")
    data = {"name": "table", "path": "x.csv", "target": "price"}
    return everything(build(folder, data=data).train_loader)


def frame():
    return pd.read_csv(io.StringIO(CLEAN))


def predicted(task, rows, **keys):
    study = study_of(data={"name": "table", "path": "x.csv", "target": "price"}, **keys)
    return Predictor(describe([(study, task.about)]), [task.model.eval()], importer=None)(rows)


def workbook(startrow=0, **sheets):
    with pd.ExcelWriter(content := io.BytesIO(), engine="openpyxl") as book:
        for name, rows in sheets.items():
            rows.to_excel(book, sheet_name=name, index=False, startrow=startrow)
    return content.getvalue()


def zipped(**files):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("__MACOSX/._a.csv", "")
        for name, text in files.items():
            archive.writestr(f"{name}.csv", text)
    return content.getvalue()


def as_r_writes():
    rows = frame().to_csv(sep=" ", quoting=csv.QUOTE_NONNUMERIC, na_rep="NA")
    return rows.removeprefix('"" ')


def test_a_regression_is_learnt_and_measured_in_its_own_units(table):
    task = table(study={"optimizer": {"lr": 0.01}})
    predictions, prices = task.postprocess(*fit(task, 60))
    assert (task.about["targets"]["kind"], task.metrics) == ("regression", ["mae", "r2"])
    assert prices.min() > 60_000
    assert (predictions - prices).abs().mean() < 0.2 * prices.std()


@pytest.mark.slow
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
        pytest.param(
            lambda: CLEAN.replace("\nh3,", "\nid,area,age,town,price\nh3,"), id="2 headers"
        ),
        pytest.param(lambda: CLEAN.replace("\nh3,", "\n# checked\nh3,"), id="a comment"),
        pytest.param(lambda: CLEAN.replace(",,", ",N/A,"), id="N/A"),
        pytest.param(lambda: CLEAN.replace("price", "Price").replace("Ulm", "ULM", 2), id="case"),
        pytest.param(lambda: re.sub(r"(\d+)(\d{3}\.\d\d)", r'"$\1,\2"', CLEAN), id="money"),
        pytest.param(lambda: frame().to_parquet(), id="Parquet"),
        pytest.param(lambda: frame().astype({"town": "category"}).to_parquet(), id="categorical"),
        pytest.param(lambda: frame().to_json(orient="records"), id="JSON"),
        pytest.param(lambda: frame().to_json(orient="records", lines=True), id="JSON lines"),
        pytest.param(lambda: workbook(2, About=pd.DataFrame(["Hello"]), Sales=frame()), id="xlsx"),
        pytest.param(lambda: gzip.compress(GERMAN.encode("cp1252")), id="gzip"),
        pytest.param(lambda: bz2.compress(CLEAN.encode()), id="bzip2"),
        pytest.param(lambda: lzma.compress(CLEAN.encode()), id="xz"),
        pytest.param(lambda: pa.compress(CLEAN.encode(), "zstd", asbytes=True), id="zstd"),
        pytest.param(lambda: zipped(a=CLEAN), id="zip"),
        pytest.param(lambda: frame().to_string(index=False), id="aligned with spaces"),
        pytest.param(lambda: "# " + frame().to_csv(sep=" ", index=False, na_rep="."), id="NumPy"),
        pytest.param(lambda: frame().to_string(na_rep=""), id="aligned, with gaps and row labels"),
        pytest.param(as_r_writes, id="R"),
        pytest.param(lambda: re.sub("(id|price)", r"'\1'", CLEAN), id="names in single quotes"),
        pytest.param(lambda: CLEAN.replace(",Ulm", ', "Ulm"'), id="a space before a quote"),
        pytest.param(lambda: CLEAN.replace(",,", ",unknown,"), id="unknown"),
        pytest.param(lambda: re.sub(r"(h\d+,[\d.]+)", r"\1 m²", CLEAN), id="a unit"),
        pytest.param(lambda: CLEAN.replace("\n", ",checked\n"), id="a constant column"),
        pytest.param(lambda: f"```csv\n{CLEAN}```\n", id="Markdown"),
    ],
)
def test_files_as_people_have_them_give_the_result_of_a_clean_one(table, content, clean_batches):
    assert same(everything(table(content()).train_loader), clean_batches)


def test_statistics_come_from_the_training_rows_alone(table, tmp_path):
    (tmp_path / "v.csv").write_text("town,area,age,price\nParis,1e6,,5\nBonn,50,3,7\n")
    task = table(valid="v.csv")
    area, age, town = task.about["table"]["features"]
    assert area["center"] == pytest.approx(pd.read_csv(io.StringIO(CLEAN))["area"].mean())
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
    assert "different in nearly every row: name." in table(CLEAN.replace("id", "name")).notes[-1]


def test_whole_numbers_are_classes_unless_said_otherwise(table):
    content = "x,price\n" + "".join(f"{row},{row % 11}\n" for row in range(66))
    assert list(table(content).class_to_index) == [str(number) for number in range(11)]
    assert table(content, kind="regression").class_to_index is None
    assert table(content, {"loss": "mse"}).about["targets"]["kind"] == "regression"
    assert table(study={"loss": "mse"}, target="town").about["targets"]["kind"] == "classification"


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
        (b"PK\x03\x04", {}, "x.csv: cannot be read as a table: it is damaged"),
        (gzip.compress(CLEAN.encode())[:200], {}, "damaged or incomplete"),
        (zipped(a=CLEAN, b=CLEAN), {}, "holds a.csv, b.csv; unpack the one"),
        (b'[{"price": 1},]', {}, "should be a JSON list of rows"),
        (CLEAN.replace(",", ":"), {}, "set data.delimiter"),
        ("area,price\n1,NA\n2,\n", {}, "no row has a value in column 'price'"),
        (CLEAN + "h,1,2,Ulm,<5\n", {}, "x.csv:62: '<5' in column 'price' .* data.kind"),
        ("x,price\n" + "1,Jan 5 2024\n2,Feb 7 2024\n" * 9, {}, "'price' holds dates"),
        (
            "x town price\n" + "1 Bad Bad Ems 3\n" * 9,
            {},
            "x.csv:1: looks like a header with spaces",
        ),
        (
            CLEAN,
            {"target": "town", "classes": ["Ulm", "Bonn"]},
            "x.csv:2: class 'Köln' is not among",
        ),
        (b"PAR1", {}, "damaged Parquet"),
        (b"a,price\n\x81\x8d,1\n", {}, "x.csv:2: is not UTF-8 text; set data.encoding"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_what_is_broken_is_named_with_its_line(table, content, keys, message):
    with pytest.raises(InputError, match=message):
        table(content, **keys)


def test_a_class_with_one_sample_is_pointed_out(table):
    notes = table(CLEAN.replace("Bonn", "Bon", 1), target="town").notes
    assert "At most one training sample, so perhaps misspelt: 'Bon'." in notes


@pytest.mark.slow
@pytest.mark.parametrize("marker", ["", "NA", "NaN", "null", "?"])
@pytest.mark.parametrize("target", ["price", "town"])
@pytest.mark.parametrize("form", ["csv", "parquet", "xlsx"])
def test_rows_without_a_target_are_left_out_and_counted(table, marker, target, form):
    rows = frame().astype({target: str})
    rows.loc[[3, 17], target] = marker
    write = {
        "csv": lambda: rows.to_csv(index=False),
        "parquet": rows.to_parquet,
        "xlsx": lambda: workbook(Sales=rows),
    }
    task = table(write[form](), target=target)
    clean = table(frame().drop([3, 17]).to_csv(index=False), target=target)
    assert same(everything(task.train_loader), everything(clean.train_loader))
    assert task.class_to_index == clean.class_to_index
    assert any(note.startswith("Left out 2 of 60 rows") for note in task.notes)


def test_none_and_a_minus_can_be_classes(table):
    content = CLEAN.replace("Ulm", "None").replace("Bonn", "-")
    assert list(table(content, target="town").class_to_index) == ["-", "Köln", "None"]


def test_the_notes_say_how_each_column_was_read(table):
    rows = frame().assign(
        house_id=range(100, 160),
        weight=[f"{n}.5 kg" for n in range(60)],
        sold=[f"{n % 28 + 1}/03/2024" for n in range(60)],
        grade=["1", "2-", "2+", "3"] * 15,
        agent="Ann",
    )
    notes = table(rows.to_csv(index=False), ignore="town").notes
    assert "Numbers: area, age, weight (in kg)." in notes
    assert "Dates: sold (day first)." in notes
    assert "Categories: grade (4)." in notes
    assert notes[-2].startswith(
        "Not learnt from: id (names the rows), town (data.ignore), house_id"
    )
    assert notes[-1].endswith("different in nearly every row: agent.")
    warned = [note.split()[1] for note in notes if note.startswith("Warning:")]
    assert warned == ["grade"]


@pytest.mark.parametrize(
    ("name", "values", "is_identifier"),
    [
        ("PassengerId", [7 * n % 50 for n in range(60)], True),
        ("humid", [7 * n % 50 for n in range(60)], False),
        ("number_of_rooms", [n % 5 for n in range(60)], False),
    ],
)
def test_an_identifier_draws_a_warning(table, name, values, is_identifier):
    notes = table(frame().assign(**{name: values}).to_csv(index=False)).notes
    assert any(f"{name} looks like an identifier" in note for note in notes) == is_identifier


def test_check_shows_the_columns_and_a_quiet_run_still_warns():
    frame().rename(columns={"age": "house_id"}).to_csv("x.csv", index=False)
    Path("s.yaml").write_text(
        "epochs: 1\nmodel: mlp\ndata: {name: table, path: x.csv, target: price}"
    )
    assert "Numbers: area, house_id.\nCategories: town (3)." in command("check", "s.yaml").out
    assert "warning: house_id looks like an identifier" in command("run", "s.yaml", "--quiet").err


@pytest.mark.parametrize("side", "<>")
def test_aligned_cells_may_hold_spaces(table, side):
    rows = frame().replace({"Ulm": "Bad Ems 2", "Bonn": "< 10 km"}).astype(object).fillna("")
    rows = rows.rename(columns={"age": "age in years"})
    lines = ["".join(f"{cell:{side}14}" for cell in row) for row in [rows.columns, *rows.values]]
    task, clean = table("\n".join(["Houses", *lines])), table(rows.to_csv(index=False))
    assert task.about["table"] == clean.about["table"]
    assert same(everything(task.train_loader), everything(clean.train_loader))


def test_the_study_can_state_classes_and_numbers(table):
    rows = frame().replace({"Ulm": "NA"}).assign(grade=["1", "2-", "3"] * 20)
    keys = {"target": "town", "classes": ["NA", "Köln", "Bonn"], "numeric": "grade"}
    task = table(rows.to_csv(index=False), **keys)
    assert task.about["class_counts"]["train"] == {"NA": 16, "Köln": 16, "Bonn": 16}
    assert everything(task.valid_loader)[1].tolist() == [
        keys["classes"].index(each) for each in rows.town[task.valid_loader.rows]
    ]
    assert task.about["table"]["features"][-1]["center"] == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    ("labels", "form"),
    [
        ([-1, 2, 10], "csv"),
        ([True, False], "parquet"),
        ([0.5, 1.5], "csv"),
        (["01", "02"], "csv"),
        (["1", "2"], "parquet"),
        (["1", "2"], "json"),
    ],
)
def test_predicted_labels_have_the_type_of_the_target(table, labels, form):
    rows = frame().assign(price=labels * (60 // len(labels)))
    write = {"csv": rows.to_csv, "parquet": rows.to_parquet}
    content = write.get(form, lambda: rows.to_json(orient="records"))()
    task = table(content, kind="classification")
    found = predicted(task, rows)
    assert found.label.dtype == rows.price.dtype
    assert set(found.label) <= set(labels)
    best = found.iloc[:, 2:].idxmax(axis=1).str.removeprefix("p_")
    assert pd.read_csv(io.StringIO(as_csv(found)), dtype=str).label.tolist() == best.tolist()


def test_outputs_that_are_probabilities_already_are_predicted_as_they_are(table, tmp_path):
    rows = frame().assign(big=lambda each: (each.area > 110) * 1)
    rows["ulm"] = (rows.town == "Ulm") * 1
    study = {"loss": "mse", "optimizer": {"lr": 0.01}}
    task = table(rows.to_csv(), study, target=["big", "ulm"], kind="classification")
    fit(task, 40)
    assert ((predicted(task, rows, **study).p_ulm > 0.5) == rows.ulm).all()

    (tmp_path / "soft.py").write_text(
        "from torch import nn\n"
        "def make(in_features): return nn.Sequential(nn.Linear(in_features, 3), nn.Softmax(1))"
    )
    task = table(study={"model": "soft.py:make", "loss": "mse"}, target="town")
    found = predicted(task, frame()).iloc[task.valid_loader.rows, 2:].to_numpy()
    assert found == pytest.approx(fit(task, 0)[0].numpy(), abs=1e-6)


def test_options_settle_what_the_file_leaves_open(table):
    clean = everything(table().train_loader)
    assert same(everything(table(CLEAN.replace(",", ":"), delimiter=":").train_loader), clean)
    assert same(everything(table(CLEAN.replace(",", "\t"), delimiter="tab").train_loader), clean)
    assert same(
        everything(table(CLEAN.encode("mac_roman"), encoding="mac_roman").train_loader), clean
    )
    years = workbook(Old=frame()[:30], New=frame())
    assert same(everything(table(years, sheet="New").train_loader), clean)
    with pytest.raises(InputError, match=r"Old, New have the same columns; set data\.sheet"):
        table(years)


def test_batches_are_what_pandas_makes_of_the_table(table):
    task = table()
    rows = frame().iloc[task.valid_loader.rows]
    trained = frame().iloc[task.train_loader.rows][["area", "age"]]
    scaled = ((rows[["area", "age"]] - trained.mean()) / trained.std(ddof=0)).fillna(0)
    expected = pd.concat([scaled, rows.age.isna(), pd.get_dummies(rows.town)], axis=1)
    assert everything(task.valid_loader)[0].numpy() == pytest.approx(expected.to_numpy(float))


@given(
    st.lists(st.lists(st.text('a1 ,;"\né'), min_size=2, max_size=2), min_size=1, max_size=12),
    st.sampled_from(",;\t"),
    st.integers(1, 60),
)
def test_what_csv_writes_is_read_back_wherever_blocks_end(rows, delimiter, block):
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter)
    writer.writerows([["n", "x", "y"], *([number, *row] for number, row in enumerate(rows))])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "_BLOCK", block)
        file = io.BytesIO(text.getvalue().encode())
        sheet = delimited.read_delimited(
            file, Path("x.csv"), ["x", "y"], ReadOptions(encoding="utf-8")
        )
    read = zip(*(sheet.cells(name).to_pylist() for name in "xy"), strict=True)
    assert list(map(list, read)) == [[cell.strip() for cell in row] for row in rows]
    heights = [1 + "".join(row).count("\n") for row in rows]
    assert sheet.lines.tolist() == (2 + np.cumsum([0, *heights[:-1]])).tolist()


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_an_accent_after_a_megabyte_of_ascii(encoding):
    text = "x,town\n" + "1.5,Bonn\n" * 150_000 + "2.5,Köln\n"
    sheet = delimited.read_delimited(
        io.BytesIO(text.encode(encoding)), Path("x"), ["x"], ReadOptions()
    )
    assert (sheet.cells("town")[-1].as_py(), sheet.lines[-1]) == ("Köln", 150_002)
