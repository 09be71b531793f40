"""The pretend device objects to what a GPU objects to, or the tests that use it show nothing."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests import tiny
from tests.devices.pretend import pretend_gpu
from tests.training.plain import task_of


def test_devices_do_not_mix():
    with pretend_gpu(count=2):
        x = torch.ones(3, device="cuda")
        assert (x * torch.tensor(2.0)).device == copy.deepcopy(x).device == torch.device("cuda:0")
        assert x[torch.tensor([0])].is_cuda and x.cpu().is_cpu
        for other in (torch.ones(3), x.to("cuda:1")):
            with pytest.raises(RuntimeError, match="same device"):
                x + other
        with pytest.raises(TypeError, match="numpy"):
            x.numpy()
    with pretend_gpu(kind="mps"), pytest.raises(TypeError, match="float64"):
        torch.ones(1).double().to("mps")


def test_bytes_are_counted_and_run_out():
    with pretend_gpu(capacity=1000) as gpu:
        x = torch.ones(100, device="cuda")
        view, twice = x[:50], x * 2
        with pytest.raises(torch.OutOfMemoryError):
            x + twice
        del x, twice
        assert (gpu.used, gpu.peak) == (400, 800)
        del view
        assert gpu.used == 0


def test_a_plain_step_makes_no_wait_and_keeps_four_times_the_parameters():
    with pretend_gpu() as gpu:
        model, x = nn.Linear(200, 200).cuda(), torch.ones(1, 200).cuda()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        gpu.waits.clear()
        (loss := model(x).sum()).backward()
        optimizer.step()
        assert not gpu.waits
        assert gpu.used / (4 * 200 * 201) == pytest.approx(4, abs=0.05)
        loss.item(), x.cpu(), x[x > 0], x.tolist()
        assert gpu.waits.total() == 4


def test_the_device_has_its_own_generator():
    with pretend_gpu():
        hosts = torch.get_rng_state()
        torch.cuda.manual_seed(1)
        first = torch.rand(4, device="cuda")
        torch.cuda.manual_seed(1)
        assert torch.equal(first, torch.rand(4, device="cuda"))
        assert torch.equal(hosts, torch.get_rng_state())


def test_a_failed_assertion_kills_the_device():
    with pretend_gpu():
        x = torch.ones(2, device="cuda")
        functional.binary_cross_entropy(x * torch.nan, x)
        for use in (x.sum, x.cpu):
            with pytest.raises(torch.AcceleratorError, match="device-side assert"):
                use()


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_a_search_on_it_agrees_with_the_cpu(kind):
    cpu = tiny.greedy(task_of(), device="cpu", epochs=1)
    with pretend_gpu(kind=kind) as gpu:
        result = tiny.greedy(task_of(), precision="fp32", epochs=1)
    assert result.summary["device"].startswith(kind)
    assert gpu.peak > 0
    torch.testing.assert_close(result.state_dict(), cpu.state_dict())
