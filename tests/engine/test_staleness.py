"""A folder never answers for other code, weights or data, and a mended run goes on."""

import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import lrsearch
from lrsearch import InputError
from lrsearch.training.checks.fingerprint import pass_fingerprint
from tests import tiny

ONE_BRANCH = {"strategy": "greedy", "gammas": [1], "epochs": 2}


class Crash(lrsearch.Callback):
    def __init__(self, epoch, event="epoch"):
        self.epoch, self.event = epoch, event

    def on_epoch_end(self, state):
        if self.event == "epoch" and state.epoch >= self.epoch:
            self.on_run_end(state)

    def on_run_end(self, state):
        if not Path("mended").exists():
            raise ZeroDivisionError


def hits(scores, targets):
    return (scores.argmax(1) == targets).float().mean()


def usual(**changes):
    task = tiny.make_task(metrics={"hits": hits}, test_loader=tiny.batches(32, 16, 5))
    return replace(task, **changes)


def with_layer(layer):
    task = usual()
    task.model[1] = layer
    return task


def with_edit(loader, edit):
    task = usual()
    edit(*getattr(task, loader).dataset.tensors)
    return task


def with_other_weights():
    task = usual()
    task.model[0].bias.data += 0.01
    return task


def with_halved_gradients():
    task = usual()
    task.model[0].weight.register_hook(lambda gradient: gradient / 2)
    return task


EDITS = {
    "activation": (lambda: with_layer(nn.Tanh()), "first step's loss"),
    "bound that only trained weights reach": (lambda: with_layer(nn.Hardtanh(0, 2.5)), "best"),
    "loss setting": (lambda: usual(loss=nn.CrossEntropyLoss(label_smoothing=0.02)), "gradient"),
    "gradients": (with_halved_gradients, "gradient"),
    "metric": (lambda: usual(metrics={"hits": lambda s, t: 1 - hits(s, t)}), "valid_hits"),
    "weights": (with_other_weights, "other starting weights:\n  0.bias"),
    "a training label": (
        lambda: with_edit("train_loader", lambda x, y: y[100].add_(1).remainder_(3)),
        "training data",
    ),
    "a validation input": (
        lambda: with_edit("valid_loader", lambda x, y: x[-1, 0].neg_()),
        "validation data",
    ),
    "test data": (lambda: usual(test_loader=tiny.batches(32, 16, 6)), "test_loss"),
}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return tiny.search(usual(), output=tmp_path_factory.mktemp("stale") / "run", **ONE_BRANCH)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.*")}


@pytest.mark.parametrize("name", EDITS)
def test_a_finished_run_refuses_an_edit_and_stays_as_it_is(finished, name):
    (make, difference), before = EDITS[name], contents(finished.folder)
    with pytest.raises(InputError, match=difference) as refused:
        tiny.search(make(), output=finished.folder, **ONE_BRANCH)
    assert "resume=False" in str(refused.value) and "--fresh" not in str(refused.value)
    assert contents(finished.folder) == before


def test_an_unchanged_call_gives_the_finished_result(finished):
    again = tiny.search(usual(), output=finished.folder, max_live=1, **ONE_BRANCH)
    assert again.summary == finished.summary


def test_a_finished_run_refuses_another_setting_of_a_callback():
    Path("mended").touch()
    tiny.search(callbacks=[Crash(1)], output="run", **ONE_BRANCH)
    with pytest.raises(InputError, match=r"Crash\.epoch: was 1.0, is now 2.0"):
        tiny.search(callbacks=[Crash(2)], output="run", **ONE_BRANCH)


def test_the_command_names_its_own_flag():
    source = "from tests.tiny import make_task\ndef make():\n    return make_task(dropout={})\n"
    Path("study.yaml").write_text("task: own.py:make\nepochs: 1\nsearch: {strategy: fixed}")
    Path("own.py").write_text(source.format("0.0"))
    assert tiny.command("run", "study.yaml").code == 0
    Path("own.py").write_text(source.format("0.25"))
    refused = tiny.command("run", "study.yaml")
    assert refused.code == 2
    assert "--fresh" in refused.err and "resume=False" not in refused.err


@pytest.mark.parametrize(
    "call",
    [
        lambda run, task: lrsearch.test(run, split="valid", task=task),
        lambda run, task: lrsearch.replay(run, task=task, seed=3, quiet=True),
        lambda run, task: lrsearch.verify(run, task=task, quiet=True),
        lambda run, task: lrsearch.extend(run, epochs=3, task=task, quiet=True),
    ],
    ids=["test", "replay", "verify", "extend"],
)
def test_later_calls_refuse_changed_data(finished, call):
    with pytest.raises(InputError, match="training data"):
        call(finished.folder, EDITS["a training label"][0]())


def test_other_test_data_can_be_scored(finished):
    x, y = tiny.points(32, 6)
    scores = lrsearch.test(finished.folder, task=EDITS["test data"][0]())
    expected = log_loss(y, finished.model(x).detach().double().softmax(1))
    assert scores["test_loss"] == pytest.approx(expected, rel=1e-5)


def test_an_extension_refuses_other_code(finished):
    with pytest.raises(InputError, match="first step's loss"):
        lrsearch.extend(finished.folder, epochs=3, task=with_layer(nn.Tanh()), quiet=True)


@pytest.mark.slow
@pytest.mark.parametrize("crash", [Crash(3), Crash(0, "end")], ids=["in mid-run", "at the end"])
def test_scores_of_faulty_code_no_longer_compete(crash):
    def run(scale):
        task = replace(tiny.make_task(optimizer="adamw", lr=0.003), callbacks=[crash])
        task = replace(task, loss=lambda scores, y: scale * F.cross_entropy(scores, y))
        settings = {"epochs": 5, "checkpoint_every": 0, "patience": 2, "keep_epochs": [1]}
        return tiny.search(task, output="run", **ONE_BRANCH | settings)

    with pytest.raises(ZeroDivisionError):
        run(0.01)
    first = lrsearch.load("run").state_dict("epoch-1")
    Path("mended").touch()
    result = run(1)
    assert (result.summary["epochs_run"], result.summary["best_epoch"]) == (5, 5)
    true = tiny.valid_loss(result.model, tiny.make_task())
    assert result.summary["best_value"] == pytest.approx(true, rel=1e-5)
    assert tiny.same_weights(result.state_dict("epoch-1"), first)
    assert run(1).summary == result.summary


def test_early_weights_stay_the_best_under_their_new_score():
    def run(scale):
        def step(model, batch):  # training makes the model worse
            loss = F.cross_entropy(model(batch[0]), batch[1])
            return -loss if model.training else scale * loss

        task = replace(tiny.make_task(lr=0.001), step=step, callbacks=[Crash(3)])
        settings = {"strategy": "fixed", "epochs": 4, "horizon": 1, "checkpoint_every": 0}
        return tiny.search(task, output="run", **settings)

    with pytest.raises(ZeroDivisionError):
        run(7)
    Path("mended").touch()
    result = run(1)
    true = tiny.valid_loss(result.model, tiny.make_task())
    assert result.summary["best_epoch"] == 1
    assert result.summary["best_value"] == pytest.approx(true, rel=1e-5)
    assert result.summary["best_scores"]["valid_loss"] == result.summary["best_value"]


def test_an_unfinished_run_refuses_another_pretrained_model_but_not_a_new_head():
    def run(layer=None):
        task = tiny.make_task(pretrained=True, callbacks=[Crash(2)])
        if layer is not None:
            nn.init.normal_(task.model[layer].weight)
        return tiny.search(task, output="run", **ONE_BRANCH)

    with pytest.raises(ZeroDivisionError):
        run()
    Path("mended").touch()
    with pytest.raises(InputError, match="same pretrained weights"):
        run(layer=0)
    assert run(layer=3).summary["status"] == "finished"


class Jittered(TensorDataset):
    """Draws numbers that nothing can seed."""

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + random.SystemRandom().random(), y


def test_data_that_never_repeats_itself_is_not_taken_for_other_data():
    def run():
        loader = DataLoader(Jittered(*tiny.points(48, 0)), 16)
        task = replace(tiny.make_task(), train_loader=loader, valid_loader=loader)
        return tiny.search(task, output="run", **ONE_BRANCH)

    assert run().summary == run().summary


@given(st.integers(0, 10**6), st.integers(0, 499), st.sampled_from([-1.0, 0.0, 2.0]))
def test_sums_notice_one_changed_value_but_not_rounding(seed, place, factor):
    x = torch.rand(500, generator=torch.Generator().manual_seed(seed)) + 0.5
    edited = x.clone()
    edited[place] *= factor
    [before], [rounded], [after] = (
        pass_fingerprint(each.split(32)).values() for each in (x, x * (1 + 1e-7), edited)
    )
    assert rounded == pytest.approx(before, rel=1e-5)
    assert after != pytest.approx(before, rel=1e-5)
