"""The shapes that users' batches, steps, losses and metrics come in."""

from dataclasses import replace

import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional

import lrsearch
from lrsearch import InputError
from tests import tiny
from tests.tiny import greedy, make_task


class Halves(nn.Linear):
    def forward(self, left, right):
        return super().forward(torch.cat([left, right], 1))


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        (nn.Linear, lambda x, y: (x, y, {"ids": ["a"] * len(y)})),
        (nn.Linear, lambda x, y: {"image": x, "label": y, "path": ["a"] * len(y)}),
        (Halves, lambda x, y: ((x[:, :4], x[:, 4:]), y)),
        (Halves, lambda x, y: {"left": x[:, :4], "right": x[:, 4:], "labels": y, "id": 1}),
    ],
)
def test_batches_of_any_shape_train_alike(kind, shape):
    def run(kind, shape):
        torch.manual_seed(0)
        model, data = kind(8, 3), [shape(x, y) for x, y in tiny.batches(60, 16, 0)]
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        return greedy(
            lrsearch.Task(model, optimizer, functional.cross_entropy, data, data), epochs=1
        )

    tiny.assert_same_run(run(kind, shape), run(nn.Linear, lambda x, y: (x, y)))


def test_a_batch_that_cannot_be_understood_points_to_step():
    task = replace(make_task(), valid_loader=[{"pixels": torch.ones(2, 8)}])
    with pytest.raises(InputError, match=r"\['pixels'\].*step="):
        greedy(task)


def test_an_optimizer_of_another_model_is_refused():
    with pytest.raises(InputError, match="another model"):
        greedy(replace(make_task(), optimizer=make_task().optimizer))


def test_components_are_logged_and_can_be_monitored():
    def loss(predictions, targets):
        fit, size = functional.cross_entropy(predictions, targets), predictions.square().mean()
        return {"loss": fit + size, "fit": fit, "size": size}

    result = greedy(replace(make_task(), loss=loss), monitor="valid_size", epochs=2)
    history = result.history
    assert (history.valid_fit + history.valid_size).tolist() == pytest.approx(
        history.valid_loss.tolist()
    )
    assert (
        history[history.state == "won"].valid_size.tolist()
        == history.groupby("round").valid_size.min().tolist()
    )


def test_metrics_by_name_object_and_function_agree():
    def hits(predictions, targets):
        return {"hits": (predictions.argmax(1) == targets).float().mean()}

    metrics = {
        "accuracy": "accuracy",
        "own": torchmetrics.Accuracy("multiclass", num_classes=3),
        "f": hits,
    }
    result = greedy(metrics=metrics, train_metrics=["top2_accuracy"], monitor="accuracy", epochs=2)
    history = result.history
    for other in ("valid_own", "valid_hits"):
        assert history[other].tolist() == pytest.approx(history.valid_accuracy.tolist())
    assert result.summary["best_value"] == history.valid_accuracy.max()
    assert {"train_top2_accuracy"} == set(history.filter(like="train_")) - {"train_loss"}


def missed(predictions, targets):
    return (predictions.argmax(1) != targets).float().mean()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"monitor": "val_loss"}, "did you mean 'valid_loss'"),
        ({"monitor": "valid_accuracy_gap"}, "Set direction to max or min"),
        ({"keep_best_of": ["accuracy_gap"]}, "directions="),
    ],
)
def test_a_monitor_must_exist_and_its_name_gives_it_no_direction(settings, message):
    with pytest.raises(InputError, match=message):
        greedy(metrics={"accuracy_gap": missed}, **settings)


def test_a_task_declares_directions():
    task = make_task(metrics={"accuracy_gap": missed}, directions={"accuracy_gap": "min"})
    result = greedy(task, monitor="accuracy_gap", epochs=2)
    assert result.summary["best_value"] == result.history.valid_accuracy_gap.min()


@pytest.mark.slow
def test_a_transformers_model_trains_through_a_step_weighted_by_tokens():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=8, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config)
    data = [transformers.BatchEncoding({"input_ids": torch.arange(n).repeat(4, 1)}) for n in (3, 8)]

    def step(model, batch):
        tokens = batch["input_ids"]
        return {"loss": model(**batch, labels=tokens).loss, "weight": tokens[:, 1:].ge(0).sum()}

    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    result = lrsearch.search(
        model, optimizer, None, data * 4, data, step=step, epochs=3, quiet=True
    )
    short, long = (step(result.model, batch)["loss"].item() for batch in data)
    assert result.summary["best_value"] == pytest.approx((2 * short + 7 * long) / 9, rel=1e-4)
    assert result.summary["best_value"] < 1.5


@pytest.mark.slow
def test_a_torchvision_detector_is_monitored_by_a_metric_after_post_processing():
    from torchvision.models import detection

    backbone = nn.Conv2d(3, 32, 8, 8)
    backbone.out_channels = 32
    anchors = detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
    head = detection.retinanet.RetinaNetHead(32, 1, 2)
    model = detection.RetinaNet(
        backbone, 2, 32, 32, anchor_generator=anchors, head=head, score_thresh=0
    )
    image = torch.zeros(3, 32, 32)
    image[:, 8:24, 8:24] = 1
    target = {"boxes": torch.tensor([[8.0, 8, 24, 24]]), "labels": torch.tensor([1])}
    data = [([image] * 2, [target] * 2)]

    def step(model, batch):
        if model.training:
            return model(*batch)
        return {"predictions": model(batch[0]), "targets": batch[1]}

    def most_confident(predictions, targets):
        return [{name: values[:1] for name, values in p.items()} for p in predictions], targets

    task = lrsearch.Task(
        model,
        torch.optim.AdamW(model.parameters(), lr=3e-3),
        None,
        data * 8,
        data,
        step=step,
        postprocess=most_confident,
        metrics={"boxes": torchmetrics.detection.IntersectionOverUnion()},
    )
    result = greedy(task, monitor="valid_iou", gammas=[1, 2])
    assert result.summary["best_value"] > 0.5
    assert result.history.train_bbox_regression.notna().all()


class Count(lrsearch.Callback):
    def __init__(self, report):
        self.report, self.events, self.ids = report, {}, []

    def on_batch_start(self, state):
        self.ids.append(state.extras)

    def on_run_end(self, state):
        self.report(self)


for _event in vars(lrsearch.Callback).keys() - vars(Count).keys():
    if _event.startswith("on_"):
        setattr(
            Count,
            _event,
            lambda self, _, e=_event: self.events.update({e: self.events.get(e, 0) + 1}),
        )


def test_callbacks_fork_with_their_branch_and_see_extras():
    data = [(x, y, number) for number, (x, y) in enumerate(tiny.batches(64, 16, 0))]
    ended = []
    greedy(
        replace(make_task(), train_loader=data),
        callbacks=[Count(lambda c: ended.append(c))],
        accumulate=2,
    )
    [last] = ended
    assert last.ids == [0, 1, 2, 3] * 3
    assert last.events == {
        "on_run_start": 1,
        **dict.fromkeys(["on_round_start", "on_round_end", "on_epoch_start", "on_epoch_end"], 3),
        "on_batch_end": 12,
        **dict.fromkeys(["on_step_start", "on_step_end"], 6),
        **dict.fromkeys(["on_eval_batch_start", "on_eval_batch_end"], 30),
    }


@pytest.mark.parametrize("strategy", ["greedy", "lookahead"])
def test_a_callback_stops_the_run(strategy):
    class Enough(lrsearch.Callback):
        def on_epoch_end(self, state):
            if state.epoch == 3:
                state.stop()

    summary = tiny.search(strategy=strategy, epochs=5, callbacks=[Enough()]).summary
    assert (summary["epochs_run"], summary["reason"]) == (3, "a callback stopped the run")
