"""Two gloo processes under torchrun. Where there are two GPUs, the last test uses NCCL."""

import json
import os
import re
import signal
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import torchmetrics

import lrsearch
from lrsearch.execution.ranks import RankExecutor
from lrsearch.execution.ranks.rank_meter import _reduced
from lrsearch.execution.ranks.shares import Shard
from tests.execution.contract import CLAUSES
from tests.execution.loopback import LOOPBACK, torchrun
from tests.execution.on_ranks import SCENARIOS, assert_agree
from tests.execution.stage import ENVIRONMENT, is_gone, prepared, wait_until
from tests.tiny import ROOT

STUDY = """
epochs: 2
task: tests.tiny:make_task
search: greedy
precision: fp32
tf32: false
stack: false
"""


@pytest.mark.parametrize(("count", "size"), [(4, 2), (7, 2), (11, 3), (64, 8)])
def test_the_shares_of_a_batch_make_it_up(count, size):
    batch = {
        "x": [torch.arange(count), np.arange(count)],
        "id": list(map(str, range(count))),
        "k": 3,
    }
    shares = [Shard(rank, size).share(batch).batch for rank in range(size)]
    assert torch.equal(torch.cat([share["x"][0] for share in shares]), batch["x"][0])
    assert [name for share in shares for name in share["id"]] == batch["id"]
    assert all(len(s["x"][1]) == len(s["id"]) >= 2 and s["k"] == 3 for s in shares)


def test_a_detectors_batch_is_divided_by_image():
    images, boxes = [torch.zeros(3, n, n) for n in range(1, 6)], [{"n": n} for n in range(1, 6)]
    (own_images, own_boxes), is_whole = Shard(1, 2).share((images, boxes))
    assert not is_whole
    assert [image.shape[-1] for image in own_images] == [b["n"] for b in own_boxes] == [3, 4, 5]


@pytest.mark.parametrize(
    "batch",
    [(torch.zeros(3, 2), torch.zeros(3)), (torch.zeros(8, 2), torch.zeros(2, 30)), [object()]],
    ids=["small", "graph", "opaque"],
)
def test_what_cannot_be_divided_stays_whole(batch):
    assert Shard(1, 2).share(batch).is_whole


@pytest.mark.parametrize(
    ("metric", "key", "expected"),
    [(torchmetrics.SumMetric(), "sum_value", 7), (torchmetrics.MaxMetric(), "max_value", 5)],
)
def test_states_are_merged_as_their_metric_declares(metric, key, expected):
    """This fails if torchmetrics renames its private `_reductions`."""
    assert _reduced([torch.tensor(2), torch.tensor(5)], metric, key, is_final=True) == expected


@pytest.mark.slow
def test_a_lightning_module_is_refused_before_the_ranks_talk():
    pytest.importorskip("lightning")
    from tests.adapters.lightning_modules import Data, Plain

    with (
        prepared(lrsearch.from_lightning(Plain(), Data())) as run,
        pytest.raises(lrsearch.InputError, match="cannot be searched under torchrun"),
    ):
        RankExecutor(run.job, run.batch_source, group=None)


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory):
    """How each check of `on_ranks.py` went, by name."""
    folder = tmp_path_factory.mktemp("ranks")
    with torchrun("-m", "tests.execution.on_ranks", cwd=folder) as process:
        _, printed = process.communicate(timeout=900)
    file = folder / "verdicts.json"
    found = json.loads(file.read_text()) if file.exists() else {}
    return defaultdict(lambda: f"it was never reached: {printed}", found)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*CLAUSES, *SCENARIOS])
def test_on_ranks(name, verdicts):
    assert verdicts[name] == "passed", verdicts[name]


def stop_with_sigusr1(process):
    """Once a round is stored. torchrun dies of that signal without passing it on."""
    rounds = Path("runs/study/rounds.jsonl")
    wait_until(lambda: rounds.exists() and rounds.stat().st_size, seconds=300)
    descendants = psutil.Process(process.pid).children(recursive=True)
    try:
        process.send_signal(signal.SIGUSR1)
        wait_until(lambda: process.poll() is not None and all(map(is_gone, descendants)), 60)
    finally:
        for each in descendants:
            if not is_gone(each):
                each.kill()
    assert lrsearch.load("runs/study").summary["status"] == "interrupted"


@pytest.mark.slow
def test_ranks_checkpoint_and_end_when_torchrun_dies():
    Path("study.yaml").write_text(STUDY.replace("epochs: 2", "epochs: 100000"))
    silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with torchrun("-m", "lrsearch", "run", "study.yaml", **silent) as process:
        stop_with_sigusr1(process)
    assert process.returncode == -signal.SIGUSR1


@pytest.mark.slow
def test_the_documented_script_requeues():
    Path("study.yaml").write_text(STUDY.replace("epochs: 2", "epochs: 100000"))
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/scaling.md").read_text("utf-8"), re.S)
    [script] = [block for block in blocks if "scontrol requeue" in block]
    commands = {
        "torchrun": f'shift 2; exec "{sys.executable}" -m tests.execution.launcher "$@"',
        "scontrol": 'echo "$@" > requeued',
    }
    for name, text in commands.items():
        Path(name).write_text(f"#!/bin/sh\n{text}\n")
        Path(name).chmod(0o755)
    environment = ENVIRONMENT | {"GLOO_SOCKET_IFNAME": LOOPBACK, "SLURM_JOB_ID": "7"}
    environment["PATH"] = f"{Path.cwd()}{os.pathsep}{environment['PATH']}"
    with subprocess.Popen(["bash", "-c", script], env=environment) as process:
        stop_with_sigusr1(process)
    assert Path("requeued").read_text() == "requeue 7\n"


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs two GPUs")
def test_the_command_trains_on_two_gpus():
    Path("study.yaml").write_text(f"{STUDY}device: cuda\n")
    with torchrun("-m", "lrsearch", "run", "study.yaml") as process:
        _, err = process.communicate(timeout=300)
    assert process.returncode == 0, err
    alone = lrsearch.run("study.yaml", output="alone", quiet=True)
    assert_agree(lrsearch.load("runs/study"), alone, tolerance=1e-3)
