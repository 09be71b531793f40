"""The manual's commands and examples, run as a reader would."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import lrsearch
from lrsearch.config import yaml
from lrsearch.config.search import SearchSettings
from lrsearch.config.source import StudySource
from lrsearch.config.study import Study
from tests.tiny import ROOT, command, same_weights

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def run_commands(script):
    lines = script.splitlines()
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("lrsearch")]
    assert commands
    for words in commands:
        printed = command(*words[1:])
        assert printed.code == 0, printed.err


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_studies_are_valid_and_links_lead_somewhere(page, tmp_path):
    for block in blocks(page, "yaml"):
        data = yaml.Document(block, page.name).data
        task = {} if data.keys() & {"task", "data", "model"} else {"task": "train.py:make_task"}
        rest = {"data": "digits", "model": "mlp"} if not (task or "task" in data) else {}
        StudySource({"epochs": 20} | task | rest | data, tmp_path).validate()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["README.md", "docs/commands.md"])
def test_commands_run(name):
    shutil.copytree(ROOT / "studies", "studies", ignore=shutil.ignore_patterns("runs"))
    run_commands("".join(blocks(ROOT / name, "bash")))


def run_page(name):
    """A block whose first line is a comment with a file's name is saved as that file."""
    names, page = {}, (ROOT / name).read_text("utf-8")
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", page, re.M | re.S):
        if saved := re.match(r"# (\w+\.\w+)\n", block):
            Path(saved[1]).write_text(block, "utf-8")
        elif language == "bash":
            run_commands(block)
        elif language == "python":
            exec(block, names)
    return names


@pytest.mark.slow
def test_what_follows_a_search_runs_from_top_to_bottom():
    names = run_page("docs/after.md")
    assert len(names["verification"].pairs) == 3
    assert names["final"].summary["test"]["test_accuracy"] > 0.9


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_the_lightning_page_runs():
    names = run_page("docs/lightning.md")
    result, [optimizer] = names["result"], names["trainer"].optimizers
    assert names["scores"]["val_loss"] == pytest.approx(result.summary["best_value"])
    assert same_weights(names["best"].state_dict(), result.state_dict())
    assert optimizer.param_groups[0]["lr"] == pytest.approx(result.schedule.lr_at(39))


@pytest.mark.slow
def test_the_recipes_run_from_top_to_bottom():
    random = np.random.default_rng(0)
    houses = pd.DataFrame({"area": random.uniform(30, 200, 300), "town": ["a", "b", "c"] * 100})
    houses.assign(price=houses.area * 3).to_csv("houses.csv", index=False)
    houses[:5].to_csv("new_houses.csv", index=False)
    for number in range(40):
        folder = Path("photos", ("beagle", "collie")[number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 255, (16, 16, 3), "u1")).save(folder / f"{number}.png")

    names = run_page("docs/recipes.md")
    assert names["wider"].summary["status"] == "finished"
    assert (len(pd.read_csv("prices.csv")), len(pd.read_csv("breeds.csv"))) == (5, 20)
    assert lrsearch.compare("runs/long", "runs/plain").summary["best"] == "long"


def test_the_architecture_examples_run():
    names = {}
    for block in blocks(ROOT / "docs/architecture.md", "python"):
        exec(block, names)


def test_python_examples_run():
    assert command("run", ROOT / "studies/quickstart.yaml", "--set", "epochs=2").code == 0
    names = {}
    for block in blocks(ROOT / "docs/python.md", "python"):
        exec(block, names)
    assert names["result"].summary["status"] == "finished"
    names |= {"train_loader": names["train"], "valid_loader": names["valid"]}
    for label in "ab":
        shutil.copytree("runs/quickstart", f"runs/{label}")
    for block in blocks(ROOT / "README.md", "python") + blocks(ROOT / "docs/analysis.md", "python"):
        exec(block.replace(".show()", ""), names)
    assert names["result"].summary["name"] == "quickstart"


def test_every_study_key_is_in_the_manual():
    manual = "".join(page.read_text("utf-8") for page in PAGES)
    keys = [*Study.model_fields, *SearchSettings.model_fields]
    assert [key for key in keys if not re.search(rf"`{key}[`:]", manual)] == []


@pytest.mark.slow
def test_the_custom_space_study_moves_each_of_its_dimensions():
    history = lrsearch.run(ROOT / "studies/custom_space.yaml", epochs=2, quiet=True).history
    names = ["lr", "weight_decay", "model.dropout", "loss.label_smoothing", "accumulate"]
    assert (history[names].nunique() > 1).all()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_hugging_face_page_runs():
    names = run_page("docs/huggingface.md")
    result, trainer = names["result"], names["trainer"]
    trainer.model.load_adapter("adapter", "default")
    assert trainer.evaluate()["eval_loss"] == pytest.approx(result.summary["best_value"], rel=1e-4)
    assert names["by_accuracy"].summary["direction"] == "max"
    last = trainer.optimizer.param_groups[0]["lr"]
    assert last == pytest.approx(result.schedule.lr_at(result.schedule.steps))
