"""A training step makes the host wait no more than a plain loop does: never."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import lrsearch
from lrsearch.training.optimizers.muon import Muon, muon_groups
from lrsearch.training.runner import Runner
from tests import tiny
from tests.devices.small import binary_task, fixed, segmentation_task, sequence_task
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
    "binary cross-entropy": (binary_task, {}),
    "data on the device": (with_data_on_the_device, {}),
    "closure": (with_a_closure, {}),
    "muon": (with_muon, {}),
    "stack": (task_of, {"strategy": "greedy", "stack": True, "metrics": ["f1"]}),
}


@pytest.fixture
def waits(gpu, monkeypatch):
    """The waits in all training steps, loading included, but for a branch's first."""
    found, train_steps = [], Runner._train_steps

    def counting(self, wave, steps, *rest):
        before = gpu.waits.copy()
        reached = train_steps(self, wave, steps, *rest)
        found.append(gpu.waits - before if steps.start else {})
        return reached

    monkeypatch.setattr(Runner, "_train_steps", counting)
    return found


@pytest.mark.parametrize("name", CASES)
def test_no_step_waits(name, waits):
    make, settings = CASES[name]
    assert fixed(make(), **settings).summary["status"] == "finished"
    assert len(waits) > 1 and not any(waits)


@pytest.mark.parametrize("transform", ["RandomHorizontalFlip", "RandomInvert"])
def test_built_in_images_make_no_step_wait(transform, waits):
    data = {"name": "digits", "size": 12, "batch_size": 4, "transforms": [transform]}
    study = {"data": data, "model": "mlp", "epochs": 1, "search": {"strategy": "fixed"}}
    lrsearch.run(study, steps_per_epoch=4, valid_steps=1, quiet=True)
    assert len(waits) > 1 and not any(waits)


def test_a_wait_of_the_users_own_is_seen(waits):
    def step(model, batch):
        loss = functional.cross_entropy(model(batch[0]), batch[1])
        return {"loss": loss, "value": loss.item()}

    fixed(replace(task_of(), step=step))
    assert sum(sum(each.values()) for each in waits) == 3
