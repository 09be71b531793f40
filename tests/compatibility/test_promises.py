"""What a release made, and what was written against it, keeps working.

`format-1` is a run that was stopped inside a round, with its study and its exported schedule.
It must never be made again or edited: a later format gets a folder of its own beside it.
"""

import shutil
from pathlib import Path

import pytest

import lrsearch
from tests import tiny
from tests.compatibility import surface

FORMAT_1 = Path(__file__).with_name("format-1")


def test_the_public_surface_is_the_pinned_one():
    assert surface.surface() == surface.PINNED.read_text().splitlines()


@pytest.fixture
def kept():
    return Path(shutil.copytree(FORMAT_1, "kept"))


def test_format_1_opens_whole(kept):
    result = lrsearch.load(kept / "run")
    assert (result.summary["status"], result.summary["rounds"]) == ("interrupted", 2)
    assert {"won", "lost", "pruned", "running"} <= set(result.history.state)
    assert result.schedule == lrsearch.Schedule.from_json(kept / "schedule.json")
    assert result.report().stat().st_size
    scores = lrsearch.test(result, split="valid")
    assert scores["valid_loss"] == pytest.approx(result.summary["best_value"], rel=1e-4)
    assert result.state_dict("latest").keys() == result.state_dict("initial").keys()


def test_format_1_resumes(kept):
    before = lrsearch.load(kept / "run").history.query("round <= 2")
    result = lrsearch.run(kept / "study.yaml", output=kept / "run", quiet=True)
    assert (result.summary["status"], result.summary["epochs_run"]) == ("finished", 8)
    assert result.history.query("round <= 2").to_csv() == before.to_csv()
    assert tiny.command("replay", kept / "run").code == 0
