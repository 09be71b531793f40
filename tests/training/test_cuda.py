import pytest
import torch

import lrsearch
from tests import tiny

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"),
]


@pytest.mark.parametrize("precision", ["auto", "fp32", "bf16", "fp16"])
def test_a_search_on_the_gpu_returns_its_best_model_on_the_host(precision):
    task = tiny.make_task(norm=True, dropout=0.1, optimizer="adamw")
    state = torch.cuda.get_rng_state()
    result = tiny.search(task, precision=precision, metrics=["accuracy"], ema=0.9)
    assert result.summary["device"].startswith("cuda")
    assert tiny.valid_loss(result.model, task) == pytest.approx(
        result.summary["best_value"], rel=0.02
    )
    assert torch.equal(torch.cuda.get_rng_state(), state)


@pytest.mark.parametrize("stack", [False, True])
def test_the_gpu_agrees_with_the_cpu(stack):
    cpu = tiny.greedy(device="cpu")
    gpu = tiny.greedy(device="cuda", precision="fp32", tf32=False, stack=stack)
    torch.testing.assert_close(gpu.state_dict(), cpu.state_dict(), atol=1e-4, rtol=1e-3)


def test_no_training_step_synchronises():
    class Strict(lrsearch.Callback):
        def on_batch_start(self, state):
            torch.cuda.set_sync_debug_mode("error" if state.step else "default")

        def on_batch_end(self, state):
            torch.cuda.set_sync_debug_mode("default")

    assert tiny.greedy(callbacks=[Strict()], clip_norm=1, ema=0.9).summary["status"] == "finished"


def test_a_run_moves_between_gpu_and_cpu():
    for epochs, device in enumerate(["cuda", "cpu", "cuda"], start=1):
        result = tiny.greedy(device=device, epochs=epochs, output="run")
        assert result.summary["epochs_run"] == epochs
