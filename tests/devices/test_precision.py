"""Half precision, TF32, fused steps and memory layouts."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from lrsearch.api.searching import source_from_objects
from lrsearch.core.errors import InputError
from lrsearch.engine.jobs import open_job
from lrsearch.training.device.runtime import RuntimeOptions, configured
from lrsearch.training.state.averages import MovingAverage
from tests import tiny
from tests.devices.pretend import pretend_gpu
from tests.devices.small import binary_task, choice, fixed, lstm_error_in_bf16
from tests.training.plain import TRAIN, VALID, network, task_of, train


def test_automatic_half_precision_gives_way_if_the_task_fails_in_it(gpu):
    precision = choice(fixed(binary_task()), "precision")
    assert precision.value == "fp32" and "unsafe to autocast" in precision.reason


def test_automatic_fp16_gives_way_if_it_overflows():
    model = network()
    model[-1].bias.data.fill_(1e5)
    with pretend_gpu(capability=(7, 0)):
        assert "not finite" in choice(fixed(task_of(model)), "precision").reason


def trial(task):
    """The precision and TF32 that `auto` comes to, and the reason for the precision."""
    source = source_from_objects(*[None] * 5, {"task": task, "epochs": 1})
    with open_job(source, {}, trains=False) as opened:
        runtime = opened.job.runtime
        return runtime.precision, runtime.tf32, opened.choices["precision"].reason


def with_loss(loss):
    return task_of(loss=None, step=lambda model, batch: loss(model, model(batch[0]), batch[1]))


def with_inputs(change):
    return task_of(train=[(change(x), y) for x, y in TRAIN])


class Cancelling(nn.Module):
    """The difference of two large numbers, which bf16 rounds to zero."""

    def forward(self, x):
        return ((x + 1000) - 1000) * x


class OwnDropout(nn.Module):
    """Its mask depends on the type, as that of CUDA's dropout kernel does."""

    def forward(self, x):
        torch.rand(x.element_size(), device=x.device)
        return functional.dropout(x, 0.8)


def deep_network():
    torch.manual_seed(0)
    layers = [nn.Linear(6, 64)]
    for _ in range(20):
        layers += [nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 64)]
    return network(*layers, nn.Linear(64, 6))


CE = functional.cross_entropy
HARMED = {
    "regression": (lambda: with_loss(lambda _, s, y: (s[:, 0] - y).square().mean()), "alone"),
    "two heads": (lambda: with_loss(lambda _, s, y: CE(s, y) + s[:, 0].abs().mean()), "alone"),
    "years": (lambda: with_inputs(lambda x: x + 2000 * torch.eye(8)[0]), "digits"),
    "twins": (lambda: with_inputs(lambda x: x[::2].repeat(2, 1) + 1e-6 * x), "digits"),
    "cancelling": (lambda: task_of(network(Cancelling())), "spoils the gradient"),
}


@pytest.mark.parametrize("name", HARMED)
def test_auto_takes_neither_bf16_nor_tf32_where_rounding_would_cost_accuracy(name, gpu):
    make, cause = HARMED[name]
    precision, tf32, reason = trial(make())
    assert (precision, tf32) == ("fp32", None) and cause in reason


UNHARMED = {
    "a bias before a norm": lambda: task_of(network(nn.BatchNorm1d(6))),
    "chaos at the start": lambda: task_of(deep_network()),
    "dropout": lambda: task_of(network(OwnDropout())),
    "a penalty": lambda: with_loss(lambda m, s, y: CE(s, y) / 2 + m[0].weight.square().sum()),
}


@pytest.mark.parametrize("name", UNHARMED)
def test_an_ordinary_classifier_gets_mixed_precision(name, gpu):
    assert trial(UNHARMED[name]())[:2] == ("bf16", True)


def test_an_overflow_that_the_scaler_overcomes_is_no_fault():
    with pretend_gpu(capability=(7, 0)):
        assert trial(with_loss(lambda _, s, y: 30 * CE(s, y)))[0] == "fp16"


def test_weights_in_fp16_are_never_given_to_the_scaler():
    batches = [(x.half(), y) for x, y in TRAIN]
    task = task_of(network().half(), train=batches, valid=batches[:1])
    with pretend_gpu(capability=(7, 0)):
        assert choice(fixed(task), "precision").value == "fp32"
        with pytest.raises(InputError, match=r"model\.float"):
            fixed(task, precision="fp16")


def test_a_resumed_run_keeps_its_precision_without_a_new_trial(gpu, monkeypatch):
    fixed(task_of(), output="run", envelope="constant")
    monkeypatch.setattr("lrsearch.training.checks.precision._GRADIENT_ERROR", 0)
    resumed = fixed(task_of(), output="run", envelope="constant", epochs=2)
    assert (resumed.summary["precision"], trial(task_of())[0]) == ("bf16", "fp32")


def test_small_gradients_pass_an_lstm_that_computes_in_fp16_under_bf16(gpu):
    assert lstm_error_in_bf16() < 0.1


@settings(max_examples=10, derandomize=True, deadline=None)
@given(st.sampled_from([torch.bfloat16, torch.float16]), st.floats(1e-4, 1e-2), st.booleans())
def test_an_average_of_half_weights_keeps_small_shares_across_snapshots(dtype, share, is_on_host):
    weight, average = torch.ones(2, dtype=dtype), MovingAverage()
    average.is_on_host = is_on_host
    average.track({"weight": weight})
    average.update(share)
    weight.fill_(1.25)
    for _ in range(20):
        average.update(share)
        average.load(average.named(), average.count)
    expected = 1.25 - 0.25 * (1 - share) ** 20
    assert average.named()["weight"].tolist() == pytest.approx([expected] * 2, abs=1e-5)


def test_deterministic_means_full_precision(gpu):
    assert choice(fixed(task_of(), deterministic=True), "precision").value == "fp32"


def test_the_best_value_is_that_of_the_returned_model(gpu):
    result = fixed(task_of())
    x, y = map(torch.cat, zip(*VALID, strict=True))
    assert choice(result, "precision").value == "bf16"
    expected = functional.cross_entropy(result.model(x), y).item()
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
