"""All state forks with its branch: attributes, modes, the loss's parameters and the optimizer's."""

import collections
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune

import lrsearch
from lrsearch import InputError
from tests import tiny
from tests.training import plain
from tests.training.plain import assert_trains_alike, network, sgd, task_of, unforked, with_losers

Hidden = collections.namedtuple("Hidden", ["value"])


class Remembering(nn.Module):
    """A layer that keeps state in every usual way, and changes it in validation too."""

    def __init__(self):
        super().__init__()
        self.count, self.hidden, self.recent = 0, None, collections.deque(maxlen=2)
        self.total, self.rng = np.zeros(6, np.float32), np.random.default_rng(0)
        self.register_buffer("center", None, persistent=False)

    def forward(self, x):
        self.count += 1
        if not hasattr(self, "first"):
            self.register_buffer("first", x.detach().mean(0), persistent=False)
        self.recent.append(x.detach().mean())
        self.total += x.detach().mean(0).numpy()
        carried = 0 if self.hidden is None else self.hidden.value.detach() + self.center
        self.hidden, self.center = Hidden(x.mean(0)), x.detach().std(0)
        memory = carried + self.first + sum(self.recent) + torch.from_numpy(self.total.copy())
        return x * (1 + 1 / self.count) + 0.1 * (memory + self.rng.random())


def test_attributes_and_buffers_fork_and_validation_leaves_them_alone():
    result = assert_trains_alike(lambda: task_of(network(Remembering())))
    assert result.model[1].count == result.summary["best_step"]
    losses = [functional.cross_entropy(result.model(x), y, reduction="sum") for x, y in plain.VALID]
    assert sum(losses).item() / 40 == pytest.approx(result.summary["best_value"])


def test_attributes_resume_from_the_folder():
    def run(epochs, output):
        return unforked(task_of(network(Remembering())), epochs=epochs, output=output)

    run(2, "parts")
    tiny.assert_same_run(run(4, "parts"), run(4, "whole"))


def test_a_setting_that_a_callback_changes_is_forked_and_returned():
    class Sharpen(lrsearch.Callback):
        def on_epoch_start(self, state):
            state.model[1].negative_slope += 0.25

    def sharpen(_):
        reference.model[1].negative_slope += 0.25

    task, reference = (task_of(network(nn.LeakyReLU(0.0))) for _ in range(2))
    result = with_losers(task, callbacks=[Sharpen()])
    sharpen(0)
    assert tiny.same_weights(
        result.state_dict("latest"), plain.train(reference, after_epoch=sharpen)
    )
    assert result.model[1].negative_slope == 0.25 * result.summary["best_epoch"]


def test_a_layer_left_in_eval_mode_stays_so(caplog):
    def make():
        model = network(nn.BatchNorm1d(6))
        model[1].eval()
        return task_of(model)

    assert_trains_alike(make)
    assert "in eval mode stay so in training: 1." in caplog.text
    averaged = unforked(make(), score="mean")
    assert averaged.model[1].running_var.eq(1).all()


def test_a_model_in_eval_mode_as_a_whole_trains_in_training_mode():
    result = unforked(task_of(network(nn.BatchNorm1d(6)).eval()))
    assert result.state_dict("latest")["1.num_batches_tracked"] == 12


def test_weights_that_eval_merges_are_not_merged_twice_or_shared():
    class Merging(nn.Linear):
        is_merged = False

        def train(self, mode=True):
            if mode == self.is_merged:
                self.weight.data += self.update.data * (-1 if mode else 1)
                self.is_merged = not mode
            return super().train(mode)

        def forward(self, x):
            return super().forward(x) + (0 if self.is_merged else x @ self.update.T)

    def make():
        model = Merging(8, 3)
        model.update = nn.Parameter(torch.zeros(3, 8))
        model.weight.requires_grad_(False)
        return task_of(model)

    result = assert_trains_alike(make)
    x, y = tiny.points(40, 1)
    assert functional.cross_entropy(result.model(x), y).item() == pytest.approx(
        result.summary["best_value"]
    )


class Flipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.tensor([1.0, 0] * 3))

    def forward(self, x):
        self.mask = 1 - self.mask if self.training else self.mask
        return x + 0 * self.mask


def test_averages_mix_running_statistics_but_no_other_buffer():
    model = network(Flipping(), nn.BatchNorm1d(6))
    task = task_of(model, train=plain.TRAIN[:3])
    result = unforked(task, ema=0.5, score="ema", average_best=2)
    for weights in ("best", "average"):
        assert set(result.state_dict(weights)["1.mask"].tolist()) == {0, 1}


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.randn(3, 3))

    def forward(self, predictions, targets):
        return functional.cross_entropy(predictions @ self.centres, targets)


def learning_loss():
    model, loss = network(), Tempered()
    optimizer = torch.optim.Adam([*model.parameters(), *loss.parameters()], lr=0.05)
    return task_of(model, optimizer, loss, test_loader=plain.VALID)


@pytest.mark.parametrize("score", ["raw", "mean"])
def test_a_loss_comes_back_trained_and_is_tested_so(score):
    result = tiny.greedy(task := learning_loss(), gammas=[0.5, 2], epochs=2, score=score)
    x, y = tiny.points(40, 1)
    best = pytest.approx(result.summary["best_value"])
    assert result.loss(result.model(x), y).item() == best
    assert result.summary["test"]["test_loss"] == lrsearch.test(result)["test_loss"] == best
    assert result.optimizer.param_groups[0]["params"][-1] is result.loss.centres
    task.loss.centres.data.normal_()  # as a new process would draw them
    again = lrsearch.replay(result, task=task, quiet=True)
    assert tiny.same_weights(again.state_dict("latest"), result.state_dict("latest"))


def test_weights_can_be_tested_with_another_loss():
    task = task_of(loss=nn.CrossEntropyLoss(label_smoothing=0.5))
    result = unforked(task)
    scores = lrsearch.test(result, split="valid", task=replace(task, loss=nn.CrossEntropyLoss()))
    x, y = tiny.points(40, 1)
    assert scores["valid_loss"] == pytest.approx(
        functional.cross_entropy(result.model(x), y).item()
    )


class Lookahead(torch.optim.Optimizer):
    """As it is often written: no `super().__init__`, and state that no `state_dict` holds."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.count, self.slow = inner, inner.param_groups, 0, {}

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self):
        self.inner.step()
        self.count += 1
        for p in self.param_groups[0]["params"] if self.count % 3 == 0 else ():
            self.slow[id(p)] = self.slow.get(id(p), p.data).lerp(p.data, 0.5)
            p.data = self.slow[id(p)].clone()


class Both(torch.optim.Optimizer):
    def __init__(self, *inner):
        super().__init__([group for each in inner for group in each.param_groups], {})
        self.inner = inner

    def step(self):
        for each in self.inner:
            each.step()


class Sharpness(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner = inner

    @torch.no_grad()
    def step(self, closure=None):
        moves = [(p, p.clone(), 0.1 * p.grad.sign()) for p in self.param_groups[0]["params"]]
        for p, _, move in moves:
            p.add_(move)
        torch.enable_grad()(closure)()
        for p, before, _ in moves:
            p.copy_(before)
        self.inner.step()


WRAPPERS = {
    "lookahead": lambda model: Lookahead(sgd(model)),
    "two in one": lambda model: Both(sgd(model[0]), torch.optim.Adam(model[-1].parameters(), 0.01)),
    "sharpness": lambda model: Sharpness(sgd(model)),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_wrapped_optimizer_forks_whole_and_takes_the_searched_rate(kind):
    def make():
        model = network(nn.BatchNorm1d(6))
        return task_of(model, WRAPPERS[kind](model))

    def double(_):
        for group in task.optimizer.param_groups:
            group["lr"] *= 2

    assert_trains_alike(make, with_closure=kind == "sharpness")
    result = unforked(task := make(), gammas=[2])
    double(0)
    wanted = plain.train(task, with_closure=kind == "sharpness", after_epoch=double)
    assert tiny.same_weights(result.state_dict("latest"), wanted)


def test_a_closure_that_is_called_again_does_not_go_with_accumulation():
    model = network()
    with pytest.raises(InputError, match=r"Sharpness computes the loss again.*accumulate"):
        unforked(task_of(model, Sharpness(sgd(model))), accumulate=2)


def test_a_group_that_a_callback_adds_is_forked_returned_and_moves_with_the_search():
    def unfreeze(model, optimizer):
        optimizer.add_param_group({"params": list(model[0].parameters()), "lr": 0.01})

    class Unfreeze(lrsearch.Callback):
        def on_epoch_end(self, state):
            if state.epoch == 1:
                unfreeze(state.model, state.optimizer)

    def make():
        model = network()
        return task_of(model, sgd(model[2]))

    result, task = with_losers(make(), callbacks=[Unfreeze()]), make()
    wanted = plain.train(
        task, after_epoch=lambda e: e == 1 and unfreeze(task.model, task.optimizer)
    )
    assert tiny.same_weights(result.state_dict("latest"), wanted)
    space = {"weight_decay": [0.0]}
    halved = unforked(make(), callbacks=[Unfreeze()], gammas=[0.5], space=space).optimizer
    assert [group["lr"] for group in halved.param_groups] == pytest.approx([0.1 / 8, 0.01 / 4])


def test_a_rate_that_a_callback_sets_is_honoured_and_told(caplog):
    class Decay(lrsearch.Callback):
        def __init__(self, optimizer):
            self.scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.1)

        def on_epoch_end(self, state):
            self.scheduler.step()

    task = task_of()
    result = with_losers(task, callbacks=[decay := Decay(task.optimizer)], epochs=5)
    wanted = plain.train(task, epochs=5, after_epoch=lambda _: decay.scheduler.step())
    assert tiny.same_weights(result.state_dict("latest"), wanted)
    assert plain.last(result, "optimizer_lr") == pytest.approx(0.001)
    assert caplog.text.count("sets the learning rate") == 1
    result.schedule.to_json("schedule.json")
    for schedule in (result.schedule, lrsearch.Schedule.from_json("schedule.json")):
        with pytest.raises(InputError, match=r"A callback.*set this run's rates"):
            schedule.lr_at(19)


class Prune(lrsearch.Callback):
    def on_epoch_start(self, state):
        if state.epoch == 2:
            prune.l1_unstructured(state.model[0], "weight", 0.5)


def test_a_change_of_structure_is_refused_and_its_way_out_works():
    with pytest.raises(InputError, match=r"structure changed.*0.weight_orig.*prune.identity"):
        unforked(task_of(), callbacks=[Prune()])
    task = task_of()
    prune.identity(task.model[0], "weight")
    result = with_losers(task, callbacks=[Prune()])
    wanted = plain.train(
        task, after_epoch=lambda e: e == 1 and prune.l1_unstructured(task.model[0], "weight", 0.5)
    )
    assert tiny.same_weights(result.state_dict("latest"), wanted)


def test_a_hook_is_added_at_the_start_or_refused():
    def adding_at(event):
        def add(self, state):
            state.model[0].weight.register_hook(torch.zeros_like)

        return type("Adds", (lrsearch.Callback,), {event: add})()

    result = with_losers(task := task_of(), callbacks=[adding_at("on_run_start")])
    assert torch.equal(result.state_dict("latest")["0.weight"], task.model[0].weight)
    with pytest.raises(InputError, match=r"added or removed a hook.*on_run_start"):
        unforked(task, callbacks=[adding_at("on_epoch_start")])


def test_validation_that_takes_gradients_leaves_training_alone():
    def attacked(model, batch):
        x = batch[0].requires_grad_()
        functional.cross_entropy(model(x), batch[1]).backward()
        return functional.cross_entropy(model(x + 0.1 * x.grad.sign()), batch[1])

    settings = {"accumulate": 3, "horizon": 0.5}
    result = unforked(task_of(eval_step=attacked), **settings)
    assert tiny.same_weights(
        result.state_dict("latest"), unforked(task_of(), **settings).state_dict("latest")
    )
    x, y = tiny.points(40, 1)
    assert attacked(result.model, (x, y)).item() == pytest.approx(result.summary["best_value"])
