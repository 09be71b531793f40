"""Settings that a task brings, as one that was taken from a framework does."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lrsearch
from lrsearch.store.reader import StoredRun
from lrsearch.task import PreparedTask

BROUGHT = {"epochs": 2, "seed": 7, "accumulate": 2, "monitor": "train_loss", "direction": "max"}


def make_task(settings=BROUGHT):
    x = torch.randn(48, 3)  # drawn from the global generator, as a careless split would be
    train, valid = (DataLoader(TensorDataset(p, p.sum(1, True)), 8) for p in x.split(32))
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    return PreparedTask(model, optimizer, nn.MSELoss(), train, valid, settings=settings)


def study_of(folder, task, **keywords):
    result = lrsearch.search(task=task, output=folder, quiet=True, **keywords)
    return StoredRun.read(result.folder).study


@pytest.mark.parametrize("task", [make_task(), make_task], ids=["object", "factory"])
def test_a_task_brings_settings(tmp_path, task):
    study = study_of(tmp_path, task, strategy="fixed")
    assert {key: study[key] for key in BROUGHT} == BROUGHT


def test_the_study_has_the_last_word_and_its_monitor_takes_no_direction(tmp_path):
    study = study_of(tmp_path, make_task(), strategy="fixed", epochs=1, monitor="valid_loss")
    assert (study["epochs"], study["accumulate"], study["direction"]) == (1, 2, None)


def test_a_task_brings_patience_to_the_search(tmp_path):
    task = make_task({"epochs": 1, "patience": 3})
    assert study_of(tmp_path / "a", task)["search"]["patience"] == 3
    assert study_of(tmp_path / "b", task, patience=None)["search"]["patience"] is None


def test_a_budget_in_epochs_takes_the_place_of_the_tasks_epochs(tmp_path):
    assert study_of(tmp_path, make_task(), budget="3 epochs")["epochs"] is None


def test_a_task_without_epochs_needs_them_from_the_study(tmp_path):
    with pytest.raises(lrsearch.InputError, match="epochs: is required"):
        study_of(tmp_path / "run", make_task({}))
    assert not (tmp_path / "run").exists()


def test_a_factory_makes_the_same_data_under_the_seed_that_it_brings(tmp_path):
    def factory():
        return make_task({"epochs": 2, "seed": 7})

    result = lrsearch.search(task=factory, output=tmp_path / "run", quiet=True)
    again = lrsearch.test(result.folder, split="valid", task=factory)
    assert again["valid_loss"] == pytest.approx(result.summary["best_value"])
    replayed = lrsearch.replay(result, to="best", quiet=True)
    assert replayed.summary["best_value"] == pytest.approx(result.summary["best_value"])


def test_a_run_comes_back_from_its_mirror(tmp_path):
    task, mirror = make_task(), (tmp_path / "mirror").as_uri()
    first, second = (
        lrsearch.search(task=task, output=tmp_path / name, mirror=mirror, quiet=True)
        for name in ("first", "second")
    )
    assert StoredRun.read(second.folder).info.uid == StoredRun.read(first.folder).info.uid
