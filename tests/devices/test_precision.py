"""Half precision, TF32, fused steps and memory layouts."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from lrsearch.training.runtime import RuntimeOptions, configured
from tests import tiny
from tests.devices.pretend import pretend_gpu
from tests.devices.small import binary_task, choice, fixed
from tests.training.plain import VALID, network, task_of, train


def test_automatic_half_precision_gives_way_if_the_task_fails_in_it(gpu):
    precision = choice(fixed(binary_task()), "precision")
    assert precision.value == "fp32" and "unsafe to autocast" in precision.reason


def test_automatic_fp16_gives_way_if_it_overflows():
    model = network()
    model[-1].bias.data.fill_(1e5)
    with pretend_gpu(capability=(7, 0)):
        assert "not finite" in choice(fixed(task_of(model)), "precision").reason


def test_deterministic_means_full_precision(gpu):
    assert choice(fixed(task_of(), deterministic=True), "precision").value == "fp32"


def test_the_best_value_is_that_of_the_returned_model(gpu):
    result = fixed(task_of())
    x, y = map(torch.cat, zip(*VALID, strict=True))
    assert choice(result, "precision").value == "bf16"
    expected = functional.cross_entropy(result.model.cpu()(x), y).item()
    assert result.summary["best_value"] == pytest.approx(expected, rel=1e-6)


def test_a_model_that_needs_autocast_validates_under_it(gpu):
    result = fixed(task_of(network().bfloat16()), precision="bf16", fused=False)
    assert result.summary["best_value"] < 2


def test_a_validation_batch_that_fits_only_in_half_precision_is_validated_so(capfd):
    model = nn.Sequential(nn.Linear(8, 500), nn.ReLU(inplace=True), nn.Linear(500, 3))
    with pretend_gpu(capacity=1000 * 500 * 3):
        fixed(task_of(model, valid=[tiny.points(1000, 1)]))
    assert "fits in memory only in bf16" in capfd.readouterr().err


class LateBloomer(nn.Module):
    def __init__(self):
        super().__init__()
        self.early, self.late, self.calls = network(), nn.Linear(8, 3), 0

    def forward(self, x):
        self.calls += self.training
        return self.early(x) + (self.late(x) if self.calls > 2 else 0)


def test_fused_sgd_takes_a_first_gradient_that_comes_late():
    result = fixed(task_of(LateBloomer()), fused=True, search={"envelope": "constant"})
    assert choice(result, "fused").value
    torch.testing.assert_close(result.state_dict("latest"), dict(train(task_of(LateBloomer()), 1)))


def test_channels_last_is_refused_where_the_cpus_kernel_is_wrong(capfd):
    model = nn.Sequential(nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 3, 1, stride=2), nn.Flatten())
    assert not choice(fixed(task_of(model), channels_last=True), "channels_last").value
    assert "channels_last is off, because it is unsafe" in capfd.readouterr().err


SWITCHES = [
    *("fp32_precision", "cuda.matmul.fp32_precision", "mkldnn.matmul.fp32_precision"),
    *("cudnn.conv.fp32_precision", "cudnn.rnn.fp32_precision"),
    *("cuda.matmul.allow_tf32", "cudnn.allow_tf32"),
]


def switches():
    def read(expression):
        try:
            return eval(expression)
        except RuntimeError:
            return "raises"

    names = [*(f"torch.backends.{n}" for n in SWITCHES), "torch.get_float32_matmul_precision()"]
    return list(map(read, names))


@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize(
    "setting",
    [
        "pass",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
        "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
        "torch.backends.fp32_precision = 'tf32'",
        "torch.backends.cuda.matmul.allow_tf32 = True",
        "torch.set_float32_matmul_precision('medium')",
    ],
)
def test_tf32_is_set_and_restored_whichever_switch_the_program_used(setting, tf32, gpu):
    backends = torch.backends
    try:
        exec(setting)
        before = switches()
        with configured(RuntimeOptions(torch.device("cuda:0"), tf32=tf32), deterministic=False):
            for operation in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn):
                assert (operation.fp32_precision == "tf32") == tf32
            assert setting != "pass" or "raises" not in switches()
        assert switches() == before
    finally:
        torch.set_float32_matmul_precision("highest")
        backends.cudnn.allow_tf32 = True
        for each in (backends, backends.cuda.matmul, backends.mkldnn.matmul):
            each.fp32_precision = "none"
