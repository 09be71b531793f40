"""Where forking goes wrong in tools of this kind."""

import copy
import random
import threading
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import lrsearch
from tests import tiny
from tests.tiny import greedy, same_weights
from tests.training.plain import make_task, task_of


def plain_loop(task, rates):
    """What anyone would write, with a rate for each epoch."""
    model, optimizer = task.model, task.optimizer
    for rate in rates:
        optimizer.param_groups[0]["lr"] = rate
        for x, y in task.train_loader:

            def closure(x=x, y=y):
                optimizer.zero_grad()
                (loss := task.loss(model(x), y)).backward()
                return loss

            optimizer.step(closure)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "NAdam", "LBFGS"])
def test_one_gamma_gives_the_weights_of_a_plain_loop(kind):
    task = make_task(norm=True, shuffle=False)
    options = {"lr": 0.01} | ({"max_iter": 3} if kind == "LBFGS" else {})
    task = replace(task, optimizer=getattr(torch.optim, kind)(task.model.parameters(), **options))
    result = greedy(task, gammas=[1], epochs=2)
    assert same_weights(result.state_dict("latest"), plain_loop(task, [0.01] * 2).state_dict())


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_a_fork_keeps_all_optimizer_state_and_takes_the_new_rate(optimizer):
    task = make_task(lr=0.001, optimizer=optimizer, shuffle=False)
    result = greedy(task, gammas=[0.3, 3])
    rates = [entry["lr"] for entry in result.schedule]
    assert len(set(rates)) > 1
    assert same_weights(result.state_dict("latest"), plain_loop(task, rates).state_dict())
    assert (result.history.optimizer_lr == result.history.lr).all()


def test_a_gamma_scales_each_group_and_keeps_their_ratios():
    task = make_task()
    groups = [
        {"params": task.model[3].parameters()},
        {"params": task.model[0].parameters(), "lr": 0.001},
    ]
    result = greedy(replace(task, optimizer=torch.optim.SGD(groups, lr=0.01)), gammas=[2])
    assert [group["lr"] for group in result.optimizer.param_groups] == pytest.approx([0.08, 0.008])


def test_the_order_of_gammas_and_the_size_of_waves_change_no_bit():
    def run(**settings):
        return greedy(
            make_task(dropout=0.2, norm=True), ema=0.9, accumulate=5, epochs=2, **settings
        )

    gammas = [0.5, 1, 2]
    reference = run(gammas=gammas)
    assert same_weights(run(gammas=gammas[::-1]).state_dict(), reference.state_dict())
    tiny.assert_same_run(run(gammas=gammas, max_live=2), reference)


@pytest.mark.parametrize("strategy", ["greedy", "lookahead", "pbt"])
def test_the_returned_model_scores_the_best_value(strategy):
    task = make_task(norm=True, dropout=0.1)
    result = tiny.search(task, strategy=strategy, epochs=3)
    assert tiny.valid_loss(result.model, task) == pytest.approx(result.summary["best_value"])
    assert result.summary["best_value"] == result.history.valid_loss.min()
    assert result.optimizer.param_groups[0]["params"][0] is next(result.model.parameters())
    task.model.load_state_dict(torch.load(result.folder / "best.pt", weights_only=True))
    assert same_weights(task.model.state_dict(), result.model.state_dict())


class Jittered(Dataset):
    def __init__(self):
        self.x, self.y = tiny.points(64, 0)
        self.loads, self.rng = 0, np.random.default_rng()

    def __len__(self):
        return 64

    def __getitem__(self, index):
        self.loads += 1
        noise = torch.randn(8) + random.random() + np.random.rand() + self.rng.random()
        return self.x[index] + noise / 10, self.y[index]


def test_siblings_share_shuffles_augmentations_and_dropout_masks():
    data = Jittered()
    task = replace(make_task(dropout=0.5), train_loader=DataLoader(data, 8, shuffle=True))
    space = {"twin": {"choices": [0, 1, 2], "apply": lambda state, value: None}}
    history = greedy(task, gammas=[1], space=space, epochs=2).history
    assert len(history) == 6
    assert (history.groupby("round")[["train_loss", "valid_loss"]].nunique() == 1).all(axis=None)
    # Each epoch once for all siblings, a pass for the fingerprint, and a batch to try the task.
    assert data.loads == 2 * 64 + 64 + 8


def test_a_branch_that_changes_its_batch_harms_neither_siblings_nor_the_data():
    def careless(model, batch):
        return nn.functional.cross_entropy(model(batch.pop("x").mul_(2)), batch["y"])

    def careful(model, batch):
        return nn.functional.cross_entropy(model(batch["x"] * 2), batch["y"])

    data = [{"x": x, "y": y} for x, y in tiny.batches(64, 16, 0)]
    task = replace(make_task(), loss=None, train_loader=data, valid_loader=data)
    runs = (greedy(replace(task, step=step), epochs=2) for step in (careless, careful))
    tiny.assert_same_run(*runs)
    assert torch.equal(data[0]["x"], tiny.points(64, 0)[0][:16])


def squared_error(predictions, targets):
    return (predictions[:, 0] - targets).square().mean()


def test_a_diverged_branch_stops_early_and_never_wins():
    result = greedy(replace(make_task(lr=0.01), loss=squared_error), gammas=[1e9, 1])
    wild = result.history[result.history.gamma > 1]
    assert set(wild.state) == {"diverged"}
    assert result.summary["cost_epochs"] < 4.5


def test_a_loss_that_raises_on_nan_is_divergence_too():
    def strict(predictions, targets):
        mean = torch.distributions.Normal(predictions[:, 0], 1.0)
        return -mean.log_prob(targets.float()).mean()

    history = greedy(replace(make_task(lr=0.01), loss=strict), gammas=[1, 1e20], epochs=2).history
    assert list(history.state) == ["won", "diverged"] * 2


def test_when_every_branch_diverges_the_run_goes_on_lower():
    result = greedy(replace(make_task(lr=1e4), loss=squared_error))
    assert result.summary["status"] == "finished"
    assert list(result.history.state[:3]) == ["diverged"] * 3


def test_an_attached_scheduler_is_unused_and_the_search_starts_from_initial_lr(caplog):
    task = make_task()
    torch.optim.lr_scheduler.LambdaLR(task.optimizer, lambda step: step / 10)
    assert task.optimizer.param_groups[0]["lr"] == 0
    tiny.assert_same_run(greedy(task, epochs=1), greedy(make_task(), epochs=1))
    assert "scheduler on the optimizer is unused" in caplog.text


def test_a_model_that_cannot_be_deep_copied_still_forks():
    task = make_task(shuffle=False)
    with warnings.catch_warnings(action="ignore"):
        nn.utils.weight_norm(task.model[0])
    task.model.lock = threading.Lock()
    with pytest.raises((RuntimeError, TypeError)):
        copy.deepcopy(task.model)
    task = replace(task, optimizer=torch.optim.SGD(task.model.parameters(), lr=0.1))
    result = greedy(task, epochs=2)
    assert result.history.groupby("round").valid_loss.nunique().tolist() == [3] * 2
    assert tiny.valid_loss(result.model, task) == pytest.approx(result.summary["best_value"])


def test_an_optimizer_with_modes_is_validated_and_saved_in_eval_mode():
    schedulefree = pytest.importorskip("schedulefree")
    task = make_task(shuffle=False)
    optimizer = schedulefree.AdamWScheduleFree(task.model.parameters(), lr=0.01)
    result = greedy(replace(task, optimizer=optimizer), gammas=[1])
    optimizer.train()
    for x, y in [*task.train_loader] * 3:
        optimizer.zero_grad()
        task.loss(task.model(x), y).backward()
        optimizer.step()
    optimizer.eval()
    assert same_weights(result.state_dict(), task.model.state_dict())
    assert tiny.valid_loss(task.model, task) == pytest.approx(result.summary["best_value"])


def test_the_callers_objects_and_generators_are_as_they_were():
    task = make_task(dropout=0.5)
    before = copy.deepcopy(task.model.eval().state_dict())
    generators = random.getstate(), np.random.get_state()[1].copy(), torch.get_rng_state()
    objects = task.model, task.optimizer, task.loss, task.train_loader, task.valid_loader
    result = lrsearch.search(*objects, epochs=2, quiet=True)
    assert result.model is not task.model
    assert same_weights(task.model.state_dict(), before)
    assert not (task.model.training or task.optimizer.state)
    assert all(parameter.grad is None for parameter in task.model.parameters())
    assert random.getstate() == generators[0]
    assert (np.random.get_state()[1] == generators[1]).all()
    assert torch.equal(torch.get_rng_state(), generators[2])


def test_frozen_parameters_are_shared_and_left_out_of_checkpoints():
    task, seen = make_task(), set()
    task.model[0].requires_grad_(False)

    def step(model, batch):
        if model.training:
            seen.add((model[0].weight.data_ptr(), model[3].weight.data_ptr()))
        return task.loss(model(batch[0]), batch[1])

    result = greedy(replace(task, step=step), epochs=1)
    assert max(sum(frozen == other for other, _ in seen) for frozen, _ in seen) >= 3
    saved = {f.name: torch.load(f)["model"] for f in (result.folder / "checkpoints").iterdir()}
    assert "0.weight" in saved.pop("initial.pt")
    assert {name for model in saved.values() for name in model or ()} == {"3.weight", "3.bias"}
    assert same_weights(torch.load(result.folder / "best.pt"), result.model.state_dict())


def test_a_parameter_that_the_step_itself_moves_is_not_shared():
    task = make_task()
    task.model.register_parameter("teacher", nn.Parameter(torch.zeros(()), requires_grad=False))

    def step(model, batch):
        model.teacher.data += model.training
        return task.loss(model(batch[0]), batch[1])

    assert greedy(replace(task, step=step), epochs=2).state_dict("latest")["teacher"] == 2 * 12


def test_lazy_layers_start_alike_in_all_branches():
    def run():
        model = nn.Sequential(nn.LazyLinear(3))
        return greedy(task_of(model), epochs=1)

    tiny.assert_same_run(run(), run())
