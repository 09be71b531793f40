"""Two gloo processes under torchrun. Where there are two GPUs, the last test uses NCCL."""

import numpy as np
import pytest
import torch
import torchmetrics

import lrsearch
from lrsearch.execution.ranks.executor import RankExecutor
from lrsearch.execution.ranks.shared_meter import _reduced
from lrsearch.execution.ranks.shares import Shard
from tests.execution.loopback import torchrun
from tests.execution.on_ranks import SCENARIOS, assert_agree
from tests.execution.stage import prepared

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


def test_a_lightning_module_is_refused_before_the_ranks_talk():
    pytest.importorskip("lightning")
    from tests.adapters.lightning_modules import Data, Plain

    with (
        prepared(lrsearch.from_lightning(Plain(), Data())) as run,
        pytest.raises(lrsearch.InputError, match="cannot be searched under torchrun"),
    ):
        RankExecutor(run.job, run.batch_source, group=None)


@pytest.mark.slow
@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(name, verdicts):
    assert verdicts[name] == "passed", verdicts[name]


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_command_prints_and_writes_once(device, tmp_path):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs two GPUs")
    (tmp_path / "study.yaml").write_text(f"{STUDY}device: {device}\n")
    with torchrun("-m", "lrsearch", "run", "study.yaml", "--fresh") as process:
        out, err = process.communicate(timeout=300)
    assert process.returncode == 0, err
    assert out.count("finished") == 1 and err.count("Training on") == 1
    assert [folder.name for folder in (tmp_path / "runs").iterdir()] == ["study"]
    alone = lrsearch.run("study.yaml", output="alone", quiet=True)
    assert_agree(lrsearch.load("runs/study"), alone, tolerance=1e-3)
