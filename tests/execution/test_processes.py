"""Whole searches on loky workers."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace

import psutil
import pytest
from torch.utils.data import DataLoader, Dataset, TensorDataset

import lrsearch
from tests.execution.faults import Fault
from tests.execution.stage import is_gone, python, wait_until
from tests.tiny import assert_same_run, greedy, make_task, points, search

PLAIN = {"stack": False, "threads": 1}


@pytest.mark.slow
def test_a_search_has_the_bits_of_one_process(lasting_workers):
    task = make_task(dropout=0.2, norm=True)
    settings = PLAIN | {"epochs": 6, "checkpoint_every": 0}
    assert_same_run(search(task, workers=2, **settings), search(task, **settings))


def test_workers_train_at_the_same_time(lasting_workers, tmp_path):
    class Meeting(lrsearch.Callback):
        def on_batch_end(self, state):
            (tmp_path / f"{state.branch}-{state.step}").touch()
            while not (tmp_path / f"{1 - state.branch}-{state.step}").exists():
                time.sleep(0.001)

    settings = {"gammas": [0.5, 1], "epochs": 1, "pruner": "none", "worker_retries": 0}
    result = greedy(workers=2, callbacks=[Meeting()], worker_timeout=30, **settings)
    assert sorted(result.history.state) == ["lost", "won"]


def test_a_test_loader_that_cannot_be_sent_is_evaluated_here(lasting_workers):
    locked = DataLoader(TensorDataset(*points(40, 2)), 16)
    locked.dataset.lock = threading.Lock()
    task = replace(make_task(), test_loader=locked)
    scores = greedy(task, workers=2, **PLAIN).summary["test"]
    assert scores and scores == greedy(task, **PLAIN).summary["test"]


def test_local_classes_and_a_loaders_own_workers(lasting_workers):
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


def test_data_that_a_worker_cannot_read_is_refused_before_training(lasting_workers):
    class HereOnly:
        pid = os.getpid()

        def __iter__(self):
            if os.getpid() != self.pid:
                raise FileNotFoundError("photos/1.jpg")
            return iter(make_task().valid_loader)

    message = "worker 1 on cpu cannot read the data: FileNotFoundError: photos/1.jpg"
    with pytest.raises(lrsearch.InputError, match=message):
        greedy(replace(make_task(), valid_loader=HereOnly()), workers=2)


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


@pytest.mark.slow
@pytest.mark.parametrize(("how", "loss"), [("kill", "died"), ("hang", "was silent for 5 s")])
def test_a_lost_worker_costs_a_retry(how, loss, lasting_workers, tmp_path):
    settings = PLAIN | {"callbacks": [Fault("trace", how, branch=4, step=17)]}
    result = greedy(workers=2, worker_timeout=5 if how == "hang" else 600, **settings)
    assert not psutil.pid_exists(int((tmp_path / "trace").read_text()))
    assert any(loss in log.read_text() for log in result.folder.glob("*.log"))
    assert_same_run(result, greedy(**settings))


@pytest.mark.slow
def test_without_retries_the_branch_fails_and_the_run_goes_on(lasting_workers):
    result = greedy(workers=2, worker_retries=0, callbacks=[Fault("trace", "kill", 1, 3)])
    assert list(result.history[result.history.state == "failed"].branch) == [1]
    assert result.summary["status"] == "finished"


SCRIPT = """
import os, pathlib, time, torch, lrsearch
from tests.tiny import make_task

MAIN = os.getpid()

class Slow(torch.nn.Linear):
    def forward(self, x):
        if self.training and os.getpid() != MAIN:
            pathlib.Path("training").touch()
            time.sleep(0.02)
        return super().forward(x)

task, model = make_task(), Slow(8, 3)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
objects = model, optimizer, task.loss, task.train_loader, task.valid_loader
try:
    lrsearch.search(*objects, epochs=1000, strategy="greedy", workers=1, output="run", stack=False)
except lrsearch.Interrupted:
    print("interrupted", flush=True)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it signals a process group")
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_a_script_without_a_guard_leaves_no_process_behind(name, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with python("script.py", start_new_session=True, **streams) as process:
        wait_until(lambda: (tmp_path / "training").exists() or process.poll() is not None)
        family = psutil.Process(process.pid).children(recursive=True)
        (os.killpg if name == "SIGINT" else os.kill)(process.pid, getattr(signal, name))
        out, err = process.communicate(timeout=60)
    wait_until(lambda: all(map(is_gone, family)), seconds=10)
    assert family
    if name == "SIGINT":
        assert out == "interrupted\n" and "Lost a worker" not in err and "Traceback" not in err
        assert lrsearch.load("run").summary["status"] == "interrupted"
