"""The recipes that open the pages on data, models and studies, trained for an epoch."""

import re
from pathlib import Path

import pytest

import lrsearch
from tests.tiny import ROOT
from tests.zoo.samples import houses, write_photos, write_scenes

NET = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self, in_features, num_classes, width):
        super().__init__(nn.Flatten(), nn.Linear(in_features, width), nn.Linear(width, num_classes))
"""
TRAIN = """
import lrsearch, torch

def make_task(width):
    model, batches = torch.nn.Linear(width, 1), [(torch.randn(8, width), torch.randn(8, 1))] * 4
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    return lrsearch.Task(model, optimizer, torch.nn.MSELoss(), batches, batches)
"""
QUICK = {"epochs": 1, "strategy": "fixed", "quiet": True}


def recipes():
    for page in ("data", "models", "study"):
        section = (ROOT / "docs" / f"{page}.md").read_text("utf-8").split("\n## ")[1]
        for title, study in re.findall(r"\*\*(.*?)\*\*[^*]*?```yaml\n(.*?)```", section, re.S):
            if "timm/" not in study:  # it downloads weights
                yield pytest.param(study, id=title)


@pytest.mark.slow
@pytest.mark.parametrize("study", list(recipes()))
def test_a_recipe_runs(study):
    for name, text in {"houses.csv": houses(), "net.py": NET, "train.py": TRAIN}.items():
        Path(name).write_text(text, "utf-8")
    write_photos(Path("photos"))
    write_scenes(Path("scenes"))
    if "runs/first" in study:
        Path("first.yaml").write_text("data: digits\nmodel: mlp")
        lrsearch.run("first.yaml", **QUICK)
    Path("study.yaml").write_text(study)
    quick = QUICK | ({"strategy": "lookahead"} if "space:" in study else {})
    assert lrsearch.run("study.yaml", **quick).summary["status"] == "finished"
