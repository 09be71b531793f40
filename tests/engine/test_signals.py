"""The command under signals, limits and permissions."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

import lrsearch
from lrsearch.store.writer import RunWriter
from tests import tiny
from tests.engine import victims

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals and limits")
ENVIRONMENT = os.environ | {"PYTHONPATH": str(tiny.ROOT)}

SLOW_TASK = """
import pathlib, time
import lrsearch
from tests.engine import victims

class Dawdle(lrsearch.Callback):
    def on_batch_end(self, state):
        if state.step > 14 and pathlib.Path("dawdle").exists():
            pathlib.Path("reached").touch()
            time.sleep(0.3)

def make_task():
    return victims.make_task(loader_workers=1)
"""
STUDY = "{epochs: 3, task: train.py:make_task, callbacks: [train.py:Dawdle], search: greedy}"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGUSR1"])
def test_a_signal_checkpoints_in_mid_epoch_and_leaves_nothing_behind(name):
    Path("train.py").write_text(SLOW_TASK)
    Path("study.yaml").write_text(STUDY)
    Path("dawdle").touch()
    process = victims.processes().Process(
        target=victims.command_in_own_group, args=("run", "study.yaml")
    )
    process.start()
    while not Path("reached").exists():
        assert process.is_alive(), Path("printed.txt").read_text()
        time.sleep(0.05)
    children = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, getattr(signal, name))  # as a terminal or a scheduler sends it
    process.join(60)
    printed = Path("printed.txt").read_text()

    assert process.exitcode == 130
    assert "same command" in printed
    assert "Traceback" not in printed
    assert children
    assert not psutil.wait_procs(children, timeout=10)[1]
    stopped = lrsearch.load("runs/study")
    assert 3 + 3 * 2 / 12 < stopped.summary["cost_epochs"] < 6
    assert stopped.state_dict()
    Path("dawdle").unlink()
    whole = lrsearch.run("study.yaml", output="whole", quiet=True)
    tiny.assert_same_run(lrsearch.run("study.yaml", quiet=True), whole)


@pytest.mark.slow
def test_an_alias_bomb_is_refused_under_a_cap_on_memory_and_time():
    lines = [f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(20)]
    Path("bomb.yaml").write_text("\n".join(["a0: &a0 [x]", *lines]))
    capped = 'ulimit -t 10; ulimit -v 1000000 2>/dev/null; exec "$0" -m lrsearch check bomb.yaml'
    ran = subprocess.run(["sh", "-c", capped, sys.executable], env=ENVIRONMENT, capture_output=True)
    assert ran.returncode == 2
    assert b"aliases expand" in ran.stderr


def test_a_read_only_folder_is_readable_and_says_why_it_cannot_go_on():
    with tempfile.TemporaryDirectory() as name:
        folder = tiny.greedy(epochs=2, output=name).folder
        for path in [*folder.rglob("*"), folder]:
            path.chmod(0o555)
        user = os.geteuid()
        os.seteuid(user or 65534)  # root may write anywhere
        try:
            assert lrsearch.load(folder).state_dict()
            with pytest.raises(lrsearch.InputError, match=r"Cannot write to .*Permission denied"):
                RunWriter(folder)
        finally:
            os.seteuid(user)
        assert lrsearch.load(folder).summary["epochs_run"] == 2
