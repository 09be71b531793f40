"""Losses and metrics equal those of the whole data at once, and NaN in the data is named."""

import math
from dataclasses import replace

import pytest
import torch
import torchmetrics
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, f1_score, roc_auc_score
from torch import nn
from torch.nn import functional

import lrsearch
from lrsearch import InputError
from lrsearch.training.job import Job
from lrsearch.training.metrics import functions as collected
from lrsearch.training.step.denominators import STOCK_LOSSES
from lrsearch.training.step.forward import Forward
from tests import tiny
from tests.training import plain
from tests.training.plain import last, network, sgd, task_of, unforked

X, Y = tiny.points(40, 1)
SPARSE = torch.where((torch.arange(40) < 16) | (torch.arange(40) == 35), Y, -100)
WEIGHTS = torch.tensor([1.0, 5, 0.2])


def in_batches(*tensors):
    return list(zip(*(tensor.split(16) for tensor in tensors), strict=True))


def each_loss(p, t):
    return functional.cross_entropy(p, t, reduction="none")


LOSSES = {
    "ignored": nn.CrossEntropyLoss(),
    "weighted": nn.CrossEntropyLoss(WEIGHTS),
    "function": lambda p, t: functional.nll_loss(p.log_softmax(1), t, WEIGHTS),
    "scaled and shifted": lambda p, t: 2 * functional.cross_entropy(p, t) + 1,
    "selected": lambda p, t: each_loss(p, t)[t >= 0].mean(),
    "masked": lambda p, t: each_loss(p, t).sum() / (t >= 0).sum(),
    "two sums": lambda p, t: (each_loss(p, t).sum() + p[t >= 0].sum()) / (t >= 0).sum() + 1,
    "by class": lambda p, t: p.square().mean(0).mean(),
}


@pytest.mark.slow
@pytest.mark.parametrize("as_step", [False, True])
@pytest.mark.parametrize("kind", LOSSES)
def test_a_loss_is_averaged_by_its_own_denominator(kind, as_step):
    loss, task = LOSSES[kind], task_of(loss=LOSSES[kind], valid=in_batches(X, SPARSE))
    if as_step:
        task = replace(task, loss=None, step=lambda model, batch: loss(model(batch[0]), batch[1]))
    result = unforked(task, epochs=1)
    assert result.summary["best_value"] == pytest.approx(loss(result.model(X), SPARSE).item())


@given(st.sampled_from(list(STOCK_LOSSES)), st.sampled_from(["mean", "sum", "none"]), st.booleans())
def test_a_stock_loss_that_is_not_watched_counts_as_one_that_is(kind, reduction, is_weighted):
    by_class = kind in (nn.CrossEntropyLoss, nn.NLLLoss)
    options = {"weight": WEIGHTS} if by_class and is_weighted else {}
    loss, batch = kind(reduction=reduction, **options), (X, SPARSE if by_class else X[:, :3])

    def outcome(task):
        forward = Forward(task, Job(None, task, None, None))
        output = forward.train(task.model, batch)
        return output["loss"].item(), float(output["weight"]), forward.sums, forward.loss_call[1:]

    assert outcome(task_of(loss=loss)) == outcome(task_of(loss=lambda *pair: loss(*pair)))


@pytest.mark.parametrize("in_place", [False, True])
def test_heads_with_their_own_labels_are_each_averaged_over_those(in_place):
    def loss(predictions, targets):
        first = functional.cross_entropy(predictions, targets[:, 0])
        second = functional.cross_entropy(-predictions, targets[:, 1])
        total = first * 1
        total = total.add_(0.3 * second) if in_place else total + 0.3 * second
        return {"loss": (total - 0.1 * predictions.square().mean()) / 2, "second": second}

    both = torch.stack([Y, SPARSE], 1)
    task = task_of(loss=loss, train=[(X, both)], valid=in_batches(X, both))
    result = unforked(task, epochs=1)
    for name, wanted in loss(result.model(X), both).items():
        assert last(result, f"valid_{name}") == pytest.approx(wanted.item(), rel=1e-5)


def test_the_training_loss_of_a_step_goes_by_its_denominator_too():
    def step(model, batch):
        return functional.cross_entropy(model(batch[0]), batch[1], WEIGHTS)

    task = task_of(model := network(), sgd(model, 1e-12), train=in_batches(X, SPARSE), step=step)
    wanted = step(model, (X, SPARSE)).item()
    assert last(unforked(task, epochs=1), "train_loss") == pytest.approx(wanted)


@pytest.mark.parametrize("kind", ["ignored", "selected", "masked"])
@pytest.mark.parametrize("as_step", [False, True])
def test_the_training_loss_leaves_out_ignored_targets_that_come_only_later(kind, as_step):
    x, y = tiny.points(48, 0)
    y[16:28] = -100
    batches = list(zip(x.split(16), y.split(16), strict=True))
    task = task_of(model := network(), sgd(model, 1e-12), loss := LOSSES[kind], batches)
    if as_step:
        task = replace(task, step=lambda model, batch: loss(model(batch[0]), batch[1]))
    expected = task.loss(model(x), y).item()
    assert last(unforked(task, epochs=1), "train_loss") == pytest.approx(expected, rel=1e-5)


def test_a_loss_that_the_model_computes_goes_by_its_denominator_in_training():
    class OwnLoss(nn.Linear):
        def forward(self, x, y):
            return LOSSES["masked"](super().forward(x), y)

    model, data = OwnLoss(8, 3), in_batches(X, SPARSE)
    task = task_of(model, sgd(model, 1e-12), None, data, step=lambda model, batch: model(*batch))
    assert last(unforked(task, epochs=1), "train_loss") == pytest.approx(model(X, SPARSE).item())


def test_accumulation_weighs_batches_by_their_labels():
    data = in_batches(X, SPARSE)
    small = unforked(task_of(train=[data[1], data[0], data[2]]), accumulate=3)
    torch.testing.assert_close(
        small.state_dict("latest"), dict(plain.train(task_of(train=[(X, SPARSE)])))
    )


@pytest.mark.parametrize("as_step", [False, True])
def test_a_batch_without_labels_is_no_divergence(as_step):
    def step(model, batch):
        return functional.cross_entropy(model(batch[0]), batch[1])

    data = in_batches(X, SPARSE)
    result = plain.assert_trains_alike(lambda: task_of(train=data, step=step if as_step else None))
    assert result.history.train_loss.notna().all()


def test_padded_sequences_score_as_the_returned_encoder_does():
    layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0, batch_first=True)
    model, padding = (
        nn.TransformerEncoder(layer, 1),
        torch.arange(4) > torch.arange(10)[:, None] % 4,
    )

    def step(model, batch):
        pooled = model(batch[0], src_key_padding_mask=batch[1]).mean(1)
        return functional.cross_entropy(pooled, batch[2])

    data = [(X.view(10, 4, 8), padding, Y[:10])]
    result = unforked(task_of(model, train=data, valid=data, step=step), epochs=1)
    with torch.no_grad():
        assert step(result.model, data[0]).item() == pytest.approx(result.summary["best_value"])


def macro_f1(predictions, targets):
    return f1_score(targets.flatten(), predictions.argmax(-1).flatten(), average="macro")


def test_a_function_metric_sees_the_whole_set_also_across_checkpoints():
    def auc(predictions, targets):
        return roc_auc_score(targets == 0, predictions[:, 0])

    def as_arrays(predictions, targets):
        return predictions.numpy(), targets.numpy()

    data = in_batches(X[Y.argsort()], Y.sort().values)
    task = task_of(
        model := network(), sgd(model, 1e-12), train=data, valid=data, postprocess=as_arrays
    )
    result = tiny.greedy(task, metrics=[macro_f1, auc], epochs=1, max_live=1)
    for metric in (macro_f1, auc):
        wanted = pytest.approx(metric(model(X).detach(), Y))
        assert (
            last(result, f"valid_{metric.__name__}")
            == last(result, f"train_{metric.__name__}")
            == wanted
        )


def test_sequences_of_different_lengths_are_joined_by_position():
    def step(model, batch):
        scores = model(batch[0])
        loss = functional.cross_entropy(scores.flatten(0, 1), batch[1].flatten())
        return {"loss": loss, "predictions": scores, "targets": batch[1]}

    data = [(X[:4].view(2, 2, 8), Y[:4].view(2, 2)), (X[4:].view(2, 18, 8), Y[4:].view(2, 18))]
    result = unforked(task_of(train=data, valid=data, step=step), metrics=[macro_f1], epochs=1)
    scores = result.model(X).detach()
    assert last(result, "valid_macro_f1") == pytest.approx(macro_f1(scores, Y))
    assert last(result) == pytest.approx(functional.cross_entropy(scores, Y).item())


def test_a_function_of_whole_sequences_of_different_lengths_is_refused():
    def longest(predictions, targets):
        return targets.shape[1]

    data = [(X[:4].view(2, 2, 8), X[:4].view(2, 2, 8)), (X.view(2, 20, 8), X.view(2, 20, 8))]
    task = task_of(nn.Linear(8, 8), loss=functional.mse_loss, train=data, valid=data)
    with pytest.raises(InputError, match=r"longest is a function.*differ in shape.*postprocess"):
        unforked(task, metrics=[longest], epochs=1)


def test_beyond_the_memory_limit_a_function_is_never_averaged_over_parts(monkeypatch, caplog):
    monkeypatch.setattr(collected, "TRAINING_BYTES", 400)
    result = unforked(task_of(), metrics=[macro_f1], epochs=1)
    assert last(result, "valid_macro_f1") == pytest.approx(macro_f1(result.model(X).detach(), Y))
    assert "train_macro_f1" not in result.history
    assert caplog.text.count("so it has no value there") == 1
    monkeypatch.setattr(collected, "VALIDATION_BYTES", 400)
    with pytest.raises(InputError, match=r"macro_f1 is a function.*MiB.*torchmetrics"):
        unforked(task_of(), metrics=[macro_f1], epochs=1)


@pytest.mark.parametrize(
    ("train", "valid"),
    [("soft", "soft"), ("soft", "hard"), ("one-hot", "one-hot"), ("hard", "ignored")],
)
def test_accuracy_is_right_for_any_kind_of_target(train, valid):
    one_hot = functional.one_hot(Y).float()
    targets = {"hard": Y, "ignored": SPARSE, "one-hot": one_hot, "soft": 0.1 * one_hot + 0.3}
    model = network()
    data = {"train": in_batches(X, targets[train]), "valid": in_batches(X, targets[valid])}
    result = unforked(task_of(model, sgd(model, 1e-12), **data), metrics=["accuracy"], epochs=1)
    hits = (model(X).argmax(1) == Y).float()
    assert last(result, "train_accuracy") == pytest.approx(hits.mean().item())
    counted = SPARSE >= 0 if valid == "ignored" else slice(None)
    assert last(result, "valid_accuracy") == pytest.approx(hits[counted].mean().item())


@pytest.mark.parametrize("squashes", [False, True])
def test_logits_are_told_from_probabilities_once_and_not_by_each_batch(squashes):
    x, y = torch.tensor([[0.1], [0.2], [0.4], [0.3], [-1], [2]]), torch.tensor([1, 1, 0, 1, 0, 1])
    model = nn.Sequential(nn.Linear(1, 1), nn.Sigmoid() if squashes else nn.Identity())
    model[0].weight.data, model[0].bias.data = torch.ones(1, 1), torch.zeros(1)
    data = list(zip(x.split(2), y[:, None].split(2), strict=True))
    task = task_of(model, sgd(model, 1e-9), lambda p, t: (p - t).square().mean(), data, data)
    metrics = {"accuracy": "accuracy", "auroc": "auroc", "own": torchmetrics.F1Score("binary")}
    result = unforked(task, metrics=metrics, epochs=1)
    assert last(result, "valid_accuracy") == pytest.approx(accuracy_score(y, x > 0))
    assert last(result, "valid_auroc") == pytest.approx(roc_auc_score(y, x))
    assert last(result, "valid_own") == pytest.approx(f1_score(y, x > 0))


def test_several_labels_are_not_taken_for_classes_because_the_first_batch_has_one_a_row():
    flags = functional.one_hot(Y).float()
    flags[16:, 0] = 1
    data = in_batches(X, flags)
    task = task_of(loss=lambda p, t: (p.sigmoid() - t).square().mean(), train=data, valid=data)
    result = unforked(task, metrics=["f1"], epochs=1)
    wanted = f1_score(flags, result.model(X) > 0, average="macro")
    assert last(result, "valid_f1") == pytest.approx(wanted)


def test_a_task_takes_the_metrics_that_a_study_takes():
    metrics = {"micro": {"name": "f1", "average": "micro"}, "hits": "accuracy"}
    result = unforked(task_of(metrics=metrics), epochs=1)
    assert last(result, "valid_micro") == pytest.approx(last(result, "valid_hits"))


def test_eval_step_validates_and_a_random_step_without_one_is_told(caplog):
    def mixed(model, batch):
        share = torch.rand(())
        loss = functional.cross_entropy(model(batch[0].lerp(batch[0].flip(0), share)), batch[1])
        return {"loss": loss, "share": share}

    def clean(model, batch):
        assert not model.training
        return functional.cross_entropy(model(batch[0]), batch[1])

    model = network(nn.BatchNorm1d(6))
    objects = model, sgd(model), None, plain.TRAIN, plain.VALID
    settings = {"step": mixed, "epochs": 3, "quiet": True, "score": "mean"}
    result = lrsearch.search(*objects, eval_step=clean, **settings)
    assert clean(result.model, (X, Y)).item() == pytest.approx(result.summary["best_value"])
    assert "train_share" in result.history and "valid_share" not in result.history
    assert "eval_step" not in caplog.text
    unforked(task_of(step=mixed), epochs=1)
    assert "give a plain one for validation: eval_step" in caplog.text


def spoiled(batches, index, value=math.nan):
    x = batches[index][0].clone()
    x[3, 5] = value
    return [(x, y) if place == index else (own, y) for place, (own, y) in enumerate(batches)]


def on_probabilities(predictions, targets):
    return functional.binary_cross_entropy(predictions[:, 0].sigmoid(), (targets == 0).float())


@pytest.mark.parametrize(
    ("split", "index", "value", "loss"),
    [
        ("train", 0, math.nan, functional.cross_entropy),
        ("train", 2, math.nan, on_probabilities),
        ("train", 1, math.inf, functional.cross_entropy),  # tanh hides it from the loss
        ("train", 3, -math.inf, functional.cross_entropy),
        ("valid", 0, math.nan, on_probabilities),
        ("valid", 2, math.nan, functional.cross_entropy),
    ],
)
def test_nan_in_the_data_is_named_with_its_batch(split, index, value, loss):
    data = {split: spoiled(plain.TRAIN if split == "train" else plain.VALID, index, value)}
    with pytest.raises(
        InputError, match=rf"{split}_loader's batch {index + 1} .*\[0\]\[3, 5\] is {value}"
    ):
        tiny.search(task_of(loss=loss, **data), epochs=4)


def test_nan_in_the_test_data_is_named_and_costs_no_result(caplog):
    result = unforked(task_of(test_loader=spoiled(plain.VALID, 1)), epochs=1)
    assert result.summary["status"] == "finished"
    assert "test_loader's batch 2" in caplog.text


def test_nan_that_the_model_handles_is_not_blamed_for_divergence():
    def step(model, batch):
        return (model(batch[0].nan_to_num())[:, 0] - batch[1]).square().mean()

    model = nn.Linear(8, 1)
    task = task_of(model, sgd(model, 1e6), train=spoiled(plain.TRAIN, 3) * 3, step=step)
    result = tiny.greedy(task, epochs=1)
    assert (result.history.state[0], result.summary["status"]) == ("diverged", "finished")
