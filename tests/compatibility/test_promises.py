"""What a release made, and what was written against it, keeps working.

`format-1` is a run that was stopped inside a round, with its study and its exported schedule.
`format-1-rules-2` has the keys that were added since: a finished and verified search of variants,
and its extension, which was stopped inside a round. `format-1-release` has finished and interrupted
runs of a plain task, of variants, of a Trainer and of a LightningModule, with what the release said
of each. `format-2` has the same, and the runs of a table and of a script. None may ever be made
again or edited: a later format gets a folder of its own beside them.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import pandas as pd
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


@pytest.mark.slow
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


def test_a_run_that_went_by_a_wrong_len_keeps_the_length_of_its_epochs():
    kept = Path(shutil.copytree(FORMAT_1.with_name("format-1-wrong-len"), "kept"))
    before = lrsearch.load(kept / "run").history.query("round == 1")
    result = lrsearch.run(kept / "study.yaml", output=kept / "run", quiet=True)
    assert (result.summary["status"], result.schedule.steps) == ("finished", 2 * 2001)
    assert list(result.history.query("round == 1").valid_loss) == list(before.valid_loss)


FORMAT_2 = FORMAT_1.with_name("format-2")
SUMMARIES = {
    f"{folder.name}/{name}": summary
    for folder in (FORMAT_1.with_name("format-1-release"), FORMAT_2)
    for name, summary in json.loads((folder / "summaries.json").read_text()).items()
}


def released(name):
    """Copy a released folder to `name`, and give the study that made it."""
    source = FORMAT_1.parent / name
    shutil.copytree(source, name)
    for path in source.parent.glob("*.*"):
        shutil.copy(path, Path(name).parent)
    return Path(name).with_name(f"{source.name.partition('-')[0]}.yaml")


@pytest.mark.parametrize("name", SUMMARIES)
def test_a_run_of_the_release_opens_whole_and_is_not_changed(name):
    released(name)
    before = {path: path.read_bytes() for path in Path(name).rglob("*.*")}
    result = lrsearch.load(name)
    found = result.summary | {"history rows": len(result.history)}
    found["rates"] = [each["lr"] for each in result.schedule]
    assert {key: found[key] for key in SUMMARIES[name]} == SUMMARIES[name]
    scores = lrsearch.test(name, split="valid")
    assert scores["valid_loss"] == pytest.approx(found["best_value"], rel=1e-4)
    assert tiny.same_weights(
        lrsearch.load(name, trust=True).model.state_dict(), result.state_dict()
    )
    assert all(path.read_bytes() == content for path, content in before.items())


@pytest.mark.slow
@pytest.mark.parametrize("name", SUMMARIES)
def test_a_run_of_the_release_goes_on_from_its_committed_rounds(name):
    study, committed = released(name), f"round <= {SUMMARIES[name]['rounds']}"
    columns = ["round", "branch", "step", "lr", "train_loss", "valid_loss"]
    before = lrsearch.load(name).history.query(committed)[columns]
    result = lrsearch.run(study, output=name, quiet=True)
    assert result.summary["status"] == "finished"
    assert result.summary["epochs_run"] == result.summary["epochs"]
    assert result.history.query(committed)[columns].to_csv() == before.to_csv()
    finished = SUMMARIES[f"{study.with_suffix('').as_posix()}-finished"]
    assert result.summary["best_value"] < 2 * finished["best_value"]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in SUMMARIES if name.endswith("finished")])
def test_a_finished_run_of_the_release_is_reported_extended_and_replayed(name):
    released(name)
    assert lrsearch.load(name).report().stat().st_size
    longer = lrsearch.extend(name, epochs=8, quiet=True).summary
    assert longer["epochs_run"] == 8
    assert longer["best_value"] <= SUMMARIES[name]["best_value"]
    again = lrsearch.replay(name, to="best", quiet=True).summary
    assert again["best_step"] == lrsearch.load(name).summary["best_step"]
    if "1-release/trainer" not in name:  # it drew other dropout masks than a Trainer does
        assert again["best_value"] == pytest.approx(SUMMARIES[name]["best_value"], rel=0.01)


def test_a_schedule_and_a_table_of_format_2_give_what_they_did():
    released("format-2/plain-finished")
    schedule = lrsearch.Schedule.from_json("format-2/schedule.json")
    assert schedule == lrsearch.load("format-2/plain-finished").schedule
    released("format-2/table-finished")
    found = lrsearch.predict("format-2/table-finished", "format-2/table.csv")[:20]
    pd.testing.assert_frame_equal(found, pd.read_csv("format-2/table-predictions.csv"), rtol=1e-4)


@pytest.mark.slow
def test_the_trials_of_a_script_of_format_2_go_on(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    study = released(name := "format-2/script-interrupted")
    before = lrsearch.load(name).history.query("round == 1")
    result = lrsearch.run(study, output=name, quiet=True)
    assert result.summary["script"]["last_run"]["exit_code"] == 0
    assert result.history.query("round == 1").to_csv() == before.to_csv()
    assert 0.01 <= result.best_params["lr"] < 3  # from its own rate to where SGD diverges
