"""What is sent to workers, and what is not."""

import threading
from dataclasses import replace

import optuna
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import lrsearch
from lrsearch.execution.packing import Failure, pack, unpack
from lrsearch.execution.workers.packed_job import PackedJob
from tests.execution.stage import prepared
from tests.tiny import batches, make_task, same_weights


def sent(task=None, **settings):
    with prepared(task, **settings) as run:
        return PackedJob.of(run.job, run.batch_source)


def locked_task():
    task = make_task()
    task.train_loader.dataset.lock = threading.Lock()
    return task


def test_views_of_one_tensor_do_not_repeat_it():
    views = batches(4000, 10, 0)
    assert len(pack(views)) < 2 * (4000 * 8 * 4 + 4000 * 8)


def test_an_optimizer_keeps_its_own_attributes_and_its_parameters():
    class Counting(torch.optim.SGD):
        pass

    with pytest.warns(FutureWarning):
        model = nn.utils.weight_norm(nn.Linear(2, 2))
    optimizer = Counting(model.parameters(), lr=0.1)
    optimizer.count = 7
    model, optimizer = unpack(pack((model, optimizer)))
    model(torch.ones(1, 2)).sum().backward()
    assert optimizer.count == 7
    assert all(p.grad is not None for p in optimizer.param_groups[0]["params"])


def test_a_loader_leaves_its_persistent_workers_behind():
    """This fails if torch renames DataLoader's private `_iterator`."""
    loader = DataLoader(range(4), batch_size=2, num_workers=1, persistent_workers=True)
    list(loader)
    assert [batch.tolist() for batch in unpack(pack(loader))] == [[0, 1], [2, 3]]
    assert loader._iterator is not None


@pytest.mark.parametrize("space", [{}, {"task.width": [8, 16]}], ids=["plain", "varied"])
def test_the_controllers_objects_and_secrets_are_not_sent(space):
    pruner = optuna.pruners.MedianPruner()
    pruner.lock = threading.Lock()
    serialized = sent(make_task, pruner=pruner, cluster="tls://secret", clip_norm=2, space=space)
    job, _ = serialized.load("cpu")
    assert b"secret" not in serialized.fields and b"optuna" not in serialized.fields
    assert job.study.clip_norm == 2
    assert not space or job.variant({"task.width": 8}).model[0].out_features == 8


def test_a_task_that_cannot_be_pickled_is_refused_by_its_part():
    with pytest.raises(lrsearch.InputError, match=r"train_loader cannot be sent.*_thread\.lock"):
        sent(locked_task())


def test_its_factory_makes_it_anew_in_the_runs_state():
    with prepared(locked_task) as run:
        nn.init.zeros_(run.job.task.model[0].weight)  # as a resume would
        job, _ = PackedJob.of(run.job, run.batch_source).load("cpu")
    assert same_weights(job.task.model.state_dict(), run.job.task.model.state_dict())


def test_another_version_is_refused():
    with pytest.raises(lrsearch.InputError, match=r"but the run has 0\.0\.0"):
        replace(sent(), version="0.0.0").load("cpu")


def test_an_error_that_cannot_be_rebuilt_keeps_its_words():
    class OddError(Exception):
        def __init__(self, one, other):
            super().__init__(f"{one} and {other}")

    error = Failure.of(OddError(1, 2)).rebuilt("worker 1")
    assert str(error) == "OddError: 1 and 2" and "on worker 1" in str(error.__cause__)
