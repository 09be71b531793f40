"""`lrsearch init --data`."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lrsearch
from lrsearch.config.source import StudySource
from lrsearch.zoo.build import build_task
from tests.tiny import command
from tests.zoo.samples import houses, write_photos, write_scenes

ROWS = np.arange(300)
NOISE = np.random.default_rng(0).normal(size=300)


def init(data, *words, study="study.yaml"):
    printed = command("init", study, "--data", data, *words)
    assert printed.code == 0, printed.err
    return StudySource.read(Path(study)).validate()


def refusal(*words):
    printed = command("init", *words)
    assert printed.code == 2
    assert not Path("study.yaml").exists()
    return " ".join(printed.err.split())


def test_a_tables_study_learns_and_moves_with_its_data():
    Path("old/data").mkdir(parents=True)
    Path("old/data/houses.csv").write_text(houses(), "utf-8")
    study = init("old/data/houses.csv", "--target", "Price", study="old/studies/a.yaml")
    assert (study.model.name, study.data.path) == ("tabular", "../data/houses.csv")
    shutil.move("old", "new")
    result = lrsearch.run("new/studies/a.yaml", epochs=25, strategy="fixed", quiet=True)
    found = lrsearch.predict(result, "new/data/houses.csv").price
    prices = pd.read_csv("new/data/houses.csv").price
    assert (found - prices).abs().mean() < 0.3 * prices.std()


def test_no_target_is_guessed_and_no_file_is_overwritten():
    Path("h.csv").write_text("Houses, May\n\n" + houses(), "utf-8")
    assert "--target: 'id', 'area', 'age', 'town', 'price'." in refusal("--data", "h.csv")
    assert "did you mean 'price'" in refusal("--data", "h.csv", "--target", "prize")
    assert "need --data" in refusal("--target", "price")
    assert "there is no" in refusal("--data", "gone.csv", "--target", "price")
    assert "exists" in refusal("h.csv", "--data", "h.csv", "--target", "price")
    assert Path("h.csv").read_text("utf-8").startswith("Houses")


@pytest.mark.parametrize(
    ("labels", "words", "folds"),
    [
        (ROWS % 2, [], 4),
        (np.arange(3000) % 2, [], None),
        (ROWS == 7, [], None),
        (ROWS % 2, ["--set", "data.valid=0.3"], None),
    ],
    ids=["small", "large", "with a rare class", "with its own split"],
)
def test_a_small_table_gets_folds_if_it_can_be_cut_into_them(labels, words, folds):
    pd.DataFrame({"x": np.resize(NOISE, len(labels)), "y": labels}).to_csv("t.csv", index=False)
    assert init("t.csv", "--target", "y", *words).folds == folds


def test_what_a_file_leaves_open_is_settled_by_set():
    pd.DataFrame({"day": ["01/02/2024", "03/04/2024"] * 9, "y": NOISE[:18]}).to_csv("t.csv")
    assert "--set data." in refusal("--data", "t.csv", "--target", "y")
    study = init("t.csv", "--target", "y", "--set", "data.day_first=true", "--set", "folds=3")
    assert (study.data.day_first, study.folds) == (True, 3)


@settings(max_examples=10)
@given(
    st.sampled_from(["1e3", "007", "true", "null", "~", "1.50"])
    | st.text("a #:,[{'\"é%", min_size=1)
)
def test_any_name_stays_text(name):
    name = name.strip() or "y"
    pd.DataFrame({"x": NOISE[:20], name: NOISE[20:40]}).to_csv("2024", index=False)
    Path("study.yaml").unlink(missing_ok=True)
    data = init("2024", f"--target={name}").data
    assert (data.path, data.target) == ("2024", (name,))


@pytest.mark.parametrize(
    ("columns", "keys"),
    [
        ({"n": ROWS, "y": ROWS + 20 * NOISE}, {"id": "n"}),
        ({"id": ROWS, "n": ROWS, "y": ROWS // 100}, {"ignore": ("n",)}),
        ({"OrderId": ROWS**2 % 99_991, "y": NOISE}, {"id": "OrderId"}),
        ({"shop_id": ROWS % 30, "y": NOISE}, {"categorical": ("shop_id",)}),
        ({"patient_id": ROWS // 5, "y": ROWS // 5 % 2}, {"group": "patient_id"}),
        ({"class_id": ROWS % 3, "y": ROWS % 3}, {"ignore": ("class_id",)}),
    ],
)
def test_identifiers_get_a_role_and_the_study_builds_as_written(columns, keys):
    pd.DataFrame({"x": NOISE[::-1]} | columns).to_csv("t.csv", index=False)
    study = init("t.csv", "--target", "y")
    roles = {key: getattr(study.data, key) for key in ("id", "ignore", "categorical", "group")}
    assert {key: value for key, value in roles.items() if value} == keys
    used = [each["name"] for each in build_task(study, Path()).about["table"]["features"]]
    assert used == ["x", *keys.get("categorical", ())]


def test_photos_get_pretrained_weights_with_or_without_timm(monkeypatch):
    write_photos(Path("photos"), count=3, size=(90, 80))
    pytest.importorskip("timm")
    study = init("photos")
    assert (study.model.name, study.data.size) == ("timm/resnet18.a1_in1k", (80, 80))
    monkeypatch.setitem(sys.modules, "timm", None)
    model = init("photos", study="plain.yaml").model
    assert (model.name, model.weights) == ("resnet18", "DEFAULT")
    assert "is a folder" in command("init", "x.yaml", "--data", "photos", "--target", "y").err


@pytest.mark.slow
def test_the_study_for_photos_runs():
    pytest.importorskip("timm")
    write_photos(Path("photos"), count=5, size=(64, 64))
    init("photos")
    assert "is valid" in command("check", "study.yaml").out


def test_tiny_images_that_a_table_lists_get_a_small_cnn():
    files = sorted(write_photos(Path("photos")).glob("*/*"))
    pd.DataFrame(
        {
            "file": [each.relative_to("photos") for each in files],
            "colour": [each.parent.name for each in files],
        }
    ).to_csv("t.csv")
    study = init("t.csv", "--target", "colour")
    assert (study.data.name, study.data.root, study.model.name) == ("image_list", "photos", "cnn")
    assert list(build_task(study, Path()).class_to_index) == ["blue", "green", "red"]


@pytest.mark.parametrize(("folder", "border"), [("scenes", None), ("scenes/train", 255)])
def test_masks_get_a_unet_and_an_ignored_value_is_written_out(folder, border):
    write_scenes(Path(folder), border=border)
    study = init("scenes")
    assert (study.model.name, study.data.size) == ("unet", (20, 24))
    assert study.data.ignore_index == border
