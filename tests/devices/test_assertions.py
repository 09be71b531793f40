"""A branch that fails an assertion on the GPU does not lose the run."""

import os
import pickle
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

import lrsearch
from lrsearch.core.errors import RunError
from lrsearch.execution.workers.server import WorkerServer
from lrsearch.training.device import assertions
from tests import tiny
from tests.devices.pretend import pretend_gpu
from tests.devices.small import binary_task, fixed, sampling_task
from tests.training.plain import task_of


def states(result):
    return dict(zip(result.history.branch, result.history.state, strict=True))


@pytest.mark.parametrize("has_step", [True, False])
def test_binary_cross_entropy_of_nan_only_ends_its_branch(has_step, gpu):
    def loss(scores, targets):
        return functional.binary_cross_entropy(scores.sigmoid()[:, 0], targets / 2)

    task = binary_task() if has_step else replace(binary_task(), step=None, loss=loss)
    result = tiny.greedy(task, epochs=1, planned_lrs=[[0.1, 1e30]])
    assert sorted(states(result).values()) == ["diverged", "won"]


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_guarded_loss_is_torchs_for_numbers(reduction):
    x, y = torch.rand(5, requires_grad=True), torch.rand(5)
    pair = [
        f(x, y, reduction=reduction)
        for f in (assertions.binary_cross_entropy, functional.binary_cross_entropy)
    ]
    assert torch.equal(*pair)
    assert torch.equal(*(torch.autograd.grad(each.sum(), x)[0] for each in pair))


def test_a_resume_does_not_play_the_branch_that_killed_the_device():
    def run():
        with pretend_gpu():
            task = sampling_task()
            return tiny.greedy(task, epochs=2, planned_lrs=[[0.1], [0.1, 1e30, 0.2]], output="run")

    with pytest.raises(RunError, match=r"running branch \d \(lr 1e\+30\).*resumes the run without"):
        run()
    assert lrsearch.load("run").summary["epochs_run"] == 1
    result = run()
    assert result.summary["status"] == "finished"
    assert list(result.history.query("state == 'failed'").lr) == [1e30]


def test_after_a_stack_killed_the_device_its_branches_run_apart_until_one_is_blamed():
    def step(model, batch):
        scores = model(batch[0])
        scores.gather(1, 3 * ~(scores * scores).sum(1, keepdim=True).isfinite())
        return functional.cross_entropy(scores, batch[1])

    def run():
        with pretend_gpu():
            settings = {"planned_lrs": [[0.1, 1e30, 0.2]], "stack": True, "output": "run"}
            return tiny.greedy(task_of(loss=None, step=step), epochs=1, **settings)

    for message in ("If this happens again", r"running branch \d \(lr 1e\+30\)"):
        with pytest.raises(RunError, match=message):
            run()
    assert list(run().history.query("state == 'failed'").lr) == [1e30]


def test_the_only_branch_is_not_blamed_for_a_bad_label():
    good = tiny.batches(56, 16, 0)
    bad = [*good[:2], (good[2][0], good[2][1] + 3), good[3]]
    with pretend_gpu(), pytest.raises(RunError, match="label or an index that is out of range"):
        fixed(task_of(train=bad), output="run")
    with pretend_gpu():
        assert list(states(fixed(task_of(train=good), output="run")).values()) == ["won"]


def test_a_worker_whose_device_is_lost_ends_so_that_the_pool_replaces_it(gpu, monkeypatch):
    server = WorkerServer("worker", "cuda")
    monkeypatch.setattr(server, "_dispatch", lambda *_: torch.cuda.synchronize())
    monkeypatch.setattr(os, "_exit", lambda code: pytest.fail(f"exit code {code}"))
    monkeypatch.setattr("multiprocessing.parent_process", object)
    gpu.is_dead = True
    with pytest.raises(pytest.fail.Exception, match="exit code 1"):
        server.answer(pickle.dumps(("train", ())))
