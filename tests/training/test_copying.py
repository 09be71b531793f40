"""A branch's copy of the task trains as the original would, or the task is refused by its cause."""

import functools
import importlib
import itertools
import logging
import queue
import random
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import lrsearch
from lrsearch import InputError
from tests import tiny
from tests.execution.stage import workers_from
from tests.training.plain import (
    assert_trains_alike,
    network,
    sgd,
    task_of,
    train,
    unforked,
    with_losers,
)

MODEL, RNG, EPOCHS_SEEN = None, np.random.default_rng(0), 0


def supervised(model, batch):
    return functional.cross_entropy(model(batch[0]), batch[1])


def replaced_forward():
    model = network()
    inner = model[0].forward
    model[0].forward = torch.enable_grad()(lambda x: 2 * inner(x))
    return task_of(model)


def hook_on_another_layer():
    model = network()
    model[0].register_forward_hook(lambda _, __, out: out + model[2].weight.sum(0))
    return task_of(model)


def penalty():
    return sum(parameter.square().sum() for parameter in MODEL.parameters())


def loss_with_a_global_model():
    global MODEL
    MODEL = network()
    return task_of(MODEL, loss=lambda p, t: functional.cross_entropy(p, t) + 0.01 * penalty())


def step_with_a_partial():
    def step(model, batch, weight):
        return supervised(model, batch) + weight.abs().mean()

    model = network()
    return task_of(model, step=functools.partial(step, weight=model[0].weight))


def recorded_features():
    class Recorder:
        def __call__(self, module, inputs, output):
            self.features = output

    model, recorder = network(), Recorder()
    model[0].register_forward_hook(recorder)
    return task_of(model, step=lambda m, b: supervised(m, b) + recorder.features.square().mean())


def masked_gradients():
    model = network()
    model[0].weight.register_hook(lambda gradient: gradient * (torch.arange(8) % 2))
    return task_of(model)


def weights_that_share_memory():
    model = network(nn.Linear(6, 6), nn.Linear(6, 6))
    model[2].weight = nn.Parameter(model[1].weight.data)
    return task_of(model)


def patched_optimizer_step():
    task = task_of()
    model, step = task.model, task.optimizer.step

    def clipped():
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        step()

    task.optimizer.step = clipped
    return task


def recomputed_activations():
    def step(model, batch):
        hidden = checkpoint(model[1:], model[0](batch[0]), use_reentrant=True)
        return functional.cross_entropy(hidden, batch[1])

    return task_of(step=step)


def scripted():
    model = network(nn.BatchNorm1d(6))
    model[0].requires_grad_(False)
    return task_of(torch.jit.script(model))


IDIOMS = [
    *(replaced_forward, hook_on_another_layer, loss_with_a_global_model, step_with_a_partial),
    *(recorded_features, masked_gradients, weights_that_share_memory, patched_optimizer_step),
    *(recomputed_activations, scripted),
]


@pytest.mark.slow
@pytest.mark.filterwarnings(
    "ignore:.*torch.jit.script", "ignore:None of the inputs have requires_grad"
)
@pytest.mark.parametrize("make", IDIOMS)
def test_functions_and_hooks_follow_the_copy(make):
    assert_trains_alike(make)


@pytest.mark.parametrize("make", [step_with_a_partial, masked_gradients, weights_that_share_memory])
def test_what_a_stack_would_miss_turns_stacking_off(make):
    result = tiny.greedy(make(), stack=True, epochs=1)
    assert "stack: False" in (result.folder / "run.log").read_text()


def test_closures_and_gradient_hooks_reach_workers():
    def make():
        task = loss_with_a_global_model()
        task.model[0].weight.register_hook(lambda gradient: gradient / 2)
        return task

    with workers_from():
        result = unforked(make(), workers=1)
    assert tiny.same_weights(result.state_dict("latest"), train(make()))


def model_behind_an_object():
    class Trainer:
        model = network()

        def step(self, _, batch):
            return supervised(self.model, batch)

    return task_of(Trainer.model, step=Trainer().step)


def view_of_a_parameter():
    class Tied(nn.Linear):
        def forward(self, x):
            return super().forward(x) + x @ self.transposed

    model = Tied(8, 3)
    model.transposed = model.weight.t()
    return task_of(model)


def forgetful_copy():
    class Scaled(nn.Linear):
        scale = 1

        def __getstate__(self):
            return {name: value for name, value in vars(self).items() if name != "scale"}

        def forward(self, x):
            return self.scale * super().forward(x)

    model = Scaled(8, 3)
    model.scale = 3
    return task_of(model)


def copy_that_fails():
    task = forgetful_copy()
    del type(task.model).scale
    return task


def uncopyable():
    class Bound(nn.Linear):
        def __getstate__(self):
            raise TypeError("it is bound to a connection")

    return task_of(Bound(8, 3))


def counter_outside():
    steps_taken = 0

    def step(model, batch):
        nonlocal steps_taken
        steps_taken += 1
        return supervised(model, batch) * min(1, steps_taken / 1000)

    return task_of(step=step)


def counter_that_matters_late():
    progress = {"steps": 0}

    def step(model, batch):
        progress["steps"] += 1
        return supervised(model, batch) * (2 if progress["steps"] > 10 else 1)

    return task_of(step=step)


def teacher_outside():
    teacher = nn.Linear(8, 3)

    def step(model, batch):
        teacher.bias.data.lerp_(model[2].bias.data, 0.1)
        return functional.mse_loss(model(batch[0]), teacher(batch[0]).detach())

    return task_of(step=step)


def iterator_in_the_model():
    model = network()
    model.counts = itertools.count(1)
    return task_of(model, step=lambda model, batch: supervised(model, batch) / next(model.counts))


def scheduler_in_the_step():
    task = task_of()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(task.optimizer, 0.9)
    return replace(task, step=lambda model, batch: scheduler.step() or supervised(model, batch))


def optimizer_of_an_unused_layer():
    model = network()
    model.unused = nn.Parameter(torch.zeros(1))
    return task_of(model, torch.optim.SGD([model.unused], lr=0.1), step=supervised)


def own_schedule():
    class Noam(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["lr"] = 0.01
            super().step()

    model = network()
    return task_of(model, Noam(model.parameters(), lr=0.1))


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (model_behind_an_object, "still computes with your original's weights.*use the `model`"),
        (view_of_a_parameter, "differs from the original in the gradient of weight"),
        (forgetful_copy, "differs from the original in .*__getstate__"),
        (copy_that_fails, "differs from the original in an error .AttributeError.*scale"),
        (uncopyable, "own copy of the model.*bound to a connection"),
        (counter_outside, "would lose: steps_taken. Keep it in the model"),
        (counter_that_matters_late, r"would lose: progress\['steps'\]"),
        (teacher_outside, "would lose: teacher.bias"),
        (iterator_in_the_model, "would lose: perhaps an iterator"),
        (scheduler_in_the_step, "^Each.*uses a scheduler of the original"),
        (optimizer_of_an_unused_layer, "no gradient to any of the optimizer's parameters"),
        (own_schedule, "Noam takes the same steps whatever the `lr`"),
    ],
)
def test_what_a_copy_cannot_do_is_refused_before_training(make, cause, tmp_path):
    task = make()
    before = {name: value.clone() for name, value in task.model.state_dict().items()}
    with pytest.raises(InputError, match=cause):
        tiny.greedy(task, output="run")
    assert not (tmp_path / "run" / "run.json").exists()
    assert tiny.same_weights(task.model.state_dict(), before)
    assert task.optimizer.param_groups[0]["lr"] == 0.1


def test_the_check_command_refuses_too(tmp_path):
    (tmp_path / "own.py").write_text("from tests.training.test_copying import counter_outside")
    (tmp_path / "study.yaml").write_text("task: own.py:counter_outside\nepochs: 2")
    printed = tiny.command("check", tmp_path / "study.yaml")
    assert printed.code == 2
    assert "steps_taken" in printed.err


NOISES = {
    "seeded": lambda: RNG.random(),
    "unseeded": lambda: random.SystemRandom().random(),
    "a coin": lambda: random.SystemRandom().choice([0, 1]),
    "a kernel's rounding": lambda: 1e-7 * random.SystemRandom().choice([0, 1, 2]),
}


@pytest.mark.parametrize("noise", NOISES)
def test_noise_is_no_fault(noise):
    def step(model, batch):
        return supervised(model, batch) * (1 + NOISES[noise]())

    task = task_of(network(nn.BatchNorm1d(6), nn.Dropout(0.5)), step=step, eval_step=supervised)
    assert unforked(task, epochs=1).summary["status"] == "finished"


def test_a_shared_log_is_no_fault():
    class Shared(list):
        def __deepcopy__(self, memo):
            return self

    model = network()
    model.sizes = Shared()
    model.register_forward_pre_hook(lambda own, inputs: own.sizes.append(len(inputs[0])))
    unforked(task_of(model), epochs=1)
    assert sum(model.sizes) == 40 + 56 + 40  # the starting weights are validated too


def test_an_optimizer_that_never_moves_is_told(caplog):
    class Idle(torch.optim.SGD):
        def step(self):
            pass

    model = network()
    unforked(task_of(model, Idle(model.parameters(), lr=0.1)), epochs=1)
    assert "Idle moved no weight" in caplog.text


def test_the_check_leaves_no_trace():
    class Watchful(nn.Linear):
        def forward(self, x):
            self.calls += 1
            self.sizes.append(len(x))
            return super().forward(x) + torch.rand((), generator=self.generator)

    model = nn.Sequential(Watchful(8, 3), nn.BatchNorm1d(3)).eval()
    vars(model[0]).update(calls=0, sizes=[], generator=torch.Generator().manual_seed(1))
    model[0].weight.grad = gradient = torch.ones(3, 8)
    state = model[0].generator.get_state()
    result = unforked(task_of(model, sgd(model)), epochs=1)
    assert (model[0].calls, model[0].sizes, model[1].num_batches_tracked) == (0, [], 0)
    assert model[0].weight.grad is gradient and gradient.eq(1).all() and not model.training
    assert torch.equal(model[0].generator.get_state(), state)
    assert result.model[0].sizes == [16, 16, 16, 8]


def test_a_callback_that_names_the_callers_model_acts_on_its_own_branch():
    global MODEL, EPOCHS_SEEN
    MODEL, EPOCHS_SEEN = network(), 0
    head = MODEL[2]

    class Shrinks(lrsearch.Callback):
        def on_epoch_end(self, state):
            global EPOCHS_SEEN
            EPOCHS_SEEN += 1
            MODEL[0].weight.data /= 2
            head.bias.data /= 2

    task = task_of(MODEL)
    result = with_losers(task, callbacks=[Shrinks()])
    assert MODEL is task.model and EPOCHS_SEEN == 3 * 3
    wanted = train(task, after_epoch=Shrinks().on_epoch_end)
    assert tiny.same_weights(result.state_dict("latest"), wanted)


def test_a_callback_that_steps_the_callers_scheduler_is_refused():
    task = task_of()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(task.optimizer, 0.5)

    class Decays(lrsearch.Callback):
        def on_epoch_end(self, state):
            scheduler.step()

    with pytest.raises(InputError, match=r"scheduler of the original.*envelope"):
        unforked(task, callbacks=[Decays()])
    assert task.optimizer.param_groups[0]["lr"] == 0.1


INSTALLED = """
from torch import nn

CALLS = 0

class Memory:
    def __init__(self):
        self.items = []

    def __getitem__(self, index):
        return self.items[index]

class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory = Memory()

    def forward(self, x):
        self.memory.items.append(x.detach().mean())
        return x + self.memory[len(self.memory.items) // 2]

class Counts(nn.Module):
    def forward(self, x):
        global CALLS
        CALLS += 1
        return x * (1 + CALLS / 1000)
"""


@pytest.mark.parametrize("folder", ["project", "site-packages"])
def test_code_is_treated_alike_wherever_it_lies(folder, tmp_path, monkeypatch):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "layers.py").write_text(INSTALLED)
    monkeypatch.syspath_prepend(tmp_path / folder)
    layers = importlib.import_module("layers")
    try:
        assert_trains_alike(lambda: task_of(network(layers.Remembers())))
        with pytest.raises(InputError, match="would lose: CALLS"):
            unforked(task_of(network(layers.Counts())))
        assert layers.CALLS == 0
    finally:
        del sys.modules["layers"]


def test_what_all_branches_share_is_not_rewound_by_a_fork():
    class Reports(lrsearch.Callback):
        def __init__(self):
            self.reports, self.log = queue.Queue(), logging.getLogger("reports")

        def on_epoch_end(self, state):
            self.reports.put(state.branch)

    with_losers(task_of(), callbacks=[callback := Reports()])
    assert len(set(callback.reports.queue)) == 3 * 3
