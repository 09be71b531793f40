"""Records that are gone while the checkpoints are still there."""

import shutil
from pathlib import Path

import pytest

import lrsearch
from lrsearch import InputError
from tests import tiny
from tests.store.small import greedy, make_task

STUDIES = {
    "probes": {"epochs": 12},
    "greedy": {"strategy": "greedy", "gammas": [1, 2], "epochs": 4},
    "one round": {"strategy": "fixed", "epochs": 1},
}
DAMAGES = {
    "emptied": lambda data: b"",
    "zeroed": lambda data: bytes(len(data)),
    "cut in the first line": lambda data: data[:50],
    "cut after the first line": lambda data: data[: data.index(b"\n") + 1],
    "cut after the second line": lambda data: b"".join(data.splitlines(True)[:2]),
    "first line deleted": lambda data: data[data.index(b"\n") + 1 :],
    "missing": lambda data: None,
}


@pytest.fixture(scope="module", params=STUDIES)
def finished(request, tmp_path_factory):
    study = STUDIES[request.param]
    return study, tiny.search(make_task(), output=tmp_path_factory.mktemp("whole"), **study)


def contents(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in paths if path.name != "run.lock"}


def assert_refused(study, match):
    before = contents("run")
    for use in (
        lambda: tiny.search(make_task(), output="run", **study),
        lambda: lrsearch.load("run"),
    ):
        with pytest.raises(InputError, match=match):
            use()
    assert contents("run") == before


@pytest.mark.slow
@pytest.mark.parametrize("has_status", [True, False])
def test_lost_rounds_are_refused_and_nothing_is_changed(finished, has_status):
    study, whole = finished
    records = (whole.folder / "rounds.jsonl").read_bytes()
    for damaged in {damage(records) for damage in DAMAGES.values()} - {records}:
        shutil.copytree(whole.folder, "run")
        Path("run/rounds.jsonl").unlink()
        if damaged is not None:
            Path("run/rounds.jsonl").write_bytes(damaged)
        if not has_status:
            Path("run/status.json").unlink()
        assert_refused(study, r"rounds\.jsonl.*resume=False")
        shutil.rmtree("run")


def test_checkpoints_with_no_other_file_are_not_taken_over(finished):
    study, whole = finished
    shutil.copytree(whole.folder / "checkpoints", "run/checkpoints")
    Path("run/checkpoints/initial.pt").unlink()
    assert_refused(study, r"run\.json")


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"")])
def test_a_long_first_round_is_not_started_over(damage):
    class Crash(lrsearch.Callback):
        def on_epoch_start(self, state):
            assert state.epoch < 4

    study = {"strategy": "fixed", "epochs": 6, "horizon": 6, "checkpoint_every": 0}
    study["callbacks"] = [Crash()]
    with pytest.raises(AssertionError):
        tiny.search(make_task(), output="run", **study)
    damage(Path("run/open-round.json"))
    assert_refused(study, "had come further")


def test_the_weights_can_still_start_a_new_study():
    whole = greedy(output="run").state_dict()
    Path("run/rounds.jsonl").write_bytes(b"")
    started = greedy(epochs=1, checkpoint="run/best.pt")
    assert tiny.same_weights(started.state_dict("initial"), whole)


def test_a_mirror_restores_lost_records_and_is_refused_if_it_lost_its_own():
    greedy(output="run", mirror="copy")
    records = Path("run/rounds.jsonl").read_bytes()
    Path("run/rounds.jsonl").write_bytes(b"")
    assert greedy(output="run", mirror="copy").summary["status"] == "finished"
    assert Path("run/rounds.jsonl").read_bytes() == records

    Path("copy/rounds.jsonl").write_bytes(b"")
    before = contents("copy")
    with pytest.raises(InputError, match=r"cannot be restored.*rounds\.jsonl is empty"):
        greedy(output="elsewhere", mirror="copy")
    assert contents("copy") == before
