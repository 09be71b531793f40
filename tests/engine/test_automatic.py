"""`optimizer: auto`, `space: auto` and a budget in place of `epochs`, on real small models."""

import itertools
import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import lrsearch
from lrsearch.training.optimizers.muon import Muon
from lrsearch.training.optimizers.natural_groups import natural_parts
from tests import tiny
from tests.execution.stage import workers_from

LOSS = nn.CrossEntropyLoss()


def loaders(flipped=0.0):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(480, 6, generator=generator)
    y = (x[:, 0] * x[:, 1] > 0).long()
    wrong = torch.rand(320, generator=generator) < flipped
    train = zip(x[:320].split(16), torch.where(wrong, 1 - y[:320], y[:320]).split(16), strict=True)
    return list(train), list(zip(x[320:].split(32), y[320:].split(32), strict=True))


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(6, 24), nn.ReLU(), nn.Linear(24, 24), nn.ReLU(), nn.Linear(24, 2)
    )


def search(model=None, optimizer="auto", data=None, output="run", **settings):
    objects = model or mlp(), optimizer, LOSS, *(data or loaders())
    return lrsearch.search(*objects, output=output, quiet=True, **settings)


def valid_loss(model):
    x, y = (torch.cat(part) for part in zip(*loaders()[1], strict=True))
    return functional.cross_entropy(model(x), y).item()


def same_weights(one, other):
    return all(torch.equal(one[name], other[name]) for name in one)


@pytest.fixture(scope="module")
def without_epochs(tmp_path_factory):
    """Its `patience` replaces the rule that ends a run early, which has a test of its own."""
    return search(budget="16 epochs", patience=16, output=tmp_path_factory.mktemp("open") / "run")


def test_a_budget_in_epochs_is_a_ceiling_and_ends_with_the_decay(without_epochs):
    result = without_epochs
    summary, schedule = result.summary, result.schedule
    assert summary["status"] == "finished"
    assert 8 < summary["epochs_run"] <= summary["epochs"] <= summary["cost_epochs"] <= 16
    assert valid_loss(result.model) == pytest.approx(summary["best_value"], rel=1e-4)
    assert summary["best_value"] < 0.3
    rates = [schedule.lr_at(step) for step in range(schedule.steps)]
    assert rates[0] < max(rates) / 5 and rates[-1] < max(rates) / 10


def test_the_winning_optimizer_is_returned_loaded_and_replayed():
    result = search(epochs=3)
    assert set(result.branches["optimizer.name"]) == {"muon", "adamw", "sgd"}
    kinds = {"muon": Muon, "adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}
    winner = kinds[result.summary["last_values"]["optimizer.name"]]
    task = lrsearch.Task(mlp(), "auto", LOSS, *loaders())
    for each in (result, lrsearch.load("run", task=task)):
        assert type(each.optimizer) is winner
        assert each.optimizer.state
    replayed = lrsearch.replay("run", task=task, quiet=True)
    assert same_weights(replayed.state_dict(), result.state_dict("latest"))


@pytest.mark.slow
def test_a_challenger_that_is_clearly_better_takes_over():
    """The weights have far to go, and AdamW's steps are no longer than the bound on the rate."""
    torch.manual_seed(0)
    x = torch.randn(480, 6)
    batches = list(zip(x.split(16), (x @ torch.full((6, 1), 30.0)).split(16), strict=True))
    objects = nn.Linear(6, 1), "auto", nn.MSELoss(), batches[:20], batches[20:]
    result = lrsearch.search(*objects, epochs=8, max_lr=0.05, output="run", quiet=True)
    assert type(result.optimizer) is torch.optim.SGD
    assert result.summary["best_value"] < 1


@pytest.mark.slow
@pytest.mark.parametrize("budget", ["16 epochs", "1s"])
def test_a_run_without_epochs_resumes_under_its_recorded_plan_and_replays(budget, without_epochs):
    stopped = search(budget=budget, patience=16, max_time=1e-3)
    assert stopped.summary["status"] == "interrupted"
    plan = json.loads(Path("run/run.json").read_text())["info"]
    other_weights = mlp().apply(lambda layer: getattr(layer, "reset_parameters", list)())
    result = search(other_weights, budget=budget, patience=16)
    assert json.loads(Path("run/run.json").read_text())["info"] == plan
    assert result.summary["status"] == "finished"
    assert same_weights(
        lrsearch.replay(result, quiet=True).state_dict(), result.state_dict("latest")
    )
    if "epochs" in budget:
        assert same_weights(without_epochs.state_dict(), result.state_dict())


@pytest.mark.slow
def test_it_stops_early_when_more_would_only_overfit():
    train, valid = loaders(flipped=0.1)
    result = search(data=(train[:8], valid), budget="100 epochs")
    assert "stopped improving" in result.rounds.reason.iloc[-1]
    assert result.summary["cost_epochs"] < 90
    assert result.schedule.lr_at(result.schedule.steps) < max(result.lineage.lr) / 10


def test_an_automatic_space_moves_group_rates_and_decay_but_leaves_the_caller_alone():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    result = search(model, optimizer, epochs=4, space="auto", bracket=False)
    assert result.branches["lr.head"].nunique() > 1
    assert result.branches["weight_decay"].max() > 0
    assert result.summary["cost_runs"] <= 2
    assert [group["part"] for group in result.optimizer.param_groups] == ["body", "head"]
    assert (len(optimizer.param_groups), "part" in optimizer.param_groups[0]) == (1, False)
    assert same_weights(
        lrsearch.replay(result, quiet=True).state_dict(), result.state_dict("latest")
    )
    assert lrsearch.test(result, split="valid")["valid_loss"] == result.summary["best_value"]


def test_natural_groups_go_by_depth_once_a_model_is_pretrained():
    blocks = ([nn.Linear(4, 4), nn.LayerNorm(4)] for _ in range(4))
    model = nn.Sequential(nn.Embedding(9, 4), *itertools.chain(*blocks), nn.Linear(4, 2))

    def parts(pretrained):
        return [natural_parts(model, pretrained).get(layer.weight, "body") for layer in model]

    for norm in model[2::2]:  # as a single step of training does
        nn.init.uniform_(norm.weight)
    assert parts(pretrained=False) == ["embeddings", *["body"] * 8, "head"]
    assert parts(pretrained=True) == [*["lower"] * 5, *["body"] * 4, "head"]


@pytest.mark.parametrize("optimizer", ["auto", pytest.param("muon", marks=pytest.mark.slow)])
def test_a_study_names_them_too(optimizer):
    study = {
        "data": "digits",
        "model": "mlp",
        "optimizer": optimizer,
        "search": {"budget": "3 epochs"},
    }
    result = lrsearch.run(study, output="run", quiet=True)
    assert result.summary["best_scores"]["valid_accuracy"] > 0.85
    assert type(lrsearch.load("run", trust=True).optimizer) is type(result.optimizer)
    assert optimizer == "auto" or type(result.optimizer) is Muon


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "epochs: is required, unless search.budget"),
        ({"budget": 3}, "epochs: is required, unless search.budget"),
        ({"budget": "8 epochs", "strategy": "greedy"}, "required for the strategy greedy"),
        ({"budget": "8 epochs", "envelope": "cosine"}, "needs epochs"),
        ({"budget": "2 epochs", "epochs": 4}, "less than one run of 4 epochs"),
        ({"budget": "many epochs"}, "search.budget"),
        ({"epochs": 2, "strategy": "fixed"}, "needs a strategy that searches"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(lrsearch.InputError, match=message):
        search(**settings)


@pytest.mark.parametrize("strategy", ["lookahead", pytest.param("greedy", marks=pytest.mark.slow)])
def test_a_run_that_never_beats_its_start_returns_it_and_says_so_first(strategy):
    model, (_, valid) = mlp(), loaders()
    fitting = torch.optim.Adam(model.parameters(), 0.01)
    for x, y in valid * 60:
        fitting.zero_grad()
        LOSS(model(x), y).backward()
        fitting.step()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    result = search(model, optimizer, loaders(flipped=1), epochs=3, strategy=strategy)
    assert same_weights(result.state_dict(), model.state_dict())
    assert result.summary["best_value"] == pytest.approx(valid_loss(model), rel=1e-4)
    assert (result.summary["best_epoch"], result.summary["diagnoses"][0]["name"]) == (
        0,
        "never improved",
    )
    printed = tiny.command("show", "run").out
    assert printed.index("never beat the starting weights") < printed.index("finished")
    page = result.report().read_text("utf-8")
    assert page.index("Training never beat") < page.index('class="tiles"')
    with pytest.raises(lrsearch.InputError, match="those that it started from"):
        lrsearch.replay(result, to="best")


def test_the_loss_decides_while_the_monitor_is_flat():
    model = mlp()
    flat = {"metrics": {"flat": lambda out, y: 0.5}, "monitor": "valid_flat", "direction": "max"}
    result = search(model, torch.optim.Adam(model.parameters(), 1e-3), epochs=3, **flat)
    assert valid_loss(result.model) == pytest.approx(result.history.valid_loss.min(), rel=1e-4)
    assert [each["name"] for each in result.summary["diagnoses"]] == ["flat monitor"]


def test_a_run_with_an_apply_function_can_be_tested():
    space = {"unused": {"choices": [1, 2], "apply": lambda state, value: None}}
    result = tiny.search(space=space, epochs=1)
    assert lrsearch.test(result, split="valid")["valid_loss"] == result.summary["best_value"]


def test_probes_are_long_enough_for_an_update():
    result = tiny.search(epochs=8, accumulate=4)
    probes = result.branches.query("phase == 'probe'")
    assert probes.score.nunique() == len(probes) > 2


def test_a_scheduler_gives_group_rates_to_named_groups_and_warns_of_others(without_epochs):
    schedule = without_epochs.schedule.to_dict()
    schedule["segments"][0]["values"]["lr.head"] = 3
    Path("schedule.json").write_text(json.dumps(schedule))
    found, (*body, head) = lrsearch.Schedule.from_json("schedule.json"), mlp()
    groups = [{"params": body[0].parameters()}, {"params": head.parameters(), "name": "head"}]
    rates = found.scheduler(torch.optim.SGD(groups, 0.1)).get_last_lr()
    assert rates == pytest.approx([found.lr_at(0), 3 * found.lr_at(0)])
    with pytest.warns(UserWarning, match="no parameter group has the name 'head'"):
        found.scheduler(torch.optim.SGD(head.parameters(), 0.1))


@pytest.mark.slow
def test_workers_train_each_optimizer_as_one_process_does():
    settings = {"epochs": 3, "threads": 1, "space": "auto"}
    with workers_from():
        spread = search(workers=2, output="workers", **settings)
    assert spread.history.equals(search(**settings).history)


def test_find_lr_gives_adamws_rate_for_the_automatic_optimizer():
    model, settings = mlp(), {"epochs": 8, "quiet": True}
    found = lrsearch.find_lr(model, "auto", LOSS, *loaders(), **settings)
    best = found.probes.lr[found.probes.score.idxmin()]
    assert "AdamW" in found.reason
    assert best / 10 < found.lr < best * 10
