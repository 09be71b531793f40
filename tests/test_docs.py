"""The manual's commands and examples, run as a reader would."""

import re
import shlex
import shutil

import pytest

import lrsearch
from lrsearch.config import yaml
from lrsearch.config.search import SearchSettings
from lrsearch.config.source import StudySource
from lrsearch.config.study import Study
from tests.tiny import ROOT, command

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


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


@pytest.mark.parametrize("name", ["README.md", "docs/commands.md"])
def test_commands_run(name):
    shutil.copytree(ROOT / "studies", "studies", ignore=shutil.ignore_patterns("runs"))
    lines = "".join(blocks(ROOT / name, "bash")).splitlines()
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("lrsearch")]
    assert commands
    for words in commands:
        printed = command(*words[1:])
        assert printed.code == 0, printed.err


def test_python_examples_run():
    assert command("run", ROOT / "studies/quickstart.yaml", "--set", "epochs=2").code == 0
    names = {}
    for block in blocks(ROOT / "docs/python.md", "python"):
        exec(block, names)
    assert names["result"].summary["status"] == "finished"
    names |= {"train_loader": names["train"], "valid_loader": names["valid"]}
    for block in (
        blocks(ROOT / "README.md", "python") + blocks(ROOT / "docs/analysis.md", "python")[:1]
    ):
        exec(block.replace(".show()", ""), names)
    assert names["result"].summary["name"] == "quickstart"


def test_every_study_key_is_in_the_manual():
    manual = "".join(page.read_text("utf-8") for page in PAGES)
    keys = [*Study.model_fields, *SearchSettings.model_fields]
    assert [key for key in keys if not re.search(rf"`{key}[`:]", manual)] == []


def test_the_custom_space_study_moves_each_of_its_dimensions():
    history = lrsearch.run(ROOT / "studies/custom_space.yaml", epochs=2, quiet=True).history
    names = ["lr", "weight_decay", "model.dropout", "loss.label_smoothing", "accumulate"]
    assert (history[names].nunique() > 1).all()
