"""The manual's commands and examples, run as a reader would.

A page's `python` and `bash` blocks run from top to bottom; `py` and `sh` blocks are only shown. A
block whose first line is a comment with a file's name is saved as that file.
"""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import lrsearch
from lrsearch.config import yaml
from lrsearch.config.search import SearchSettings
from lrsearch.config.source import StudySource
from lrsearch.config.study import Study
from tests.tiny import ROOT, command, make_task, same_weights
from tests.zoo.samples import write_photos

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

CLAIMS = {
    "after.md": """
assert len(verification.pairs) == 3
assert final.summary["test"]["test_accuracy"] > 0.9
""",
    "analysis.md": "assert result.summary['name'] == 'quickstart'",
    "huggingface.md": """
trainer.model.load_adapter("adapter", "default")
assert trainer.evaluate()["eval_loss"] == approx(result.summary["best_value"], rel=1e-4)
last = result.schedule.lr_at(result.schedule.steps)
assert trainer.optimizer.param_groups[0]["lr"] == approx(last)
""",
    "lightning.md": """
assert scores["val_loss"] == approx(result.summary["best_value"])
assert same_weights(Classifier.load_from_checkpoint("best.ckpt").state_dict(), result.state_dict())
assert trainer.optimizers[0].param_groups[0]["lr"] == approx(result.schedule.lr_at(39))
""",
    "python.md": "assert result.summary['status'] == 'finished'",
    "recipes.md": """
assert wider.summary["status"] == "finished"
assert (len(pd.read_csv("prices.csv")), len(pd.read_csv("breeds.csv"))) == (5, 20)
assert lrsearch.compare("runs/long", "runs/plain").summary["best"] == "long"
""",
}
"""What a page tells its reader, checked after its last block."""


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_studies_are_valid_and_links_lead_somewhere(page, tmp_path):
    for block in (block for language, block in blocks(page) if language == "yaml"):
        data = yaml.Document(block, page.name).data
        if "command" not in data:
            has_task = data.keys() & {"task", "data", "model"}
            task = {} if has_task else {"task": "train.py:make_task"}
            rest = {"data": "digits", "model": "mlp"} if not (task or "task" in data) else {}
            data = {"epochs": 20} | task | rest | data
        StudySource(data, tmp_path).validate()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.fixture(scope="module")
def readers_files(tmp_path_factory):
    """What the pages expect a reader to have: a table, photos, and the quickstart's run."""
    folder = tmp_path_factory.mktemp("reader")
    shutil.copytree(ROOT / "studies", folder / "studies", ignore=shutil.ignore_patterns("runs"))
    areas = np.random.default_rng(0).uniform(30, 200, 300)
    houses = pd.DataFrame({"area": areas, "town": ["a", "b", "c"] * 100})
    houses.assign(price=houses.area * 3).to_csv(folder / "houses.csv", index=False)
    houses[:5].to_csv(folder / "new_houses.csv", index=False)
    photos = write_photos(folder / "photos", 20, (16, 16), "png", colours=["red", "blue"])
    (photos / "red").rename(photos / "beagle")
    (photos / "blue").rename(photos / "collie")
    lrsearch.run(folder / "studies/quickstart.yaml", output=folder / "runs/quickstart", quiet=True)
    for name in "ab":
        shutil.copytree(folder / "runs/quickstart", folder / "runs" / name)
    return folder


RUNNABLE = [page for page in PAGES if {"python", "bash"} & dict(blocks(page)).keys()]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_a_page_runs_from_top_to_bottom(page, readers_files):
    shutil.copytree(readers_files, ".", dirs_exist_ok=True)
    names = {"lrsearch": lrsearch} | (vars(make_task()) if page.name == "README.md" else {})
    for language, block in blocks(page):
        if saved := re.match(r"# (\w+\.\w+)\n", block):
            Path(saved[1]).write_text(block, "utf-8")
        elif language == "python":
            exec(block.replace(".show()", ""), names)
        elif language == "bash":
            lines = [line for line in block.splitlines() if line.startswith("lrsearch")]
            for line in lines:
                printed = command(*shlex.split(line, comments=True)[1:])
                assert printed.code == 0, f"{line}\n{printed.err}"
    helpers = {"approx": pytest.approx, "same_weights": same_weights, "pd": pd}
    exec(CLAIMS.get(page.name, ""), helpers | names)


def test_every_study_key_is_in_the_manual():
    manual = "".join(page.read_text("utf-8") for page in PAGES)
    keys = [*Study.model_fields, *SearchSettings.model_fields]
    assert [key for key in keys if not re.search(rf"`{key}[`:]", manual)] == []
