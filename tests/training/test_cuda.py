"""These need a GPU. With LRSEARCH_PRETEND_GPU set they take the pretend one, to try their code."""

import gc
import os
import signal
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from unittest.mock import patch

import pytest
import torch
from torch import nn

import lrsearch
from lrsearch.core.errors import RunError
from tests import tiny
from tests.devices.limits import memory_limited_to
from tests.devices.pretend import pretend_gpu
from tests.devices.small import (
    binary_task,
    fixed,
    lstm_error_in_bf16,
    sampling_task,
    segmentation_task,
    sequence_task,
)
from tests.execution.stage import ENVIRONMENT
from tests.training.plain import TRAIN, network, task_of

IS_PRETEND = "LRSEARCH_PRETEND_GPU" in os.environ
a_gpu = pretend_gpu if IS_PRETEND else nullcontext

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not (IS_PRETEND or torch.cuda.is_available()), reason="there is no GPU"),
]


@pytest.fixture(autouse=True)
def _on_a_gpu():
    with a_gpu():
        yield


@pytest.mark.parametrize("precision", ["auto", "fp32", "bf16", "fp16"])
def test_the_best_model_of_one_given_on_the_host_is_returned_there(precision):
    if precision == "bf16" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no bfloat16")
    model, (x, y) = network(nn.BatchNorm1d(6), nn.Dropout(0.1)), tiny.points(40, 1)
    task = task_of(model, torch.optim.AdamW(model.parameters(), lr=0.05), valid=[(x, y)])
    state = torch.cuda.get_rng_state()
    settings = {"precision": precision, "tf32": False, "metrics": ["accuracy"], "ema": 0.9}
    result = tiny.greedy(task, epochs=2, gammas=[0.5, 1], **settings)
    assert result.summary["device"].startswith("cuda")
    before, after = (task.loss(each.eval()(x), y).item() for each in (model, result.model))
    assert after == pytest.approx(result.summary["best_value"], rel=1e-4) and after < before
    assert torch.equal(torch.cuda.get_rng_state(), state)


@dataclass
class Batch:
    x: torch.Tensor
    y: torch.Tensor


def test_with_cuda_as_the_default_device_dataclass_batches_train_and_the_model_stays_there():
    def step(model, batch):
        return nn.functional.cross_entropy(model(batch.x), batch.y)

    batches = [Batch(*batch) for batch in TRAIN]
    with torch.device("cuda"):
        result = fixed(task_of(loss=None, step=step, train=batches, valid=batches))
        assert result.summary["device"].startswith("cuda")
        assert all(parameter.is_cuda for parameter in result.model.parameters())


def test_auto_mixes_precisions_for_a_transformer_with_dropout_but_not_for_a_regression():
    if torch.cuda.get_device_capability() < (7, 0):
        pytest.skip("this GPU has no tensor cores")
    torch.manual_seed(0)
    encoder = nn.TransformerEncoderLayer(8, 1, 16, dropout=0.1)
    assert fixed(task_of(nn.Sequential(encoder, network()))).summary["precision"] != "fp32"
    batches = [(x, x[:, :3]) for x, _ in TRAIN]
    regression = task_of(loss=nn.MSELoss(), train=batches, valid=batches)
    assert fixed(regression).summary["precision"] == "fp32"


def test_small_gradients_reach_an_lstm_under_bf16():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no bfloat16")
    assert lstm_error_in_bf16() < 0.1


@pytest.mark.parametrize("stack", [False, True])
def test_the_gpu_agrees_with_the_cpu(stack):
    cpu = tiny.greedy(task_of(), epochs=1, device="cpu")
    gpu = tiny.greedy(task_of(), epochs=1, device="cuda", precision="fp32", tf32=False, stack=stack)
    torch.testing.assert_close(gpu.state_dict(), cpu.state_dict(), atol=1e-4, rtol=1e-3)


class Strict(lrsearch.Callback):
    def on_batch_start(self, state):
        torch.cuda.set_sync_debug_mode("error" if state.step else "default")

    def on_batch_end(self, state):
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (task_of, {"clip_norm": 1, "ema": 0.9}),
        (task_of, {"precision": "fp16", "accumulate": 2}),
        (segmentation_task, {"metrics": ["accuracy", "f1", "iou"]}),
        (sequence_task, {}),
    ],
    ids=["plain", "fp16", "segmentation", "lstm"],
)
def test_no_training_step_synchronises(make, settings):
    try:
        result = tiny.greedy(make(), epochs=1, gammas=[0.5, 1], callbacks=[Strict()], **settings)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result.summary["status"] == "finished"


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_run_that_is_stopped_in_mid_epoch_resumes_exactly(precision):
    class Stop(lrsearch.Callback):
        at = 2

        def on_batch_end(self, state):
            if state.step == Stop.at:
                Stop.at = None
                signal.raise_signal(signal.SIGTERM)

    def run(output):
        settings = {"precision": precision, "deterministic": True, "gammas": [0.5, 1], "epochs": 1}
        return tiny.greedy(sequence_task(), callbacks=[Stop()], output=output, **settings)

    with pytest.raises(lrsearch.Interrupted):
        run("stopped")
    tiny.assert_same_run(run("stopped"), run("whole"))


def test_a_run_moves_between_gpu_and_cpu():
    for epochs, device in enumerate(["cuda", "cpu", "cuda"], start=1):
        result = tiny.greedy(task_of(), device=device, epochs=epochs, gammas=[1], output="run")
        assert result.summary["epochs_run"] == epochs


def test_running_out_of_memory_changes_no_result_until_nothing_fits():
    def run(**settings):
        width = 128 if IS_PRETEND else 4096  # far above the allocator's blocks and the workspaces
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, width), nn.Linear(width, width), nn.Linear(width, 3))
        task = task_of(
            model, torch.optim.AdamW(model.parameters(), lr=1e-5), train=TRAIN[:2], valid=TRAIN[:1]
        )
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        result = tiny.greedy(task, epochs=1, gammas=[0.25, 0.5, 1, 2], stack=False, **settings)
        return result, torch.cuda.max_memory_reserved()

    (roomy, most), (_, least) = run(), run(max_live=1)
    assert least < 0.7 * most
    # The plan must not see the limit, so that memory really runs out.
    hidden = patch.object(torch.cuda, "get_per_process_memory_fraction", return_value=1.0)
    with memory_limited_to((least + most) // 2), hidden:
        tight, _ = run()
    torch.testing.assert_close(tight.state_dict(), roomy.state_dict())
    with memory_limited_to(least // 4), pytest.raises((RunError, lrsearch.InputError), match="fit"):
        run()


def test_a_branch_that_diverges_under_binary_cross_entropy_only_loses():
    history = tiny.greedy(binary_task(), epochs=1, planned_lrs=[[0.1, 1e30]]).history
    assert sorted(history.state) == ["diverged", "won"]


def play_a_fatal_branch():
    return tiny.greedy(sampling_task(), epochs=1, planned_lrs=[[0.1, 1e30, 0.2]], output="run")


def test_a_branch_that_kills_the_device_is_not_played_again():
    command = [sys.executable, "-m", "tests.training.test_cuda"]
    died = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)
    assert "(lr 1e+30)" in died.stderr, died.stderr
    assert list(play_a_fatal_branch().history.query("state == 'failed'").lr) == [1e30]


if __name__ == "__main__":
    with a_gpu():
        play_a_fatal_branch()
