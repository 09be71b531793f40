"""Folders that were damaged, that cannot be written, or that someone else made."""

import errno
import itertools
import json
import os
import pickle
import shutil
import threading
import zlib
from pathlib import Path

import pytest

import lrsearch
from lrsearch import InputError, RunError
from lrsearch.store.lock import lock
from tests import tiny
from tests.store.small import greedy, make_task
from tests.tiny import assert_same_run


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return greedy(epochs=4, output=tmp_path_factory.mktemp("whole"))


@pytest.fixture(scope="module")
def shorter(tmp_path_factory):
    return greedy(epochs=3, output=tmp_path_factory.mktemp("shorter")).folder


@pytest.fixture
def run(shorter, tmp_path):
    """A folder with three of the four rounds."""
    return shutil.copytree(shorter, tmp_path / "run")


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.slow
@pytest.mark.parametrize("cut", [1, 200])
def test_a_torn_last_record_costs_that_round_only(run, whole, cut, caplog):
    rounds = run / "rounds.jsonl"
    rounds.write_bytes(rounds.read_bytes()[:-cut])
    summary = lrsearch.load(run).summary
    assert (summary["status"], summary["epochs_run"]) == ("interrupted", 2)
    assert "torn" in caplog.text
    assert_same_run(greedy(epochs=4, output=run), whole)


def test_a_damaged_record_in_the_middle_is_named(run):
    flip_a_byte(run / "rounds.jsonl")
    with pytest.raises(InputError, match=r"rounds\.jsonl:2 is damaged"):
        lrsearch.load(run)


@pytest.mark.slow
@pytest.mark.parametrize("damage", [flip_a_byte, Path.unlink, lambda p: p.write_bytes(b"PK")])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(run, whole, damage, caplog):
    damage(next(run.glob("checkpoints/latest-*-step9.pt")))
    with pytest.raises(InputError, match="step9"):
        lrsearch.load(run).state_dict("latest")
    assert_same_run(greedy(epochs=4, output=run), whole)
    assert "Going back to the start of round 3" in caplog.text


def test_with_no_whole_checkpoint_the_run_is_refused_not_started_over(run):
    for path in run.glob("checkpoints/latest-*"):
        flip_a_byte(path)
    before = {name: (run / name).read_bytes() for name in ("best.pt", "rounds.jsonl")}
    with pytest.raises(InputError, match="cannot resume"):
        greedy(epochs=4, output=run)
    assert {name: (run / name).read_bytes() for name in before} == before


@pytest.mark.slow
def test_what_can_be_made_again_is(run, whole):
    names = ("status.json", "environment.json", "best.pt", "optuna.journal")
    for name in names:
        (run / name).write_bytes(b"{")
    assert_same_run(greedy(epochs=4, output=run), whole)
    assert all(len((run / name).read_bytes()) > 10 for name in names)


def test_an_old_best_is_mended_from_best_pt(tmp_path):
    def run(epochs, **settings):
        return greedy(make_task(lr=30), gammas=[1.5], epochs=epochs, **settings)

    first = run(3, output="run")
    assert first.summary["best_epoch"] < 2
    first_best = first.state_dict()
    flip_a_byte(next(first.folder.glob("checkpoints/raw-*")))
    assert tiny.same_weights(lrsearch.load("run").state_dict(), first_best)
    assert tiny.same_weights(run(4, output="run").state_dict(), first_best)


@pytest.mark.slow
@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_full_disk_at_any_write_leaves_a_folder_that_resumes(call, monkeypatch):
    """From the nth such call on, all fail; n takes every value that a whole run reaches."""
    settings = {"gammas": [1, 2], "epochs": 4, "horizon": 2, "checkpoint_every": 0}
    whole, real = greedy(**settings), getattr(os, call)
    for limit in itertools.count():
        calls = itertools.count()

        def failing(*arguments, calls=calls, limit=limit, **keywords):
            if "optuna" not in threading.current_thread().name and next(calls) >= limit:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return real(*arguments, **keywords)

        with monkeypatch.context() as patch:
            patch.setattr(os, call, failing)
            try:
                greedy(output=f"run-{limit}", **settings)
                break
            except (InputError, RunError) as error:
                assert "No space left" in str(error)
        assert_same_run(greedy(output=f"run-{limit}", **settings), whole)
        assert not list(Path(f"run-{limit}").rglob("*-tmp"))
    assert limit > 15


def test_a_second_writer_is_refused_while_readers_work(run):
    held = lock(run)
    with pytest.raises(InputError, match="is in use"):
        greedy(epochs=4, output=run)
    held.release()

    seen = []

    class Read(lrsearch.Callback):
        def on_epoch_end(self, state):
            seen.append(lrsearch.load("live").summary["status"])

    greedy(epochs=1, output="live", callbacks=[Read()])
    assert set(seen) == {"running"}


def test_files_that_lrsearch_did_not_write_are_never_touched():
    theirs = [Path("run/notes.txt"), Path("run/checkpoints/latest.pt"), Path("taken/best.pt")]
    for path in theirs:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    greedy(epochs=1, output="run")
    with pytest.raises(InputError, match=r"would overwrite its best\.pt"):
        greedy(output="taken")
    assert [path.read_text() for path in theirs] == ["mine"] * 3


def edit_manifest(run, change):
    manifest = json.loads((run / "run.json").read_text())
    change(manifest)
    (run / "run.json").write_text(json.dumps(manifest))


def test_records_that_contradict_themselves_are_named(run):
    edit_manifest(run, lambda manifest: manifest["info"]["clock"].update(epochs=0))
    with pytest.raises(InputError, match=r"is damaged.*has no steps"):
        lrsearch.load(run)


def test_a_newer_format_asks_for_an_upgrade(run):
    edit_manifest(run, lambda manifest: manifest.update(format=3))
    with pytest.raises(InputError, match=r"format 3.*Upgrade"):
        lrsearch.load(run)


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung").absolute(),)


def test_opening_someone_elses_folder_runs_none_of_their_code(run):
    (run / "trap.py").write_text("open('sprung', 'w')")
    (run / "checkpoints/initial.pt").write_bytes(payload := pickle.dumps(Trap(), protocol=2))
    named = {"task": None, "data": {"name": "digits"}, "model": {"name": f"{run}/trap.py:make"}}
    edit_manifest(run, lambda m: (m["study"].update(named), m.update(initial=zlib.crc32(payload))))
    result = lrsearch.load(run)
    assert tiny.command("show", run).code == 0
    for use in (lambda: result.model, lambda: result.state_dict("initial")):
        with pytest.raises(InputError):
            use()
    assert not Path("sprung").exists()


@pytest.mark.skipif(os.name == "nt", reason="links need privileges there")
@pytest.mark.parametrize("name", ["rounds.jsonl", "run.json", "checkpoints"])
def test_a_link_out_of_the_folder_is_not_followed(run, name):
    shutil.move(run / name, "outside")
    (run / name).symlink_to(Path("outside").absolute())
    with pytest.raises(InputError, match="leads outside the run folder"):
        lrsearch.load(run).state_dict()
