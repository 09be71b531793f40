"""Frozen weights are shared until something changes them. The judge is a plain loop."""

import contextlib
import logging
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import lrsearch
from lrsearch.training.checks import runner_trials
from lrsearch.training.state.sharing import SharedWeights, SharedWeightsChangedError
from tests import tiny
from tests.training import plain

FROZEN = {"0.weight", "0.bias"}


def unfreeze(layer):
    layer.requires_grad_(True)


def scale_in_place(layer):
    with torch.no_grad():
        layer.weight.mul_(0.9)


def scale_through_data(layer):
    layer.weight.data.mul_(0.9)


def assign(layer):
    layer.weight.data = layer.weight.data * 0.9


def read(layer):
    layer.state_dict()["weight"].norm()


class AfterEpochs(lrsearch.Callback):
    def __init__(self, change, first=2):
        self.change, self.first = change, first

    def on_epoch_end(self, state):
        if self.first <= state.epoch < plain.EPOCHS:
            self.change(state.model[0])


def frozen_task(*callbacks, **rest):
    model = plain.network()
    model[0].requires_grad_(False)
    return plain.task_of(model, callbacks=callbacks, **rest)


def saved_frozen(result):
    """The frozen weights that any checkpoint but the first holds."""
    files = [f for f in (result.folder / "checkpoints").iterdir() if f.name != "initial.pt"]
    return {name for file in files for name in torch.load(file)["model"] or ()} & FROZEN


@pytest.mark.parametrize(
    ("change", "saved", "repeats"),
    [
        (read, set(), 0),
        (unfreeze, FROZEN, 0),
        (scale_in_place, {"0.weight"}, 1),
        (scale_through_data, {"0.weight"}, 1),
        (assign, {"0.weight"}, 1),
    ],
)
def test_a_callback_may_do_anything_to_a_frozen_weight(change, saved, repeats, caplog):
    caplog.set_level(logging.INFO, "lrsearch")
    result, task = plain.with_losers(frozen_task(AfterEpochs(change))), frozen_task()
    expected = plain.train(task, after_epoch=lambda epoch: epoch == 2 and change(task.model[0]))
    assert tiny.same_weights(result.state_dict("latest"), expected)
    assert tiny.same_weights(torch.load(result.folder / "best.pt"), result.model.state_dict())
    assert saved_frozen(result) == saved
    assert caplog.text.count("Training changes the frozen 0.weight") == repeats


def test_a_step_may_change_a_frozen_weight_long_after_the_start():
    def step(model, batch):
        model.steps += model.training
        if model.training and model.steps % 7 == 0:  # as a target network is updated
            model[0].bias.data.copy_(model[2].weight.data[0])
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    def make():
        task = frozen_task(step=step)
        task.model.steps = 0
        return task

    plain.assert_trains_alike(make)


class Edits(lrsearch.Callback):
    """Each of these would reach a sibling through shared memory."""

    def on_run_start(self, state):
        assign(state.model[0])

    def on_batch_start(self, state):
        if state.step == 5:
            unfreeze(state.model[0])


class PutsBack(lrsearch.Callback):
    def on_batch_start(self, state):
        if state.step in (5, 6):
            state.model[0].bias.neg_()


class UnfreezesOnce(lrsearch.Callback):
    def on_batch_start(self, state):
        if state.branch % 2 and state.step == 5:
            unfreeze(state.model[0])


@pytest.mark.slow
@pytest.mark.parametrize("callback", [Edits, PutsBack, UnfreezesOnce])
def test_a_search_is_the_same_as_with_nothing_shared(callback, monkeypatch):
    def run(max_live=None):
        options = {"score": "mean", "ema": 0.9, "accumulate": 2, "max_live": max_live}
        return tiny.greedy(frozen_task(callback()), epochs=2, horizon=2, gammas=[0.5, 1], **options)

    shared = run(), run(max_live=1)
    monkeypatch.setattr(runner_trials, "frozen_parameters", lambda *_: frozenset())
    unshared = run()
    for each in shared:
        tiny.assert_same_run(each, unshared)


@pytest.mark.slow
@pytest.mark.parametrize("change", [unfreeze, scale_through_data])
def test_a_resume_keeps_what_was_changed(change):
    class Stops(lrsearch.Callback):
        def on_batch_start(self, state):
            if state.step == 9 and stops:
                raise KeyError

    for stops, output in [(False, "whole"), (True, "broken"), (False, "broken")]:
        with pytest.raises(KeyError) if stops else contextlib.nullcontext():
            task = frozen_task(AfterEpochs(change, first=1), Stops())
            tiny.greedy(task, gammas=[0.5, 1], output=output)
    tiny.assert_same_run(lrsearch.load("broken"), lrsearch.load("whole"))


def test_an_apply_function_may_unfreeze_in_some_branches(monkeypatch):
    def tune(state, value):
        state.model[0].requires_grad_(value)

    space = {"tune": {"choices": [False, True], "apply": tune}}
    shared = tiny.greedy(frozen_task(), epochs=2, gammas=[1], space=space)
    monkeypatch.setattr(runner_trials, "frozen_parameters", lambda *_: frozenset())
    tiny.assert_same_run(shared, tiny.greedy(frozen_task(), epochs=2, gammas=[1], space=space))


def test_variants_share_only_what_is_frozen_and_equal_in_all(monkeypatch):
    def make(shift=0.0):
        task = frozen_task()
        task.model[0].bias.add_(shift)
        return replace(task, optimizer=plain.sgd(task.model))

    space = {"task.shift": {"choices": [0.0, 0.5]}}
    shared = tiny.greedy(make, epochs=2, gammas=[1], space=space)
    assert saved_frozen(shared) == {"0.bias"}
    monkeypatch.setattr(runner_trials, "frozen_parameters", lambda *_: frozenset())
    tiny.assert_same_run(shared, tiny.greedy(make, epochs=2, gammas=[1], space=space))


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    st.tuples(st.integers(2, 70), st.integers(2, 70)),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float64]),
    st.sampled_from(
        [
            lambda w: w.neg_(),
            lambda w: w.copy_(w.flip(0)),
            lambda w: w.copy_(w.flip(1)),
            lambda w: w[-1, 0].copy_(w[-1, 0].nextafter(w.new_tensor(9))),
        ]
    ),
)
def test_a_change_through_data_is_noticed_however_small(shape, dtype, change):
    torch.manual_seed(0)
    layer = nn.Linear(*shape, dtype=dtype).requires_grad_(False)
    (shared := SharedWeights(layer, {"weight", "bias"})).adopt(layer)
    shared.check([])
    change(layer.weight.data)
    with pytest.raises(SharedWeightsChangedError, match="weight"):
        shared.check([])
