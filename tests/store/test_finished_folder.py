"""A finished folder holds no more than its commands need."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import lrsearch
from lrsearch.store.reader import StoredRun
from tests import tiny
from tests.store.small import greedy

STUDY = {"epochs": 5, "gammas": [1], "envelope": "linear"}


def make_task():
    """Its weights take 1.6 MB, of which nearly all are in a parameter that does nothing."""
    task = tiny.make_task()
    task.model.ballast = torch.nn.Parameter(torch.zeros(400_000))
    task.model.register_forward_hook(lambda model, _, output: output + 0 * model.ballast[0])
    loader = list(task.valid_loader)[:2]
    optimizer = torch.optim.AdamW(task.model.parameters(), 0.01)
    return replace(task, optimizer=optimizer, train_loader=loader, valid_loader=loader)


def copies_in(folder):
    size = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
    return round(size / (folder / "best.pt").stat().st_size)


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    mirror = str(folder / "mirror")
    return tiny.greedy(make_task(), output=folder / "run", mirror=mirror, **STUDY)


def test_it_holds_the_start_the_best_and_the_snapshots_to_go_on_from(result):
    snapshots = len(list(result.folder.glob("checkpoints/latest-*")))
    assert snapshots <= 2 and copies_in(result.folder) == 2 + 3 * snapshots
    assert copies_in(result.folder.with_name("mirror")) == 2 + 3


def test_its_commands_work(result):
    loaded = lrsearch.load(result.folder, task=make_task())
    assert tiny.same_weights(loaded.model.state_dict(), torch.load(result.folder / "best.pt"))
    assert {state["step"].item() for state in loaded.optimizer.state.values()} == {10}
    replayed = lrsearch.replay(result, output="replay", quiet=True)
    assert tiny.same_weights(replayed.state_dict(), result.state_dict("latest"))
    assert copies_in(replayed.folder) == 2 + 3
    longer = lrsearch.extend(result, epochs=6, output="longer", budget=1, quiet=True)
    assert longer.summary["best_value"] <= result.summary["best_value"]


def test_a_damaged_snapshot_costs_only_the_optimizers_state(result, caplog):
    run = Path(shutil.copytree(result.folder, "run"))
    next(run.glob("checkpoints/latest-*step10.pt")).write_bytes(b"")
    assert tiny.same_weights(lrsearch.load(run).state_dict(), result.state_dict())
    assert "Using best.pt" in caplog.text


@pytest.mark.parametrize("keys", [{}, {"average_best": 2, "keep_epochs": [1]}])
def test_early_best_weights_keep_their_optimizer_through_later_rounds_and_a_resume(keys):
    class Ruin(lrsearch.Callback):
        def on_step_end(self, state):
            if state.epoch > 2:
                state.model[0].weight.data.zero_()

    def run(epochs):
        return greedy(callbacks=[Ruin()], gammas=[1], epochs=epochs, output="run", **keys)

    first = run(4)
    best = StoredRun.read(first.folder).export("best")
    assert first.summary["best_epoch"] <= 2 and best["optimizer"]["state"]
    later = StoredRun.read(run(6).folder)
    torch.testing.assert_close(later.export("best")["optimizer"], best["optimizer"])
    assert all(later.export(label)["model"] for label in later.marks)
