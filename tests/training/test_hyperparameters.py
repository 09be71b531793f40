from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import lrsearch
from lrsearch import InputError
from lrsearch.training.optimizers.hyperparameters import attribute_holders, own_rates
from tests import tiny
from tests.tiny import greedy
from tests.training.plain import make_task, network, task_of, unforked


def grouped():
    task = make_task(dropout=0.1)
    groups = [
        {"params": task.model[3].parameters(), "name": "head"},
        {"params": task.model[0].parameters(), "name": "body", "weight_decay": 0},
    ]
    return replace(task, optimizer=torch.optim.AdamW(groups, lr=0.01))


def factory(width=16, optimizer="sgd"):
    return make_task(width=width, optimizer=optimizer)


def group(state, index=0):
    return state.optimizer.param_groups[index]


def set_own(state, value):
    state.model.own = value


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "choices", "read"),
    [
        (
            "weight_decay",
            [0.1, 0.5],
            lambda s: group(s)["weight_decay"] + group(s, 1)["weight_decay"],
        ),
        ("optimizer.eps", [1e-8, 1e-2], lambda s: group(s, 1)["eps"]),
        ("beta1", [0.5, 0.9], lambda s: group(s)["betas"][0]),
        ("betas", [[0.5, 0.9], [0.9, 0.99]], lambda s: list(group(s)["betas"])),
        ("lr.body", [0.25, 1], lambda s: group(s, 1)["lr"] / group(s)["lr"]),
        ("model.2.p", [0.0, 0.5], lambda s: s.model[2].p),
        ("model.dropout", [0.0, 0.5], lambda s: s.model[2].p),
        ("loss.label_smoothing", [0.0, 0.2], lambda s: s.loss.label_smoothing),
        ("own", ["a", "b"], lambda s: s.model.own),
    ],
)
def test_each_kind_of_dimension_reaches_its_branch(name, choices, read):
    seen = []

    class Look(lrsearch.Callback):
        def on_batch_end(self, state):
            assert read(state) == state.values[name]
            seen.append(state.values[name])

    space = {name: {"choices": choices} | ({"apply": set_own} if name == "own" else {})}
    task = grouped()
    result = greedy(task, gammas=[1], space=space, callbacks=[Look()], epochs=1)
    assert seen.count(choices[0]) == seen.count(choices[1]) == 12
    # Whatever the training loss became, validation is on the task's own.
    assert tiny.valid_loss(result.model, task) == pytest.approx(result.summary["best_value"])


def test_the_effective_batch_size_is_searched_through_accumulation():
    history = greedy(make_task(), gammas=[1], space={"accumulate": [1, 4]}, epochs=1).history
    alone = greedy(make_task(), gammas=[1], accumulate=4, epochs=1).history
    assert history.valid_loss[history.accumulate == 4].item() == alone.valid_loss.item()


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["greedy", "lookahead"])
def test_width_and_optimizer_are_searched_at_the_root_through_a_factory(strategy):
    space = {"task.width": [1, 32], "task.optimizer": ["sgd", "adamw"]}
    result = tiny.search(factory, strategy=strategy, space=space, epochs=3, budget=4)
    assert len(result.history.groupby(["task.width", "task.optimizer"])) == 4
    assert result.model[0].out_features == 32
    assert tiny.valid_loss(result.model, make_task()) == pytest.approx(result.summary["best_value"])
    replayed = lrsearch.replay(result, quiet=True)
    assert tiny.same_weights(replayed.state_dict(), result.state_dict("latest"))


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (
            {"weight_decai": [1]},
            "weight_decai: AdamW has no such setting; did you mean 'weight_decay'",
        ),
        ({"model.2.prob": [1]}, "model.2.prob: Dropout has no attribute 'prob'"),
        ({"lr.bodi": [1]}, "did you mean 'body'"),
        ({"task.width": [1]}, "argument of a task factory"),
        (lambda trial, parent: {"loss.smoothing": 0.1}, "did you mean 'label_smoothing'"),
    ],
)
def test_a_bad_space_is_refused_by_name_before_training(space, message, tmp_path):
    with pytest.raises(InputError, match=message):
        greedy(grouped(), space=space, output="run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "settings",
    [
        {"gammas": range(1, 41), "beam": 40},
        {"space": dict.fromkeys(["momentum", "dampening"], (*range(40),)), "candidates": "grid"},
        {"space": {f"task.{name}": list(range(1000)) for name in ("width", "lr", "dropout")}},
    ],
)
def test_too_many_branches_are_refused_before_training(settings):
    with pytest.raises(InputError, match="branches in a round; the limit is 1,000"):
        greedy(tiny.make_task, **settings)


def test_model_dropout_reaches_every_layer_and_a_layers_own_name_only_that():
    model = nn.Module()
    model.inner = nn.Sequential(nn.Dropout(0.1), nn.AlphaDropout(0.2))
    model.inner.dropout, model.dropout = nn.Dropout(0.3), nn.Dropout(0.4)

    def reached(name):
        return [getattr(*pair) for pair in attribute_holders(model, name)]

    assert reached("model.dropout") == [0.4, 0.1, 0.2, 0.3]
    assert reached("model.inner.dropout") == [0.3]
    assert reached("model.dropout.p") == [0.4]
    del model.dropout
    model.dropout = 0.5  # as a constructor stores its argument
    assert reached("model.dropout") == [0.5, 0.1, 0.2, 0.3]


class Tunable(nn.Module):
    """A loss with settings that act at once, in some steps, past a threshold, late or never."""

    def __init__(self, counts=False):
        super().__init__()
        self.alpha, self.share, self.rare, self.cap, self.late, self.unread = 0.8, 0.8, 1, 1e6, 1, 1
        self.counts, self.steps = counts, 0

    def forward(self, scores, targets):
        self.steps += self.counts
        scores = functional.dropout(scores.clamp(max=self.cap), self.share, self.training)
        loss = functional.cross_entropy(scores, targets) + self.alpha * scores.square().mean()
        if self.training and torch.rand(()) < 0.2:
            loss = loss * self.rare
        return loss * self.late if self.steps > 1000 else loss


@pytest.mark.parametrize(
    ("name", "highest"), [("loss.alpha", 1.6), ("loss.share", 0.9999), ("momentum", 0.9999)]
)
def test_gammas_stop_under_one_only_where_more_cannot_work(name, highest):
    result = unforked(task_of(loss=Tunable()), epochs=1, space={name: {"gammas": [1, 2]}})
    assert result.history[name].max() == highest


@pytest.mark.slow
@pytest.mark.parametrize(
    "space",
    [
        {"loss.unread": [1, 2]},
        {"model.0.in_features": {"low": 1, "high": 9}},
        {"dampening": [0, 0.5]},
        {"lr.1": [1, 3]},
        lambda trial, parent: {"loss.unread": trial.suggest_float("unread", 1, 2)},
    ],
)
def test_a_key_that_training_never_reads_is_refused(space, tmp_path):
    model = network(nn.BatchNorm1d(6))
    model[0].requires_grad_(False)
    groups = [{"params": model[1:].parameters()}, {"params": model[0].parameters()}]
    task = task_of(model, torch.optim.SGD(groups, 0.1), Tunable())
    with pytest.raises(InputError, match=r"search.space.\S+: makes no difference"):
        greedy(task, space=space, output="run")
    assert not (tmp_path / "run").exists()


def test_a_key_that_acts_only_later_is_searched():
    model = network()
    space = {"loss.rare": [1, 2], "loss.cap": [1e5, 1e6], "eps": [1e-8, 1e-3]}
    tasks = [
        (task_of(model, torch.optim.RAdam(model.parameters()), Tunable()), space),
        (task_of(loss=Tunable(counts=True)), {"loss.late": [1, 2]}),
        (
            task_of(model, torch.optim.SGD(model.parameters(), 0.1)),
            {"momentum": [0, 0.9], "dampening": [0, 0.5]},
        ),
    ]
    for task, space in tasks:
        history = unforked(task, epochs=1, space=space).history
        assert all(history[name].nunique() == 2 for name in space)


def groups_at(rates, **keys):
    groups = [{"params": [torch.zeros(1)], "lr": rate} for rate in rates]
    for key, values in keys.items():
        groups = [group | {key: value} for group, value in zip(groups, values, strict=True)]
    return torch.optim.SGD(groups, lr=1)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.floats(1e-6, 1), min_size=1, max_size=4), st.sampled_from([0, 1e-8, 0.3, 1]))
def test_a_warm_up_hides_no_groups_rate(rates, start):
    optimizer = groups_at(rates)
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: start)
    assert own_rates(optimizer) == pytest.approx(rates, rel=1e-6)


@pytest.mark.parametrize("warm_up", [{}, {"warmup_t": 5}, {"warmup_t": 5, "warmup_lr_init": 1e-6}])
def test_layer_decay_is_kept(warm_up):
    from timm.scheduler import StepLRScheduler

    optimizer = groups_at([0.1, 0.1, 0.4], lr_scale=[0.25, 0.5, 1])
    scheduler = StepLRScheduler(optimizer, decay_t=100, **warm_up)
    found = own_rates(optimizer)
    scheduler.step(10)
    assert found == pytest.approx([group["lr"] for group in optimizer.param_groups])


def test_a_rate_that_was_set_after_the_scheduler_was_made_holds():
    optimizer = groups_at([0.1, 0.1, 0.1])
    torch.optim.lr_scheduler.LinearLR(optimizer, 0.5)
    optimizer.param_groups[0]["lr"] = 0
    assert own_rates(optimizer) == [0, 0.1, 0.1]
    optimizer.param_groups[1]["lr"] /= 10
    assert own_rates(optimizer) == pytest.approx([0, 0.01, 0.1])


def test_a_loss_beside_a_task_is_refused():
    with pytest.raises(InputError, match="loss would be ignored"):
        lrsearch.search(task=task_of(), loss=nn.CrossEntropyLoss(), epochs=1)
