import argparse

import pytest
import torch
from torch import nn

from lrsearch.core.errors import StudyError
from lrsearch.task import PreparedTask
from lrsearch.zoo.checkpoint import start_from
from tests.zoo.samples import same, study_of


def make_task(classes=3, lr=0.1, kind=torch.optim.Adam):
    model = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Linear(4, classes))
    return PreparedTask(model, kind(model.parameters(), lr=lr), None, [], [])


@pytest.fixture
def donor():
    torch.manual_seed(0)
    task = make_task()
    task.model(torch.randn(5, 2)).square().sum().backward()
    task.optimizer.step()
    return task


@pytest.fixture
def start(tmp_path):
    def load(task, content, path="a.pt", **keys):
        if content is not None:
            torch.save(content, tmp_path / path)
        study = study_of(data="digits", checkpoint={"path": path, **keys})
        return " ".join(start_from(task, study, tmp_path))

    return load


def prefixed(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


def weights_of(task):
    return task.model.state_dict().values()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda weights: weights,
        lambda weights: prefixed("module.", weights),
        lambda weights: {"model": prefixed("_orig_mod.", weights), "epoch": 3},
        lambda weights: {"state_dict": prefixed("model.", weights)},
    ],
)
def test_common_wrappers_load_strictly(donor, start, wrap):
    notes = start(task := make_task(), wrap(donor.model.state_dict()))
    assert same(weights_of(task), weights_of(donor))
    assert notes == "Loaded 9 of the model's 9 tensors from a.pt."


def test_a_run_folder_gives_its_best_weights(donor, start, tmp_path):
    torch.save(donor.model.state_dict(), tmp_path / "best.pt")
    start(task := make_task(), None, path=".")
    assert same(weights_of(task), weights_of(donor))


def test_safetensors(donor, start, tmp_path):
    save_file = pytest.importorskip("safetensors.torch").save_file
    save_file(donor.model.state_dict(), tmp_path / "a.safetensors")
    start(task := make_task(), None, path="a.safetensors")
    assert same(weights_of(task), weights_of(donor))


def test_strict_shows_the_difference(donor, start):
    with pytest.raises(StudyError, match=r"2.weight is \[3, 4\], not \[5, 4\].*backbone_only"):
        start(make_task(classes=5), donor.model.state_dict())


@pytest.mark.parametrize(
    ("classes", "prefix", "keys"),
    [(5, "", {"match": "name"}), (5, "other.", {"match": "order"}), (3, "", {"backbone_only": 1})],
)
def test_a_part_is_loaded_and_the_rest_is_named(donor, start, classes, prefix, keys):
    task = make_task(classes)
    head = task.model[2].weight.clone()
    notes = start(task, prefixed(prefix, donor.model.state_dict()), **keys)
    assert task.model[1].running_mean.equal(donor.model[1].running_mean)
    assert task.model[2].weight.equal(head)
    assert "Not loaded, and so as they were: 2.weight, 2.bias." in notes


def test_a_snapshot_lacks_what_is_frozen_and_may_have_an_average(donor, start):
    (task := make_task()).model[0].requires_grad_(False)
    weights = {k: v for k, v in donor.model.state_dict().items() if not k.startswith("0.")}
    start(task, {"step": 1, "model": weights, "ema": {"2.bias": torch.ones(3)}}, ema=True)
    assert task.model[2].bias.tolist() == [1, 1, 1]
    assert task.model[2].weight.equal(donor.model[2].weight)


@pytest.mark.parametrize("regrouped", [False, True])
def test_optimizer_state_comes_without_its_rate(donor, start, regrouped):
    def head_first(parameters, lr):
        parameters = list(parameters)
        return torch.optim.Adam([{"params": parameters[4:]}, {"params": parameters[:4]}], lr=lr)

    task = make_task(lr=0.5, kind=head_first if regrouped else torch.optim.Adam)
    content = {"model": donor.model.state_dict(), "optimizer": donor.optimizer.state_dict()}
    start(task, content)
    assert not task.optimizer.state
    assert "state for 6 of 6 parameters" in start(task, content, optimizer=True)
    assert task.optimizer.param_groups[0]["lr"] == 0.5
    for ours, theirs in zip(task.model.parameters(), donor.model.parameters(), strict=True):
        assert task.optimizer.state[ours]["exp_avg"].equal(donor.optimizer.state[theirs]["exp_avg"])
    with pytest.raises(StudyError, match="not that of SGD"):
        start(make_task(kind=torch.optim.SGD), content, optimizer=True)


@pytest.mark.parametrize(
    ("extra", "keys", "message"),
    [
        ({"args": argparse.Namespace()}, {}, r"holds code \(argparse.Namespace\)"),
        ({}, {"ema": True}, "checkpoint.ema: .* has no moving average"),
        ({}, {"optimizer": True}, "checkpoint.optimizer: the file has no optimizer state"),
        ({"model": {"x": torch.ones(1)}}, {"match": "name"}, "nothing in .* fits the model"),
    ],
)
def test_what_cannot_be_done_is_said(donor, start, extra, keys, message):
    with pytest.raises(StudyError, match=message):
        start(make_task(), {"model": donor.model.state_dict()} | extra, **keys)


@pytest.mark.parametrize("raw", [b"", b"PK\x03\x04 cut off", b"some text"])
def test_a_damaged_file_is_named(start, tmp_path, raw):
    (tmp_path / "a.pt").write_bytes(raw)
    with pytest.raises(StudyError, match=r"checkpoint.path: .*a.pt"):
        start(make_task(), None)
