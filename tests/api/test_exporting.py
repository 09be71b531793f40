"""An export is judged by `lrsearch predict` and by the model itself, without lrsearch at hand."""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import lrsearch
from lrsearch import InputError
from tests import tiny
from tests.store.small import make_task
from tests.zoo.samples import photo, write_photos, write_scenes

ZOO = tiny.ROOT / "tests/zoo"
ALONE = """
import contextlib, json, runpy, sys
sys.modules["lrsearch"] = sys.modules["pydantic"] = None
for number, words in enumerate(json.loads(sys.argv[1])):
    path, sys.argv = sys.path[:], words
    with open(f"printed-{number}.csv", "w") as out, contextlib.redirect_stdout(out):
        runpy.run_path(words[0], run_name="__main__")
    sys.path = path
    for name in [name for name in sys.modules if name.startswith("predict_support")]:
        del sys.modules[name]
"""


def train(output, **keys):
    study = {"epochs": 1, "model": "mlp", "search": {"strategy": "fixed"}, "metrics": [], **keys}
    return lrsearch.run(study, output=output, quiet=True)


def write_tables():
    """A table with gaps, dates and categories, and new rows as a German spreadsheet saves them."""
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"id": [f"r{n}" for n in range(90)], "area": rng.normal(90, 30, 90)})
    rows["sold"] = pd.date_range("2024-01-13", periods=90).strftime("%d.%m.%Y")
    rows["town"] = rng.choice(["Köln", "Bonn", "Ulm", ""], 90)
    rows.loc[::7, "area"] = np.nan
    rows.assign(price=rng.normal(size=90), kind=rng.choice(["=a", "ü", "c"], 90)).to_csv("t.csv")
    new = rows.iloc[:33, ::-1].replace({"Ulm": "Graz", "Bonn": " BONN "})
    new.to_csv("new.csv", sep=";", decimal=",", index=False, encoding="cp1252")
    new[:1].to_excel("one.xlsx", index=False, startrow=2)


@pytest.mark.slow
def test_predict_py_prints_what_lrsearch_predict_does():
    write_tables()
    write_photos(Path("photos"), count=3, suffix="jpg")
    photo("red", (90, 70)).save("large.jpg")
    Path("list.csv").write_text("file\nlarge.jpg\nphotos/blue/0\n")
    write_scenes(Path("scenes"), values=(3, 9))
    Path("paint").mkdir()
    Path("paint/white.py").write_text("WHITE = 255")
    Path("paint/shades.py").write_text("from .white import WHITE")
    Path("own.py").write_text("from paint import shades\ndef invert(x): return shades.WHITE - x")
    shutil.copytree(ZOO / "format-1", "old")
    table = {"name": "table", "path": "t.csv", "batch_size": 32}
    photos = {"name": "image_folder", "path": "photos", "size": 12, "transforms": ["own.py:invert"]}
    crops = {"name": "RandomCrop", "size": 16}
    scenes = {"name": "image_masks", "path": "scenes", "transforms": crops}
    train("prices", data=table | {"target": "price", "ignore": "kind"}, folds=2, model="tabular")
    train("kinds", data=table | {"target": "kind", "ignore": "price"}, loss="nll")
    train("colours", data=photos, model="cnn")
    train("masks", data=scenes, model={"name": "unet", "channels": [4, 4]})
    cases = {
        "prices": ["new.csv", "one.xlsx"],
        "kinds": ["new.csv"],
        "colours": ["photos", "large.jpg", "list.csv"],
        "masks": ["scenes/images", "large.jpg"],
        "old/run": ["old/new.csv"],
    }
    expected, commands = [], []
    for run, inputs in cases.items():
        expected.append(tiny.command("predict", run, *inputs, "--trust").out)
        assert tiny.command("export", run, "--trust").code == 0
        commands.append([f"{run}-export/predict.py", *inputs])
    lrsearch.predict("masks", "large.jpg", output="ours/p.csv")
    commands.append(["masks-export/predict.py", "large.jpg", "--output", "theirs/p.csv"])
    Path("own.py").write_text("import lrsearch\ndef invert(x): return x")
    assert "imports lrsearch" in tiny.command("export", "colours", "--trust").err
    Path("own.py").unlink()
    shutil.rmtree("paint")

    subprocess.run([sys.executable, "-I", "-c", ALONE, json.dumps(commands)], check=True)
    assert [Path(f"printed-{n}.csv").read_text("utf-8") for n in range(len(cases))] == expected
    assert [text.count("\n") for text in expected[:4]] == [35, 34, 13, 12]
    for name in ("p.csv", "p_masks/large.png"):
        assert Path("theirs", name).read_bytes() == Path("ours", name).read_bytes()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_tables()
    data = {"name": "table", "path": str(folder / "t.csv"), "target": "price", "ignore": "kind"}
    result = train(folder / "run", data=data)
    return result, lrsearch.export(result, folder / "served")


def test_the_json_is_enough_to_prepare_a_row_by_hand(served):
    result, folder = served
    [record] = json.loads((folder / "model.json").read_text("utf-8"))["models"]
    cells, inputs = {"area": 71.5, "sold": pd.Timestamp("2024-03-01").value / 864e11}, []
    for each in record["table"]["features"]:
        if each["type"] == "category":
            inputs += [level == "ulm" for level in each["levels"]]
        else:
            inputs += [(cells[each["name"]] - each["center"]) / each["scale"]] + [0] * each["gaps"]
    assert record["args"] == [{"shape": [None, len(inputs)], "dtype": "float32"}]
    output = torch.export.load(folder / record["file"]).module()(torch.tensor([inputs])).item()
    row = pd.DataFrame({"town": ["Ulm"], "area": [71.5], "sold": ["01.03.2024"]})
    price = output * record["output"]["std"][0] + record["output"]["mean"][0]
    assert price == pytest.approx(lrsearch.predict(result, row)["price"].item(), rel=1e-5)


def test_requirements_name_all_that_the_files_import(served):
    text = "\n".join(path.read_text("utf-8") for path in served[1].rglob("*.py"))
    lines = (line.split() for line in text.splitlines() if line.startswith(("import ", "from ")))
    modules = {words[1].partition(".")[0] for words in lines} - sys.stdlib_module_names
    required = (served[1] / "requirements.txt").read_text().split()
    for line in required:
        name, version = line.split("==")
        assert metadata.version(name).startswith(version)
    assert modules - {"predict_support"} == {r.split("==")[0].replace("-", "_") for r in required}


def test_only_an_earlier_export_is_replaced(served):
    shutil.copytree(served[1], "served")
    Path("served/Dockerfile").write_text("mine")
    Path("served/requirements.txt").write_text("mine")
    with pytest.raises(InputError, match=r"requirements\.txt was not written by lrsearch"):
        lrsearch.export(served[0], "served")
    lrsearch.export(fixed(), "served")  # which has no predict.py, and no requirements
    left = {path.name for path in Path("served").rglob("[!.]*") if path.is_file()}
    assert left == {"Dockerfile", "requirements.txt", "model.json", "model.pt2"}


def fixed(task=None, **keys):
    return tiny.search(task or make_task(), strategy="fixed", epochs=1, **keys)


@dataclass
class Scores:
    logits: torch.Tensor


class Reader(nn.Module):
    """It takes tokens with time first and a keyword, and gives a class of its own."""

    def __init__(self):
        super().__init__()
        self.words, self.norm, self.head = nn.Embedding(9, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)

    def forward(self, tokens, *, mask):
        words = self.words(tokens) * mask[..., None]
        return Scores(self.head(self.norm(words.sum(0) / len(words))))


def test_a_model_of_ones_own_takes_what_its_step_gave_it_at_any_size():
    def step(model, batch):
        return nn.functional.cross_entropy(model(batch[0].T, mask=batch[0].T > 1).logits, batch[1])

    model = Reader()
    data = [(torch.randint(1, 9, (4, length)), torch.randint(3, (4,))) for length in (5, 7)]
    task = lrsearch.Task(model, torch.optim.SGD(model.parameters(), 0.1), None, data, data)
    result = fixed(replace(task, step=step, class_to_index={"b": 1, "c": 2, "a": 0}))
    folder = lrsearch.export(result, "served")
    program = torch.export.load(folder / "model.pt2")
    for size in (1, 50):
        tokens = torch.randint(9, (11, size))
        found = program.module()(tokens, mask=tokens > 1)["logits"]
        assert torch.allclose(found, result.model(tokens, mask=tokens > 1).logits)
    assert not program.example_inputs[0][0].any(), "the user's data stays out of the file"
    description = json.loads((folder / "model.json").read_text())
    assert description["names"] == ["a", "b", "c"]
    assert description["models"][0]["kwargs"] == {"mask": {"shape": [None, None], "dtype": "bool"}}


def test_a_folder_runs_its_code_only_with_trust_and_else_needs_an_example():
    study = {"task": "tests.tiny:make_task", "epochs": 1, "search": {"strategy": "fixed"}}
    result, x = lrsearch.run(study, output="run", quiet=True), tiny.points(7, 0)[0]
    refused = tiny.command("export", "run")
    assert refused.code == 2 and "--trust" in refused.err
    loaded = lrsearch.load("run", model=tiny.make_task().model)
    with pytest.raises(InputError, match="example="):
        lrsearch.export(loaded)
    assert not list(Path().glob("*export*"))
    assert tiny.command("export", "run", "--trust", "-o", "trusted").code == 0
    for folder in (Path("trusted"), lrsearch.export(loaded, example=x[:1])):
        assert torch.equal(torch.export.load(folder / "model.pt2").module()(x), result.model(x))


class Odd(nn.Linear):
    def forward(self, x):
        if self.how == "value" and x.sum() > 0:
            return super().forward(x) * 2
        if self.how == "size":
            return torch.stack([nn.Linear.forward(self, row) for row in x])
        return super().forward(x) + (0 if self.training else np.random.rand())


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("value", r"test_exporting.py:\d+: if self.how"),
        ("size", r"x.shape\[0\] is 3"),
        ("", "other outputs"),
    ],
)
def test_what_cannot_be_exported_gets_the_cause_and_leaves_nothing(how, cause):
    model = Odd(8, 3)
    model.how = how
    task = replace(make_task(), model=model, optimizer=torch.optim.SGD(model.parameters()))
    result = fixed(task, output="run")
    with pytest.raises(InputError, match=f"(?s)cannot be exported.*{cause}.*best.pt"):
        lrsearch.export(result, "served", example=torch.ones(2, 8))
    assert [path.name for path in Path().iterdir()] == ["run"]
