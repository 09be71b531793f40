"""Each tensor ends up on the device where it belongs, and a GPU's random numbers are seeded."""

from collections import deque
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import lrsearch
from lrsearch.core.errors import InputError
from lrsearch.training.data.loaders import passes_over
from lrsearch.training.device.memory import is_out_of_memory
from lrsearch.training.nested import tensors_in, to_device
from lrsearch.training.replica import Replica
from tests import tiny
from tests.devices import small
from tests.devices.pretend import pretend_gpu
from tests.devices.small import sequence_task
from tests.training.plain import network, task_of

fixed = partial(small.fixed, precision="fp32", valid_steps=1)


class Tally(lrsearch.Callback):
    def __init__(self):
        self.tensors = {"host": torch.zeros(3), "device": torch.zeros(3, device="cuda")}

    def on_batch_end(self, state):
        scores = state.output["predictions"].detach().sum(0)
        self.tensors["host"] += scores.cpu()
        self.tensors["device"] += scores

    def state_dict(self):
        return self.tensors

    def load_state_dict(self, state):
        self.tensors = dict(state)


def test_a_callbacks_tensors_stay_where_it_keeps_them(gpu):
    assert fixed(task_of(callbacks=[Tally()]), epochs=2).summary["status"] == "finished"


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_lazy_model_gets_its_first_batch_where_it_is(device, gpu):
    model = nn.Sequential(nn.LazyLinear(3, device=device))
    assert fixed(task_of(model)).state_dict()["0.weight"].shape == (3, 8)


def test_a_float64_model_stays_off_mps():
    batches = [(x.double(), y) for x, y in tiny.batches(16, 8, 0)]
    task = task_of(network().double(), train=batches, valid=batches)
    with pretend_gpu(kind="mps"):
        assert fixed(task).summary["device"] == "cpu"
        with pytest.raises(InputError, match="MPS has no float64"):
            fixed(task, device="mps")


def test_a_model_on_the_second_gpu_trains_there():
    with pretend_gpu(count=2) as gpu:
        assert fixed(task_of(network().to("cuda:1"))).summary["device"] == "cuda:1"
        assert torch.device("cuda:0") not in gpu.used_on


@pytest.mark.parametrize("device", ["cpu", "cuda:1"])
def test_the_result_is_on_the_device_that_the_model_was_on(device):
    with pretend_gpu(count=2):
        result = fixed(lambda: task_of(network().to(device)), device="cuda:0")
        tensors = [*result.model.parameters(), *tensors_in(result.optimizer.state)]
        assert len(tensors) == 8 and {str(each.device) for each in tensors} == {device}


@dataclass(frozen=True, slots=True)
class Frozen:
    parts: list


class Plain:
    def __init__(self, parts):
        self.parts = parts


class MovesInPlace(Plain):
    def to(self, device):
        self.parts = [part.to(device) for part in self.parts]


@pytest.mark.parametrize("kind", [Frozen, Plain, MovesInPlace, SimpleNamespace])
def test_a_batch_of_any_class_goes_to_the_device_and_the_original_stays(kind, gpu):
    batch = deque([{"inner": kind(parts=[torch.arange(3)])}])
    moved = to_device(batch, torch.device("cuda:0"))[0]["inner"]
    assert type(moved) is kind and moved.parts[0].is_cuda and moved.parts[0].tolist() == [0, 1, 2]
    assert batch[0]["inner"].parts[0].is_cpu


@pytest.mark.parametrize("key", ["step", "eval_step"])
def test_a_task_that_runs_only_on_the_cpu_trains_there(key):
    def on_the_cpu(model, batch):
        return functional.cross_entropy(model(batch[0].cpu()), batch[1].cpu())

    with pretend_gpu(kind="mps"):
        assert fixed(task_of(**{key: on_the_cpu})).summary["device"] == "cpu"
        with pytest.raises(RuntimeError, match="same device"):
            fixed(task_of(**{key: on_the_cpu}), device="mps")


def test_a_copy_that_trains_differently_is_refused_on_mps():
    class Tied(nn.Linear):
        def forward(self, x):
            return super().forward(x) + x @ self.view

    with pretend_gpu(kind="mps"):
        model = Tied(8, 3, device="mps")
        model.view = model.weight.t()
        with pytest.raises(InputError, match="copy"):
            fixed(task_of(model))


def test_a_run_works_with_cuda_as_the_default_device(gpu):
    study = {"data": "digits", "model": "mlp", "epochs": 1, "search": {"strategy": "fixed"}}
    with torch.device("cuda"):
        own = fixed(task_of(), metrics=["accuracy"])
        built_in = lrsearch.run(study, steps_per_epoch=2, valid_steps=1, quiet=True)
        assert next(own.model.parameters()).is_cuda
    assert own.summary["device"] == built_in.summary["device"] == "cuda:0"


@pytest.mark.parametrize("pins", [False, True])
def test_workers_pin_their_batches_only_if_the_loader_does(pins):
    loader = DataLoader([0], num_workers=1, pin_memory=pins)
    assert passes_over(loader, "train_loader", torch.device("cuda:0"))._workers.pin_memory == pins


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("cuFFT error: CUFFT_ALLOC_FAILED", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("Invalid buffer size: 19.45 GB", True),
        ("cuDNN error: CUDNN_STATUS_BAD_PARAM", False),
    ],
)
def test_the_allocation_failures_of_libraries_are_a_lack_of_memory(message, expected):
    assert is_out_of_memory(RuntimeError(message)) == expected


class ShuffledOnDevice:
    def __len__(self):
        return 4

    def __iter__(self):
        x, y = (each.cuda() for each in tiny.points(32, 0))
        for rows in torch.randperm(32, device="cuda").split(8):
            yield x[rows] + torch.randn(8, 8, device="cuda"), y[rows]


def made_on_the_device():
    return task_of(nn.Linear(8, 3, device="cuda"), train=ShuffledOnDevice())


def test_a_task_that_draws_on_the_device_resumes_and_leaves_its_generator_alone(gpu):
    def run(output, epochs):
        torch.rand(1, device="cuda")
        state = torch.cuda.get_rng_state()
        result = fixed(made_on_the_device, epochs=epochs, output=output, envelope="constant")
        assert torch.equal(torch.cuda.get_rng_state(), state)
        return result

    run("parts", 1)
    assert tiny.same_weights(*(run(name, 2).state_dict("latest") for name in ("parts", "whole")))


def test_resized_images_move_from_the_gpu_to_the_cpu():
    data = {"name": "digits", "size": 13, "batch_size": 512}
    study = {"data": data, "model": "mlp", "search": {"strategy": "fixed", "envelope": "constant"}}
    with pretend_gpu():
        lrsearch.run(study, epochs=1, output="run", quiet=True)
    assert lrsearch.run(study, epochs=2, output="run", quiet=True).summary["epochs_run"] == 2


def test_each_copy_of_an_lstm_is_flattened(gpu, monkeypatch):
    flattened, trained = [], set()

    def note(self):
        flattened.extend(p for p in self.parameters() if p.is_cuda)

    def train_step(self, *arguments, original=Replica.train_step):
        trained.update(self.state.model.lstm.parameters())
        original(self, *arguments)

    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", note)
    monkeypatch.setattr(Replica, "train_step", train_step)
    tiny.greedy(sequence_task(), epochs=1, gammas=[0.5, 1], precision="fp32")
    assert len(trained) >= 16 and trained <= set(flattened)


def test_the_main_process_leaves_the_gpu_to_its_workers(gpu, monkeypatch):
    def start_workers(*_):
        raise InputError(f"{gpu.used} bytes are in use")

    monkeypatch.setattr("lrsearch.execution.choice.ProcessBackend", start_workers)
    study = {"data": "digits", "model": "mlp", "epochs": 1, "devices": ["cuda:0"]}
    with pytest.raises(InputError, match=r"^\d{1,2} bytes are in use"):
        lrsearch.run(study, quiet=True)
    assert gpu.peak > 100_000
