"""The pool, with workers that run in this process, for speed; test_processes.py kills real ones."""

import pickle
import signal
import threading
from contextlib import closing, contextmanager
from dataclasses import replace
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import torch

import lrsearch
from lrsearch.core.records import TrainRequest
from lrsearch.execution.workers import PoolExecutor
from lrsearch.store.reader import StoredRun
from tests.execution.contract import epoch, two_rounds
from tests.execution.faults import Fault
from tests.execution.stage import LocalBackend, branches, finish, local, prepared, workers_from
from tests.tiny import assert_same_run, batches, greedy, make_task

LOSSY = {"ema": 0.9, "accumulate": 5}
SHORT = {"epochs": 1, "gammas": [0.5, 1], "stack": False}


@contextmanager
def pool(backend, task=None, **settings):
    with (
        prepared(task, **settings) as run,
        closing(PoolExecutor(run.job, run.batch_source, backend)) as it,
    ):
        yield it


def nth(number, wanted):
    seen = []
    return lambda method, _: method == wanted and (seen.append(1) or len(seen) == number)


def trains(branch):
    return lambda method, arguments: method == "train" and branch in arguments[0].branches


@pytest.fixture(scope="module")
def unbroken():
    with local(make_task(dropout=0.2, norm=True), **LOSSY) as reference:
        return two_rounds(reference)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "number"),
    [
        *[("open", 1), ("place", 1), ("place", 3), ("train", 1), ("train", 5), ("train", 9)],
        *[("score", 1), ("score", 4), ("drop", 1), ("finalize", 1), ("export", 2)],
    ],
)
def test_a_loss_at_any_request_changes_no_bit(method, number, unbroken):
    backend = LocalBackend(2, nth(number, method))
    with pool(backend, make_task(dropout=0.2, norm=True), **LOSSY) as executor:
        torch.testing.assert_close(two_rounds(executor), unbroken, rtol=0, atol=0)
    assert sum(worker.is_closed for worker in backend.all) == 1


def test_a_branch_that_had_diverged_is_found_out_again():
    with pool(LocalBackend(1, nth(1, "score"))) as executor:
        executor.place(branches(1e30, 0.1), None)
        assert [r.fault for r in finish(executor, epoch(1, 0, 1))] == ["diverged", None]


@pytest.mark.parametrize("retries", [1, 2])
def test_a_branch_that_kills_its_workers_fails_alone(retries):
    with pool(backend := LocalBackend(1, trains(1)), worker_retries=retries) as executor:
        executor.place(branches(0.01, 0.03, 0.1), None)
        results = finish(executor, epoch(1, 0, 1, 2))
        with pytest.raises(lrsearch.RunError, match="branch 1 are needed, but its retries"):
            executor.snapshot(1)
    assert [(r.step, r.fault) for r in results] == [(12, None), (0, "failed"), (12, None)]
    assert sum(worker.is_closed for worker in backend.all) == 1 + retries


def test_branches_are_dealt_evenly_and_no_tensor_travels_between_rungs():
    with pool(backend := LocalBackend(2), make_task(width=4096)) as executor:
        executor.place(branches(0.01, 0.02, 0.03), None)
        executor.place(branches(0.04, first=3), None)
        before = sum(worker.traffic for worker in backend.all)
        finish(executor, TrainRequest((0, 1, 2, 3), 6, ("raw",)))
        assert sum(worker.traffic for worker in backend.all) - before < 8000
        assert [worker.requests[-1][1][0].branches for worker in backend.all] == [(0, 2), (1, 3)]


def test_a_worker_that_joins_is_used_from_the_next_fork():
    with pool(backend := LocalBackend(1)) as executor:
        backend.count = 2
        executor.place(branches(0.01, 0.02), None)
        assert [method for method, _ in backend.all[1].requests] == ["open", "place"]


def test_a_worker_evaluates_and_its_loss_changes_no_score():
    task = replace(make_task(), test_loader=batches(40, 16, 2))
    arguments = {"lr": 0.1}, {"model": task.model.state_dict()}, "test"
    with pool(backend := LocalBackend(1, nth(2, "evaluate")), task) as executor:
        scores = executor.evaluate(*arguments)
        assert pickle.loads(backend.all[0].reply) == scores
        assert executor.evaluate(*arguments) == scores and backend.all[0].is_closed


def test_a_loaders_processes_can_be_sent_a_local_class_during_a_request_only():
    class Local(lrsearch.Callback):
        def on_batch_end(self, state):
            Path(pickle.loads(ForkingPickler.dumps(type(self))).__name__).touch()

    with pool(LocalBackend(1), callbacks=[Local()]) as executor:
        executor.place(branches(0.01), None)
        executor.train(epoch(1, 0), 1)
        assert Path("Local").exists() and not hasattr(ForkingPickler, "reducer_override")


def test_a_test_loader_that_cannot_be_sent_is_evaluated_here():
    task = replace(make_task(), test_loader=make_task().valid_loader)
    task.test_loader.dataset.lock = threading.Lock()
    with workers_from():
        scores = greedy(task, workers=2, **SHORT).summary["test"]
    assert scores and scores == greedy(task, **SHORT).summary["test"]


def test_without_retries_the_branch_fails_and_the_run_goes_on():
    with workers_from(LocalBackend(2, trains(1))):
        result = greedy(workers=2, worker_retries=0, **SHORT)
    assert list(result.history[result.history.state == "failed"].branch) == [1]
    assert result.summary["status"] == "finished"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"devices": ["cpu", "cuda:63"]}, "devices: cuda:63 is not available"),
        ({"devices": ["cpu", "cpu"], "workers": 1}, "workers: is 1, too few for 2 devices"),
    ],
)
def test_bad_devices_are_refused(settings, message):
    with pytest.raises(lrsearch.InputError, match=message):
        greedy(**settings)


def test_an_exception_is_not_retried(tmp_path):
    with pool(LocalBackend(), callbacks=[Fault("trace", "raise", 0, 2, times=9)]) as executor:
        executor.place(branches(0.01, 0.02), None)
        with pytest.raises(KeyError):
            finish(executor, epoch(1, 0, 1))
    assert len((tmp_path / "trace").read_text().split()) == 1


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        (LocalBackend(0), "No worker became available"),
        (LocalBackend(1, lambda *_: True), "survived loading"),
    ],
    ids=["none", "doomed"],
)
def test_without_workers_the_run_ends(backend, message):
    with pytest.raises(lrsearch.RunError, match=message), pool(backend, worker_timeout=0.1):
        pass


def test_a_checkpoint_leaves_out_a_branch_that_has_failed():
    def signal_when_branch_1_trains(method, arguments):
        if is_fatal := trains(1)(method, arguments):
            signal.raise_signal(signal.SIGINT)
        return is_fatal

    backend = LocalBackend(2, signal_when_branch_1_trains)
    with workers_from(backend), pytest.raises(KeyboardInterrupt):
        greedy(output="run", workers=2, worker_retries=0, epochs=1)
    assert lrsearch.load("run").summary["status"] == "interrupted"
    assert sorted(StoredRun.read(Path("run")).open_round.live) == [0, 2]
    assert_same_run(greedy(output="run", epochs=1), greedy(epochs=1))
