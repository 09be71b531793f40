"""Where branches are kept, on a pretend GPU. Sizes are in multiples of the parameters' bytes."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

import lrsearch
from benchmarks.cost.workloads import make_task, parameter_bytes
from lrsearch.config.source import StudySource
from lrsearch.core.errors import RunError
from lrsearch.engine.setup import SetupRequest, open_task
from lrsearch.execution import local
from lrsearch.training.branches.replica_pool import on_device
from lrsearch.training.device import memory
from tests import tiny
from tests.devices.pretend import pretend_gpu


def task(lr=1e-3):
    made = make_task(96, train=3, valid=1, size=2, lr=lr)
    layers = [made.model[index] for index in (0, 1, 2, 3, 4, 5, -1)]
    model = torch.nn.Sequential(*layers)
    return replace(made, model=model, optimizer=torch.optim.AdamW(model.parameters(), lr=lr))


SIZE = parameter_bytes(task())
FORKS = {"strategy": "greedy", "epochs": 2, "horizon": 2, "score": "mean", "precision": "fp32"}
LONG = {"epochs": 1, "horizon": 1, "steps_per_epoch": 32}
"""The shortest run whose mean weights are those of two steps."""


def on_gpu(room=100, given=None, **settings):
    with pretend_gpu(int(room * SIZE)) as gpu:
        return tiny.search(given or task(), **FORKS | settings), gpu.peak / SIZE


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    return on_gpu(output=tmp_path_factory.mktemp("roomy"), **LONG)


@pytest.mark.slow
def test_what_fits_a_plain_loop_fits_a_search_without_running_out(roomy, caplog):
    assert roomy[1] < 13.2
    tiny.assert_same_run(on_gpu(4.3, **LONG)[0], roomy[0])
    assert "Out of memory" not in caplog.text


def test_a_plan_that_proves_too_hopeful_is_tightened(roomy, monkeypatch, caplog):
    monkeypatch.setattr(local, "plan_for", lambda *_: memory.MemoryPlan())
    tiny.assert_same_run(on_gpu(4.3, **LONG)[0], roomy[0])
    assert "1 branches at a time" in caplog.text
    assert "mean weights in host memory" in caplog.text


def test_each_optimizer_to_choose_from_is_fused_if_it_can_be():
    source = StudySource({"task": replace(task(), optimizer="auto"), "epochs": 1}, Path.cwd())
    with pretend_gpu(), open_task(SetupRequest.of(source)) as run:
        variants = (run.job.variant({"optimizer.name": name}) for name in ("adamw", "muon"))
        adamw, muon = (on_device(each, run.job.runtime).optimizer for each in variants)
    assert adamw.param_groups[0]["fused"]
    assert not hasattr(muon, "_step_supports_amp_scaling")  # it would not skip an overflowed step


def test_variants_of_the_task_take_no_more_room_than_one():
    space = {"task.lr": {"choices": [1e-3, 2e-3, 3e-3]}}
    assert on_gpu(given=task, max_live=1, gammas=[1], space=space)[1] < 4.2


@pytest.mark.parametrize("room", [0.5, 3.5])
def test_the_error_says_how_much_is_missing(room):
    with pytest.raises(RunError, match=r"at least ([\d.]+) kB is missing.*freeze layers") as caught:
        on_gpu(room)
    missing = float(str(caught.value).partition("at least ")[2].split()[0]) * 1000
    assert missing / SIZE == pytest.approx(4 - room, abs=0.1)


def frozen_task(lr=1e-3, callback=lrsearch.Callback):
    made = task(lr)
    made.model[:-1].requires_grad_(False)
    return replace(made, callbacks=[callback()])


def test_frozen_weights_are_on_the_device_once_also_with_callbacks_and_variants():
    space = {"task.lr": {"choices": [1e-3, 2e-3]}}
    assert on_gpu(given=frozen_task, gammas=[1], space=space)[1] < 1.5


def test_unfreezing_everything_fits_where_a_plain_loop_does(caplog):
    class Unfreeze(lrsearch.Callback):
        def on_epoch_end(self, state):
            state.model.requires_grad_(True)

    result, _ = on_gpu(4.3, frozen_task(callback=Unfreeze), gammas=[1])
    assert result.summary["status"] == "finished"
    assert "without the originals" in caplog.text


def test_branches_that_wait_on_disk_train_the_same(monkeypatch):
    settings = FORKS | {"device": "cpu"}
    expected, shelved = tiny.search(task(), **settings), []
    monkeypatch.setattr(local, "plan_for", lambda *_: memory.MemoryPlan(live=1, on_host=1))
    put = memory.DiskShelf.put
    monkeypatch.setattr(memory.DiskShelf, "put", lambda *given: shelved.append(1) or put(*given))
    tiny.assert_same_run(tiny.search(task(), **settings), expected)
    assert shelved


@pytest.mark.parametrize(
    ("line", "folder", "limit", "unlimited", "stat"),
    [
        ("0::/job/step", "", "memory.max", "max", "anon 300\nfile 500\nshmem 100"),
        ("4:memory:/job/step", "memory", "memory.limit_in_bytes", 2**63, "total_rss 400"),
    ],
)
def test_the_limit_of_a_container_or_of_the_job_above_it_is_seen(
    line, folder, limit, unlimited, stat, tmp_path
):
    assert not list(memory.room_in_cgroups(tmp_path))
    files = {"proc/self/cgroup": f"5:cpu,cpuacct:/\n{line}\n"}
    for group, value in {"job": 1000, "job/step": unlimited}.items():
        place = f"sys/fs/cgroup/{folder}/{group}"
        files |= {f"{place}/{limit}": f"{value}\n", f"{place}/memory.stat": stat}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert min(memory.room_in_cgroups(tmp_path)) == 600
