from dataclasses import replace

import pytest
import torch

import lrsearch
from lrsearch import InputError
from tests import tiny
from tests.tiny import greedy, make_task


def grouped():
    task = make_task(dropout=0.1)
    groups = [
        {"params": task.model[3].parameters(), "name": "head"},
        {"params": task.model[0].parameters(), "name": "body", "weight_decay": 0},
    ]
    return replace(task, optimizer=torch.optim.AdamW(groups, lr=0.01))


def group(state, index=0):
    return state.optimizer.param_groups[index]


def set_own(state, value):
    state.model.own = value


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
    result = greedy(task, gammas=[1], space=space, callbacks=[Look()], epochs=2, horizon=2)
    assert seen.count(choices[0]) == seen.count(choices[1]) == 24
    # Whatever the training loss became, validation is on the task's own.
    assert tiny.valid_loss(result.model, task) == pytest.approx(result.summary["best_value"])


def test_the_effective_batch_size_is_searched_through_accumulation():
    history = greedy(gammas=[1], space={"accumulate": [1, 4]}, epochs=1).history
    alone = greedy(gammas=[1], accumulate=4, epochs=1).history
    assert history.valid_loss[history.accumulate == 4].item() == alone.valid_loss.item()


@pytest.mark.parametrize("strategy", ["greedy", "lookahead"])
def test_width_and_optimizer_are_searched_at_the_root_through_a_factory(strategy):
    space = {"task.width": [1, 32], "task.optimizer": ["sgd", "adamw"]}
    result = tiny.search(make_task, strategy=strategy, space=space, epochs=8, budget=4)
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
        greedy(make_task, **settings)
