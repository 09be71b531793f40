"""What a release made, and what was written against it, keeps working.

`format-1` is a run that was stopped inside a round, with its study and its exported schedule.
`format-1-rules-2` has the keys that were added since: a finished and verified search of variants,
and its extension, which was stopped inside a round. Neither may ever be made again or edited: a
later format gets a folder of its own beside them.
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


@pytest.fixture
def later():
    return Path(shutil.copytree(FORMAT_1.with_name("format-1-rules-2"), "later"))


def test_a_finished_run_of_rules_2_opens_whole(later):
    result = lrsearch.load(later / "finished")
    assert result.summary["status"] == "finished"
    assert set(result.branches["task.width"]) == {2, 4}
    assert len(lrsearch.verify(result, seeds=2).pairs) == 2
    assert result.report().stat().st_size
    scores = lrsearch.test(result, split="valid")
    assert scores["valid_loss"] == pytest.approx(result.summary["best_value"], rel=1e-4)


def test_an_extension_of_rules_2_resumes(later):
    before = lrsearch.load(later / "extended")
    assert before.summary["status"] == "interrupted"
    assert before.schedule == lrsearch.Schedule.from_json(later / "schedule.json")
    result = lrsearch.extend(later / "finished", epochs=9, output=before.folder, quiet=True)
    assert (result.summary["status"], result.summary["epochs_run"]) == ("finished", 9)
    assert result.summary["best_value"] <= before.summary["best_value"]
