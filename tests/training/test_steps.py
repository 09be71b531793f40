"""Where a training step goes wrong in tools of this kind."""

import collections
import copy
import math
from dataclasses import replace

import pytest
import torch
from torch import nn

import lrsearch
from tests import tiny
from tests.tiny import greedy, same_weights
from tests.training.plain import make_task, unforked


def fixed(task, **settings):
    return tiny.search(task, strategy="fixed", **settings)


def test_a_short_last_batch_counts_for_what_it_holds():
    task = replace(make_task(lr=1e-12), train_loader=tiny.batches(33, 16, 0))
    row = fixed(task, epochs=1).history.iloc[0]
    x, y = tiny.points(33, 0)
    assert row.train_loss == pytest.approx(task.loss(task.model(x), y).item())
    assert row.valid_loss == pytest.approx(tiny.valid_loss(task.model, task))


def test_a_summed_loss_is_reported_per_sample():
    task = replace(make_task(lr=1e-12), loss=nn.CrossEntropyLoss(reduction="sum"))
    best = fixed(task, epochs=1).summary["best_value"]
    assert best == pytest.approx(tiny.valid_loss(task.model, task))


def test_accumulation_equals_large_batches_and_leaks_nothing_into_the_next_epoch():
    small = replace(make_task(), train_loader=tiny.batches(100, 8, 0))  # 3 + 3 + 3 + 3 + a half
    large = replace(make_task(), train_loader=tiny.batches(100, 24, 0))
    runs = unforked(small, accumulate=3, epochs=2), unforked(large, epochs=2)
    torch.testing.assert_close(*(run.state_dict("latest") for run in runs))


def test_a_fork_in_the_middle_of_an_accumulation_carries_its_gradients():
    whole = unforked(make_task(), accumulate=5, epochs=1)
    pieces = unforked(make_task(), accumulate=5, epochs=1, horizon=0.25)
    assert same_weights(whole.state_dict("latest"), pieces.state_dict("latest"))


class Watch(lrsearch.Callback):
    def __init__(self, see):
        self.see = see

    def on_step_start(self, state):
        self.see(state)


def test_fp16_gradients_are_unscaled_before_they_are_clipped():
    norms = []

    def see(state):
        assert state.output["predictions"].dtype == torch.float16
        norms.append(nn.utils.get_total_norm([p.grad for p in state.model.parameters()]).item())

    fixed(make_task(), precision="fp16", clip_norm=0.1, callbacks=[Watch(see)], epochs=1)
    assert [n for n in norms if math.isfinite(n)][-3:] == pytest.approx([0.1] * 3, rel=1e-3)


def test_a_step_that_the_scaler_skipped_is_not_divergence():
    def overflowing(predictions, targets):
        return nn.functional.cross_entropy(predictions, targets) * 100

    task = replace(make_task(lr=1e-3), loss=overflowing)
    result = unforked(task, precision="fp16")
    assert "diverged" not in set(result.history.state)
    assert result._stored.latest()["scaler"]["scale"] < 2**16
    assert result.summary["best_value"] < 0.9 * 100 * tiny.valid_loss(task.model, task)


def test_bf16_autocasts_and_auto_stays_in_fp32_on_the_cpu():
    seen = set()
    watch = Watch(lambda state: seen.add(state.output["predictions"].dtype))
    fixed(make_task(), precision="bf16", callbacks=[watch], epochs=1)
    assert seen == {torch.bfloat16}
    result = fixed(make_task(), device="cpu", epochs=1)
    assert "precision: fp32 (half precision" in (result.folder / "run.log").read_text()


def test_how_often_one_validates_does_not_change_training():
    often = fixed(make_task(dropout=0.3, norm=True), epochs=4, score="mean", precise_bn=3)
    seldom = fixed(make_task(dropout=0.3, norm=True), epochs=4, validate_every=3)
    assert seldom.history.valid_loss.notna().tolist() == [False, False, True, True]
    assert same_weights(often.state_dict("latest"), seldom.state_dict("latest"))


Outputs = collections.namedtuple("Outputs", ["logits", "aux_logits"])


class LikeInception(nn.Linear):
    def forward(self, x):
        logits = super().forward(x)
        return Outputs(logits, -logits) if self.training else logits


def test_a_model_may_return_a_tuple_in_training_and_a_tensor_in_evaluation():
    model = LikeInception(8, 3)
    task = replace(make_task(), model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0.3))
    last = unforked(task, metrics=["accuracy"]).history.iloc[-1]
    assert min(last.train_accuracy, last.valid_accuracy) > 0.6


def test_ema_is_validated_and_may_be_the_best():
    task = make_task(lr=0.5)
    result = fixed(task, ema=0.95, epochs=6)
    assert result.summary["best_weights"] == "ema"
    assert tiny.valid_loss(result.model, task) == pytest.approx(result.summary["best_value"])


def test_mean_weights_are_the_mean_of_the_last_steps():
    seen = []

    class Collect(lrsearch.Callback):
        def on_batch_end(self, state):
            seen.append(state.model[0].weight.detach().clone())

    result = fixed(make_task(lr=0.5), epochs=16, score="mean", callbacks=[Collect()])
    summary = result.summary
    assert summary["best_weights"] == "mean"
    window = torch.stack(seen[summary["best_step"] - 12 : summary["best_step"]])
    torch.testing.assert_close(result.state_dict()["0.weight"], window.mean(0))


def test_precise_batchnorm_gives_the_statistics_of_the_validated_weights():
    task = replace(make_task(norm=True), train_loader=tiny.batches(64, 16, 0))
    model = fixed(task, precise_bn=4).model
    reference = copy.deepcopy(model)
    torch.optim.swa_utils.update_bn(task.train_loader, reference)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_running_out_of_memory_shrinks_the_wave_and_changes_no_bit(caplog):
    task, failures = make_task(dropout=0.2), iter([False] * 58 + [True] + [False] * 30 + [True])

    def step(model, batch):
        loss = task.loss(model(batch[0]), batch[1])
        if model.training and next(failures, False):
            torch.empty(2**60, dtype=torch.uint8)
        return loss

    cramped = greedy(replace(task, step=step), gammas=[0.3, 0.5, 1, 2], epochs=2)
    assert "1 branches at a time" in caplog.text
    tiny.assert_same_run(cramped, greedy(task, gammas=[0.3, 0.5, 1, 2], epochs=2))


def test_a_model_that_fails_with_channels_last_falls_back_and_says_why():
    class Viewing(nn.Conv2d):
        def forward(self, x):
            return super().forward(x.view(-1, 2, 2, 2)).view(len(x), -1)

    model = Viewing(2, 3, 3, padding=1)
    task = replace(make_task(), model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0.1))
    log = (greedy(task, channels_last=True, epochs=1).folder / "run.log").read_text()
    assert "channels_last: False (the model fails with it: view size" in log


def test_fused_kernels_and_channels_last_agree_with_the_plain_ones():
    model = nn.Sequential(nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 3, 2), nn.Flatten())
    task = replace(
        make_task(), model=model, optimizer=torch.optim.AdamW(model.parameters(), lr=0.01)
    )
    task.loss(model(torch.ones(1, 8)), torch.tensor([0])).backward()
    task.optimizer.step()  # so that it comes with state in the plain layout
    fast = greedy(task, fused=True, channels_last=True, epochs=2)
    torch.testing.assert_close(fast.state_dict(), greedy(task, epochs=2).state_dict())
    assert not fast.optimizer.param_groups[0]["fused"]


@pytest.mark.parametrize(
    ("side", "kernel", "gammas", "choice"),
    [
        (256, 3, [1, 2], "True"),
        (8, 3, [1, 2], "False (a short"),
        (256, 3, [1], "False (a short or unforked"),
        (256, 1, [1, 2], "False (it is unsafe"),
    ],
)
def test_the_cpu_takes_channels_last_where_it_pays_and_is_safe(side, kernel, gammas, choice):
    model = nn.Sequential(nn.Conv2d(3, 2, kernel, stride=8), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    batches = [(torch.ones(4, 3, side, side), torch.tensor([0, 1, 0, 1]))] * 2
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    task = lrsearch.Task(model, optimizer, nn.CrossEntropyLoss(), batches, batches)
    log = (greedy(task, gammas=gammas, epochs=1).folder / "run.log").read_text()
    assert f"channels_last: {choice}" in log
