"""Large checkpoints are spaced out by time. Here every checkpoint counts as large."""

import json
import shutil
import signal
from pathlib import Path

import pytest
import torch

import lrsearch
from benchmarks.cost.memory import counting_host_copies
from benchmarks.cost.workloads import parameter_bytes
from lrsearch.engine.loop import rounds
from lrsearch.store import files, pace, writer
from tests import tiny
from tests.store.small import greedy, make_task

STUDY = {"epochs": 6, "gammas": [1, 2]}


@pytest.fixture
def spaced(monkeypatch):
    """Only the third round is worth writing, and the end. Returns the files that were written."""
    answers, names, write = iter([False, False, True]), [], files.write_tensors
    monkeypatch.setattr(writer, "LARGE_BYTES", 0)
    monkeypatch.setattr(pace.Pace, "allows", lambda *_: next(answers, False))
    monkeypatch.setattr(files, "write_tensors", lambda p, x: names.append(p.name) or write(p, x))
    return names


def test_rounds_that_end_between_checkpoints_write_no_weights(spaced):
    result = greedy(**STUDY)
    assert [name.partition("step")[2] for name in spaced if "latest" in name] == ["9.pt", "18.pt"]
    lines = (result.folder / "rounds.jsonl").read_text().splitlines()
    assert [json.loads(line)["is_resumable"] for line in lines] == [False, False, True] * 2
    tiny.assert_same_run(result, greedy(checkpoint_every=0, **STUDY))


@pytest.mark.parametrize("lines", [1, 5])
def test_a_kill_while_several_rounds_are_appended_resumes(spaced, monkeypatch, lines):
    finish = writer.RunWriter._finish_commit

    def copy_the_folder(self, *arguments):
        records = (self.folder / "rounds.jsonl").read_bytes().splitlines(keepends=True)
        if len(records) >= lines and not Path("killed").exists():
            shutil.copytree(self.folder, "killed")
            torn = b"".join(records[lines:])[:50]
            Path("killed/rounds.jsonl").write_bytes(b"".join(records[:lines]) + torn)
        finish(self, *arguments)

    monkeypatch.setattr(writer.RunWriter, "_finish_commit", copy_the_folder)
    whole = greedy(**STUDY)
    assert lrsearch.load("killed").summary["rounds"] == lines // 3 * 3
    tiny.assert_same_run(greedy(output="killed", **STUDY), whole)


def test_a_damaged_checkpoint_goes_back_to_the_one_before(spaced, caplog):
    whole = greedy(**STUDY)
    shutil.copytree(whole.folder, "damaged")
    next(Path("damaged/checkpoints").glob("latest*step18.pt")).write_bytes(b"")
    longer = STUDY | {"epochs": 7}
    resumed = greedy(output="damaged", **longer)
    assert "Going back to the start of round 4" in caplog.text
    tiny.assert_same_run(resumed, greedy(**longer))


def test_a_stop_writes_the_rounds_that_were_held_back(spaced):
    class Interrupt(lrsearch.Callback):
        def on_round_start(self, state):
            if state.step == 6 and not spaced.count("best.pt"):
                signal.raise_signal(signal.SIGINT)

    with pytest.raises(lrsearch.Interrupted) as stop:
        greedy(make_task(callbacks=[Interrupt()]), output="run", gammas=[1], epochs=4)
    assert stop.value.result.summary["rounds"] == 2
    resumed = greedy(make_task(callbacks=[Interrupt()]), output="run", gammas=[1], epochs=4)
    tiny.assert_same_run(resumed, greedy(gammas=[1], epochs=4))


def test_a_long_epoch_has_checkpoints_in_its_middle(spaced, monkeypatch):
    settings = {"epochs": 1, "strategy": "fixed", "checkpoint_every": 0}
    expected = tiny.search(make_task(), **settings)
    monkeypatch.setattr(rounds, "_MID_EPOCH_SECONDS", 0)
    tiny.assert_same_run(tiny.search(make_task(), **settings), expected)
    assert "live0-branch0-step1.pt" in spaced


def test_frozen_weights_are_written_at_the_start_and_the_end(spaced):
    task = make_task()
    task.model[0].requires_grad_(False)
    result = greedy(task, checkpoint_every=0, **STUDY)
    assert spaced.count("best.pt") == 1
    assert tiny.same_weights(torch.load(result.folder / "best.pt"), result.state_dict())


def test_a_write_waits_until_it_is_a_small_share_of_the_time(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(pace.time, "monotonic", lambda: now[0])
    own = pace.Pace()
    with own.writing(10**9):
        now[0] += 3
        assert not own.allows(10**9)
    now[0] += 120
    assert own.allows(10**9)
    assert not own.allows(2 * 10**9)


def test_the_time_split_adds_up_and_finds_a_slow_loader():
    class Slow(list):
        def __iter__(self):
            for batch in super().__iter__():
                pace.time.sleep(0.02)
                yield batch

    task = make_task()
    arguments = task.model, task.optimizer, task.loss, Slow(task.train_loader), task.valid_loader
    summary = lrsearch.search(*arguments, epochs=1, strategy="fixed", quiet=True).summary
    split = summary["time_split"]
    assert sum(split.values()) == pytest.approx(summary["seconds"], abs=0.01)
    assert split["data"] >= 3 * 0.02
    assert min(split.values()) > 0


def test_a_checkpoint_of_many_branches_holds_few_in_memory_and_resumes(monkeypatch):
    settings = {
        "epochs": 2,
        "horizon": 2,
        "gammas": [0.3, 0.5, 1, 2, 3],
        "checkpoint_every": 0,
        "pruner": "none",
    }
    finish = writer.RunWriter._finish_commit

    def copy_the_folder(self, *arguments):
        finish(self, *arguments)
        if not Path("killed").exists():
            shutil.copytree(self.folder, "killed")

    monkeypatch.setattr(writer.RunWriter, "_finish_commit", copy_the_folder)
    with counting_host_copies() as totals:
        whole = greedy(make_task(width=500), **settings)
    assert max(totals) < 10 * parameter_bytes(make_task(width=500))
    assert len(list(Path("killed/checkpoints").glob("live*"))) == 5
    tiny.assert_same_run(greedy(make_task(width=500), output="killed", **settings), whole)
