"""A training step makes the host wait no more than a plain loop does: never."""

import math
from contextlib import closing
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from lrsearch.config.source import StudySource
from lrsearch.core.records import Branch, TrainRequest
from lrsearch.engine.setup import SetupRequest, open_task
from lrsearch.execution.local import LocalExecutor
from lrsearch.training.optimizers.muon import Muon, muon_groups
from lrsearch.training.runner import Runner
from tests import tiny
from tests.devices.small import binary_task, segmentation_task, sequence_task
from tests.training.plain import network, task_of


def with_adamw():
    model = network(nn.BatchNorm1d(6), nn.Dropout(0.1))
    return task_of(model, torch.optim.AdamW(model.parameters()))


def with_a_masked_mean_and_penalties():
    def step(model, batch):
        scores, mask = model(batch[0]), batch[1] > 0
        losses = functional.cross_entropy(scores, batch[1], reduction="none")
        loss = (losses * mask).sum() / mask.sum() + scores.abs().mean() + scores.square().mean()
        return {"loss": loss, "size": scores.norm()}

    return task_of(loss=None, step=step)


def with_data_on_the_device():
    return task_of(train=DataLoader(TensorDataset(*(t.cuda() for t in tiny.points(32, 0))), 8))


def with_flags():
    batches = [(x, (x[:, :3] > 0).float()) for x, _ in tiny.batches(32, 8, 0)]
    return task_of(loss=nn.BCEWithLogitsLoss(), train=batches, valid=batches[:1])


class LooksAhead(torch.optim.SGD):
    def step(self, closure):
        self.param_groups[0]["params"][0].detach().mul_(1.01)
        closure()
        super().step()


def with_a_closure():
    return task_of(model := network(), LooksAhead(model.parameters(), lr=0.1))


def with_muon():
    return task_of(model := network(nn.Linear(6, 6)), Muon(muon_groups(model), lr=0.01))


def agreement(predictions, targets):
    return (predictions.argmax(1) == targets).float().mean()


CASES = {
    "fp16": (with_adamw, {"precision": "fp16", "clip_norm": 1, "ema": 0.9}),
    "fp16 with SGD": (task_of, {"precision": "fp16", "accumulate": 2}),
    "metrics": (task_of, {"metrics": ["accuracy", "f1", "recall", "top2_accuracy", agreement]}),
    "flags": (with_flags, {"metrics": ["accuracy", "f1", "iou"]}),
    "segmentation": (segmentation_task, {"metrics": ["accuracy", "iou", "f1", "auroc"]}),
    "recurrent dropout": (sequence_task, {}),
    "masked mean": (with_a_masked_mean_and_penalties, {"accumulate": 2}),
    "binary cross-entropy": (binary_task, {"precision": "fp32"}),
    "data on the device": (with_data_on_the_device, {}),
    "closure": (with_a_closure, {"precision": "fp32"}),
    "muon": (with_muon, {}),
    "stack": (task_of, {"stack": True, "metrics": ["f1"]}),
}


def waits_in_three_steps(gpu, source):
    """Those of a call that takes four steps, loading included, less those of one that takes one."""
    with (
        open_task(SetupRequest.of(source)) as setup,
        closing(LocalExecutor(setup.job, setup.batch_source)) as executor,
    ):
        assert setup.job.runtime.stack == (setup.job.study.stack is True)
        ids = (0, 1) if setup.job.runtime.stack else (0,)
        executor.place([Branch(id, None, {"lr": 0.01}) for id in ids], None)
        found = []
        for until in (4, 5, 9):
            gpu.waits.clear()
            positions = executor.train(TrainRequest(ids, until), until)
            assert {at.step for at in positions.values()} == {until}
            found.append(gpu.waits.copy())
    return found[2] - found[1]


@pytest.fixture(autouse=True)
def _without_a_time_limit(monkeypatch):
    monkeypatch.setattr(Runner, "longest_call", math.inf)


def study_of(**settings):
    return StudySource({"epochs": 3, "precision": "bf16"} | settings, Path.cwd())


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_no_step_waits(name, gpu):
    make, settings = CASES[name]
    assert not waits_in_three_steps(gpu, study_of(task=make(), **settings))


@pytest.mark.parametrize("transform", ["RandomHorizontalFlip", "RandomInvert"])
def test_built_in_images_make_no_step_wait(transform, gpu):
    data = {"name": "digits", "size": 12, "batch_size": 4, "transforms": [transform]}
    assert not waits_in_three_steps(gpu, study_of(data=data, model="mlp", valid_steps=1))


def test_a_wait_of_the_users_own_is_seen(gpu):
    def step(model, batch):
        loss = functional.cross_entropy(model(batch[0]), batch[1])
        return {"loss": loss, "value": loss.item()}

    assert waits_in_three_steps(gpu, study_of(task=task_of(step=step))).total() == 3
