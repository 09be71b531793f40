"""The stacked path beside the plain one."""

import signal
from dataclasses import replace

import pytest
import torch

import lrsearch
from lrsearch.execution.local import LocalExecutor
from tests import tiny
from tests.tiny import greedy
from tests.training.plain import make_task

OPTIMIZERS = {
    "sgd": lambda groups: torch.optim.SGD(groups, lr=0.05),
    "nesterov": lambda groups: torch.optim.SGD(groups, 0.05, 0.9, weight_decay=0.01, nesterov=True),
    "adam": lambda groups: torch.optim.Adam(groups, lr=0.01, weight_decay=0.01, amsgrad=True),
    "adamw": lambda groups: torch.optim.AdamW(groups, lr=0.01),
}


def in_double(optimizer):
    task = make_task(dropout=0.2, norm=True)
    model = task.model.double()
    groups = [{"params": model[4].parameters()}, {"params": model[:4].parameters(), "lr": 0.02}]
    data = [(x.double(), y) for x, y in tiny.batches(42, 16, 0)]
    return replace(
        task, optimizer=OPTIMIZERS[optimizer](groups), train_loader=data, valid_loader=data
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "fused", "horizon"),
    [
        *((name, False, 1) for name in OPTIMIZERS),
        ("nesterov", True, 1 / 3),
        ("adamw", True, 1 / 3),
    ],
)
def test_a_stack_trains_as_its_branches_would(optimizer, fused, horizon):
    settings = {"horizon": horizon, "epochs": 2 if horizon == 1 else 1, "gammas": [0.5, 2]}
    settings |= {"clip_norm": 0.5, "score": "mean", "fused": fused}
    settings |= {"metrics": ["accuracy"], "space": {"weight_decay": [0.01, 0.3]}}
    stacked, plain = (greedy(in_double(optimizer), stack=s, **settings) for s in (True, False))
    assert "stack: True" in (stacked.folder / "run.log").read_text()
    for column in ("optimizer_lr", "train_loss", "train_accuracy", "valid_loss"):
        assert stacked.history[column].tolist() == pytest.approx(plain.history[column].tolist())
    torch.testing.assert_close(stacked.state_dict("latest"), plain.state_dict("latest"))
    states = [result.optimizer.state_dict()["state"] for result in (stacked, plain)]
    torch.testing.assert_close(*states)


def test_a_stack_that_is_stopped_between_its_steps_resumes_to_the_same_weights(monkeypatch):
    def run(output):
        return greedy(in_double("adamw"), stack=True, epochs=2, horizon=2, output=output)

    def train_then_stop(self, request, limit, train=LocalExecutor.train):
        positions = train(self, request, 1)
        if {at.step for at in positions.values()} == {2}:
            signal.raise_signal(signal.SIGTERM)
        return positions

    with monkeypatch.context() as patch, pytest.raises(lrsearch.Interrupted):
        patch.setattr(LocalExecutor, "train", train_then_stop)
        run("stopped")
    tiny.assert_same_run(run("stopped"), run("whole"))


def test_a_stack_runs_the_model_once_for_all_and_a_diverged_row_harms_no_other():
    calls = []

    def step(model, batch):
        calls.append(model.training)
        return (model(batch[0])[:, 0] - batch[1]).square().mean()

    task, gammas = replace(make_task(lr=0.01), step=step), [0.5, 1, 1e9]
    stacked = greedy(task, stack=True, gammas=gammas, epochs=1)
    assert sum(calls) == 12  # the trials before training leave no trace
    plain = greedy(task, gammas=gammas, epochs=1)
    assert stacked.history.state.tolist() == plain.history.state.tolist()
    torch.testing.assert_close(stacked.state_dict(), plain.state_dict())


def test_a_model_that_vmap_cannot_run_falls_back_with_the_reason(caplog):
    task = make_task()

    def step(model, batch):
        loss = task.loss(model(batch[0]), batch[1])
        return loss if loss > 0 else -loss

    stacked = greedy(replace(task, step=step), stack=True, epochs=1)
    tiny.assert_same_run(stacked, greedy(task, epochs=1))
    assert "stack is off, because the model fails with it: vmap" in caplog.text


@pytest.mark.parametrize(("deterministic", "expected"), [(False, True), (True, False)])
def test_auto_stacks_a_wide_search_of_a_small_network(deterministic, expected):
    task = replace(make_task(), train_loader=tiny.batches(200, 4, 0))
    result = greedy(task, gammas=[0.3, 0.5, 1, 2], epochs=1, deterministic=deterministic)
    assert f"stack: {expected}" in (result.folder / "run.log").read_text()
