"""Lost workers. Hosts in this process make the many cases quick; real deaths are tested beside."""

import pickle
import signal
from contextlib import closing, contextmanager
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import torch

import lrsearch
from lrsearch.core.records import TrainRequest
from lrsearch.execution import choice
from lrsearch.execution.host import Host
from lrsearch.execution.pool import PoolExecutor
from lrsearch.execution.workers import WorkerLostError
from lrsearch.store.reader import StoredRun
from tests.execution.contract import epoch, two_rounds
from tests.execution.mishaps import Mishap
from tests.execution.stage import branches, finish, local, prepared
from tests.tiny import assert_same_run, greedy, make_task


@pytest.fixture(autouse=True)
def _undo_what_hosts_do_to_their_process(monkeypatch):
    monkeypatch.setattr(ForkingPickler, "reducer_override", lambda *_: NotImplemented, False)


class Mortal:
    """A real host that is lost, after doing the work, on the requests that `is_fatal` picks."""

    device = "cpu"

    def __init__(self, name, is_fatal):
        self.name, self._host, self._is_fatal = name, Host(name), is_fatal
        self.requests, self.is_dismissed = [], False

    def send(self, request):
        self.requests.append(pickle.loads(request))
        self._reply = self._host.answer(request)

    def receive(self, timeout):
        if self._is_fatal(*self.requests[-1]):
            raise WorkerLostError("died")
        return self._reply

    def dismiss(self):
        self.is_dismissed = True


class Mortals:
    def __init__(self, count=2, is_fatal=lambda method, arguments: False):
        self.count, self._is_fatal, self.all = count, is_fatal, []

    def workers(self):
        while len(alive := [each for each in self.all if not each.is_dismissed]) < self.count:
            self.all.append(Mortal(f"worker {len(self.all)}", self._is_fatal))
        return alive

    def close(self):
        pass


@contextmanager
def pool(fleet, task=None, **settings):
    with (
        prepared(task, **settings) as run,
        closing(PoolExecutor(run.job, run.batch_source, fleet)) as it,
    ):
        yield it


def nth(number, wanted):
    seen = []
    return lambda method, _: method == wanted and (seen.append(1) or len(seen) == number)


def trains(branch):
    return lambda method, arguments: method == "train" and branch in arguments[0].branches


@pytest.mark.parametrize(
    ("method", "number"),
    [
        *[("open", 1), ("place", 1), ("place", 3), ("train", 1), ("train", 5), ("train", 9)],
        *[("score", 1), ("score", 4), ("drop", 1), ("finalize", 1), ("export", 2)],
    ],
)
def test_a_loss_at_any_request_changes_no_bit(method, number):
    task = make_task(dropout=0.2, norm=True)
    with local(task, ema=0.9, accumulate=5) as reference:
        expected = two_rounds(reference)
    with pool(fleet := Mortals(2, nth(number, method)), task, ema=0.9, accumulate=5) as executor:
        torch.testing.assert_close(two_rounds(executor), expected, rtol=0, atol=0)
    assert sum(worker.is_dismissed for worker in fleet.all) == 1


def test_a_branch_that_had_diverged_is_found_out_again():
    with pool(Mortals(1, nth(1, "score"))) as executor:
        executor.place(branches(1e30, 0.1), None)
        assert [r.fault for r in finish(executor, epoch(1, 0, 1))] == ["diverged", None]


@pytest.mark.parametrize("retries", [1, 2])
def test_a_branch_that_kills_its_workers_fails_alone(retries):
    with pool(fleet := Mortals(1, trains(1)), worker_retries=retries) as executor:
        executor.place(branches(0.01, 0.03, 0.1), None)
        readings = finish(executor, epoch(1, 0, 1, 2))
        with pytest.raises(lrsearch.RunError, match="branch 1 are needed, but its retries"):
            executor.snapshot(1)
    assert [(r.step, r.fault) for r in readings] == [(12, None), (0, "failed"), (12, None)]
    assert sum(worker.is_dismissed for worker in fleet.all) == 1 + retries


def test_branches_are_dealt_evenly_and_no_tensor_travels_between_rungs():
    with pool(fleet := Mortals(2), make_task(width=4096)) as executor:
        executor.place(branches(0.01, 0.02, 0.03), None)
        executor.place(branches(0.04, first=3), None)
        before = executor.traffic.sent + executor.traffic.received
        finish(executor, TrainRequest((0, 1, 2, 3), 6, ("raw",)))
        assert executor.traffic.sent + executor.traffic.received - before < 8000
        assert [worker.requests[-1][1][0].branches for worker in fleet.all] == [(0, 2), (1, 3)]


def test_a_worker_that_joins_is_used_from_the_next_fork():
    with pool(fleet := Mortals(1)) as executor:
        fleet.count = 2
        executor.place(branches(0.01, 0.02), None)
        assert [method for method, _ in fleet.all[1].requests] == ["open", "place"]


def test_an_exception_is_not_retried(tmp_path):
    with pool(Mortals(), callbacks=[Mishap("trace", "raise", 0, 2, times=9)]) as executor:
        executor.place(branches(0.01, 0.02), None)
        with pytest.raises(KeyError):
            finish(executor, epoch(1, 0, 1))
    assert len((tmp_path / "trace").read_text().split()) == 1


@pytest.mark.parametrize(
    ("fleet", "message"),
    [(Mortals(0), "No worker became available"), (Mortals(1, lambda *_: True), "survived loading")],
    ids=["none", "doomed"],
)
def test_without_workers_the_run_ends(fleet, message):
    with pytest.raises(lrsearch.RunError, match=message), pool(fleet, worker_timeout=0.1):
        pass


def test_a_checkpoint_leaves_out_a_branch_that_has_failed(monkeypatch):
    def signal_when_branch_1_trains(method, arguments):
        if is_fatal := trains(1)(method, arguments):
            signal.raise_signal(signal.SIGINT)
        return is_fatal

    monkeypatch.setattr(
        choice, "ProcessBackend", lambda *_: Mortals(2, signal_when_branch_1_trains)
    )
    with pytest.raises(KeyboardInterrupt):
        greedy(output="run", workers=2, worker_retries=0)
    assert lrsearch.load("run").summary["status"] == "interrupted"
    assert sorted(StoredRun.read(Path("run")).open_round.live) == [0, 2]
    assert_same_run(greedy(output="run"), greedy())
