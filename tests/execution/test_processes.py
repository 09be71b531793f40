"""Real worker processes. Each takes seconds to import torch, so the tests share two."""

import multiprocessing
import os
import signal
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import pytest
from torch.utils.data import DataLoader, Dataset

import lrsearch
from lrsearch.execution.workers import ProcessBackend
from tests.execution.contract import CLAUSES, Subject
from tests.execution.faults import Fault
from tests.execution.stage import chosen, workers_from
from tests.tiny import assert_same_run, greedy, make_task, points, search

pytestmark = pytest.mark.slow
PLAIN = {"stack": False, "threads": 1, "epochs": 2}


class LastingBackend(ProcessBackend):
    def close(self):
        """A search does not end these workers."""


@pytest.fixture(scope="module", autouse=True)
def backend():
    with workers_from(backend := LastingBackend(["cpu", "cpu"], threads=1)):
        yield backend
    ProcessBackend.close(backend)


def use_one_worker(backend, monkeypatch):
    """An error on one worker ends the others that are busy, and each would have to start anew."""
    first = backend.workers()[:1]
    monkeypatch.setattr(backend, "workers", lambda: first)


@pytest.mark.parametrize("name", CLAUSES)
def test_clause(name, backend, monkeypatch):
    if "exception" in name:
        use_one_worker(backend, monkeypatch)
    CLAUSES[name](Subject(partial(chosen, device="cpu", workers=2)))


def test_a_search_has_the_bits_of_one_process():
    task = make_task(dropout=0.2, norm=True)
    settings = PLAIN | {"epochs": 4, "checkpoint_every": 0}
    assert_same_run(search(task, workers=2, **settings), search(task, **settings))


def test_workers_train_at_the_same_time(tmp_path):
    class Meeting(lrsearch.Callback):
        def on_batch_end(self, state):
            (tmp_path / f"{state.branch}-{state.step}").touch()
            while not (tmp_path / f"{1 - state.branch}-{state.step}").exists():
                time.sleep(0.001)

    settings = {"gammas": [0.5, 1], "epochs": 1, "pruner": "none", "worker_retries": 0}
    result = greedy(workers=2, callbacks=[Meeting()], worker_timeout=30, **settings)
    assert sorted(result.history.state) == ["lost", "won"]


def test_local_classes_and_a_loaders_own_workers():
    class Noisy(Dataset):
        x, y = points(96, 0)

        def __len__(self):
            return len(self.x)

        def __getitem__(self, index):
            return self.x[index] + self.x[index].clone().normal_(), self.y[index]

    def task(workers):
        return replace(make_task(), train_loader=DataLoader(Noisy(), 16, True, num_workers=workers))

    if multiprocessing.get_start_method() != "fork":
        pytest.skip("without fork, PyTorch itself cannot give a local class to a loader's workers")
    assert_same_run(greedy(task(1), workers=2, **PLAIN), greedy(task(0), **PLAIN))


def test_data_that_a_worker_cannot_read_is_refused_before_training(backend, monkeypatch):
    class HereOnly:
        pid = os.getpid()

        def __iter__(self):
            if os.getpid() != self.pid:
                raise FileNotFoundError("photos/1.jpg")
            return iter(make_task().valid_loader)

    use_one_worker(backend, monkeypatch)
    message = "worker 1 on cpu cannot read the data: FileNotFoundError: photos/1.jpg"
    with pytest.raises(lrsearch.InputError, match=message):
        greedy(replace(make_task(), valid_loader=HereOnly()), workers=2)


@pytest.mark.skipif(sys.platform == "win32", reason="it signals other processes")
def test_ctrl_c_reaches_every_process_and_the_run_keeps_its_checkpoint(capfd):
    class CtrlC(lrsearch.Callback):
        def on_batch_end(self, state):
            if (state.branch, state.step) == (0, 3):
                for pid in (os.getpid(), os.getppid()):
                    os.kill(pid, signal.SIGINT)

    with pytest.raises(lrsearch.Interrupted):
        greedy(workers=2, callbacks=[CtrlC()], output="run", **PLAIN)
    printed = capfd.readouterr().err
    assert "Lost a worker" not in printed and "Traceback" not in printed
    assert lrsearch.load("run").summary["status"] == "interrupted"


@pytest.mark.parametrize(("how", "loss"), [("kill", "died"), ("hang", "was silent for 3 s")])
def test_a_lost_worker_costs_a_retry(how, loss, backend, monkeypatch):
    if how == "hang":  # its replacement would only repeat the start of the killed one's
        both = backend.workers()
        monkeypatch.setattr(backend, "workers", lambda: [w for w in both if not w.is_closed])
    settings = PLAIN | {"callbacks": [Fault("trace", how, branch=4, step=17)]}
    result = greedy(workers=2, worker_timeout=3 if how == "hang" else 600, **settings)
    assert not psutil.pid_exists(int(Path("trace").read_text()))
    assert loss in (result.folder / "run.log").read_text()
    assert_same_run(result, greedy(**settings))
