"""torchrun does not pass SIGUSR1 on, and exits with 1 after any signal."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import lrsearch
from tests.execution import loopback
from tests.execution.stage import ENVIRONMENT, is_gone, wait_until
from tests.tiny import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _study():
    Path("study.yaml").write_text("epochs: 100000\ntask: tests.tiny:make_task\nsearch: greedy\n")


def signal_and_wait(process):
    wait_until(Path("runs/study/rounds.jsonl").exists)
    wait_until(lambda: Path("runs/study/rounds.jsonl").stat().st_size)
    descendants = psutil.Process(process.pid).children(recursive=True)
    try:
        process.send_signal(signal.SIGUSR1)
        wait_until(lambda: process.poll() is not None and all(map(is_gone, descendants)), 60)
    finally:
        for each in descendants:
            if not is_gone(each):
                each.kill()
    assert lrsearch.load("runs/study").summary["status"] == "interrupted"


def test_ranks_checkpoint_and_end_when_torchrun_dies():
    silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with loopback.torchrun("-m", "lrsearch", "run", "study.yaml", **silent) as process:
        signal_and_wait(process)
    assert process.returncode == -signal.SIGUSR1


def test_the_documented_script_requeues():
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/scaling.md").read_text("utf-8"), re.S)
    [script] = [block for block in blocks if "scontrol requeue" in block]
    Path("launcher.py").write_text(loopback.TORCHRUN)
    commands = {
        "torchrun": f'shift 2; exec "{sys.executable}" launcher.py "$@"',  # it sets two ranks
        "scontrol": 'echo "$@" > requeued',
    }
    for name, text in commands.items():
        Path(name).write_text(f"#!/bin/sh\n{text}\n")
        Path(name).chmod(0o755)
    environment = ENVIRONMENT | {"GLOO_SOCKET_IFNAME": loopback.LOOPBACK, "SLURM_JOB_ID": "7"}
    environment["PATH"] = f"{Path.cwd()}{os.pathsep}{environment['PATH']}"
    with subprocess.Popen(["bash", "-c", script], env=environment) as process:
        signal_and_wait(process)
    assert Path("requeued").read_text() == "requeue 7\n"
