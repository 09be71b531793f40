import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lrsearch
from lrsearch.config import yaml
from lrsearch.core.words import listed
from lrsearch.task import PreparedTask
from tests.analysis import real
from tests.analysis.simulated import HOSTILE
from tests.tiny import ROOT, command, greedy, make_task, same_weights, search


def paste(result, file="best.yaml"):
    """Save what `show --study` prints, and run that."""
    Path(file).write_text(command("show", result.folder, "--study").out, "utf-8")
    printed = command("run", file, "--output", "pasted", "--quiet")
    assert printed.code == 0, printed.err
    return lrsearch.load("pasted")


def paste_call(result, **names):
    exec(result.best_study, names := names | {"lrsearch": lrsearch})
    return names["result"]


def assert_trains_the_same(again, result):
    assert same_weights(again.state_dict(), result.state_dict())
    assert again.best_params == result.best_params | result.summary["never_varied"]
    assert set(again.rounds.branches) == {1}


def five(task):
    return {name: getattr(task, name) for name in ("model", "optimizer", "loss")} | {
        "train_loader": task.train_loader,
        "valid_loader": task.valid_loader,
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", ["default", "spaced", "ranges", "optimizers", "variants"])
def test_the_printed_study_trains_the_same_weights(runs, name):
    result = runs(name)
    again = paste(result)
    assert_trains_the_same(again, result)
    for key in ("test", "best_step"):
        assert again.summary[key] == pytest.approx(result.summary[key])


@pytest.mark.slow
def test_the_study_of_a_variant_is_written_with_that_variant(runs):
    result = runs("variants")
    study = yaml.Document(result.best_study, "best.yaml").data
    assert study["model"]["hidden"] == result.best_params["model.hidden"]
    assert study["data"]["batch_size"] == result.best_params["data.batch_size"]


def test_a_default_that_overrode_the_tasks_own_setting_stays_in_the_call():
    task = PreparedTask(**vars(make_task()), settings={"accumulate": 3, "patience": 9})
    result = search(task, epochs=1, accumulate=1, strategy="greedy")
    assert_trains_the_same(paste_call(result, task=task), result)


def test_the_values_are_those_in_the_returned_optimizer_and_model(runs):
    result = lrsearch.load(runs("spaced").folder, trust=True)
    params, [group, *_] = result.best_params, result.optimizer.param_groups
    assert params.keys() == {"lr", *real.SPACE}
    assert (params["weight_decay"], tuple(params["betas"])) == (
        group["weight_decay"],
        group["betas"],
    )
    [dropout] = (m.p for m in result.model.modules() if isinstance(m, torch.nn.Dropout))
    assert params["model.dropout"] == dropout
    assert json.loads(command("show", result.folder, "--json").out)["best_params"] == params
    params["betas"].clear()
    assert result.best_params["betas"]


def test_a_value_that_moved_has_its_path_up_to_the_best_weights():
    rates = [[0.001], [0.001], [0.02], [50.0]]
    result = search(strategy="greedy", epochs=4, planned_lrs=rates)
    assert result.best_params == {"lr": 0.02} and result.summary["last_values"] == {"lr": 50}
    assert result.summary["best_params_path"] == {
        "lr": [
            {"start_epoch": 0, "end_epoch": 2, "value": 0.001},
            {"start_epoch": 2, "end_epoch": 3, "value": 0.02},
        ]
    }
    assert_headlines_agree(result, "round 3; later rounds went on with other values")
    assert "lr 0.001, then 0.02 from epoch 2" in command("show", result.folder).out
    assert_trains_the_same(paste_call(result, **five(make_task())), result)


def assert_headlines_agree(result, origin):
    """They give the values of the weights, say where those are from, and omit the last winner's."""
    last = listed(result.summary["last_values"])
    summary = command("show", result.folder).out.partition(": finished")[2]
    for text in (summary, result._repr_html_()):  # the report opens with that card
        assert listed(result.best_params) in text and origin in text
        assert not re.search(rf"(with|values) +{re.escape(last)}\b(?!\.\d)", text)
    compared = command("compare", result.folder).out
    assert "last_lr" not in compared
    assert lrsearch.compare(result).summary["runs"][0].get("best_lr") == result.best_params.get(
        "lr"
    )


def test_the_best_weights_of_a_branch_that_lost():
    def the_worst(standings, context):
        return max(standings, key=lambda standing: standing.score)

    result = search(strategy="greedy", epochs=1, gammas=[0.01, 1], selector=the_worst)
    assert result.best_params == {"lr": 0.05}
    assert_headlines_agree(result, "which lost round 1")
    assert_trains_the_same(paste_call(result, **five(make_task())), result)


def test_the_best_weights_of_a_probe():
    result = search(epochs=2, bracket={"length": 1, "start": 1e-4}, gammas=[1], budget=6)
    probes = result.branches.query("phase == 'probe'")
    assert result.best_params == {"lr": probes.lr[probes.score.idxmin()]}
    assert_headlines_agree(result, "a probe of 12 steps")
    assert_trains_the_same(paste_call(result, **five(make_task())), result)


def test_the_starting_weights_trained_with_nothing():
    result = search(strategy="greedy", epochs=1, planned_lrs=[[30.0]])
    assert (result.best_params, result.summary["best_params_path"]) == ({}, {})
    assert result.best_study is None
    assert_headlines_agree(result, "no training has beaten it")
    printed = command("show", result.folder, "--study")
    assert printed.code == 2 and "no trained weights" in printed.err


@pytest.mark.slow
def test_folds_give_the_values_of_the_weights_that_they_return(runs):
    result = runs("folds")
    assert result.best_params == result.summary["best_params"] == result.folds[0].best_params
    assert list(result.fold_scores.best_lr) == [fold.best_params["lr"] for fold in result.folds]
    assert "in fold 1" in command("show", result.folder).out
    assert_trains_the_same(paste(result), result)


@pytest.mark.slow
@pytest.mark.parametrize("epochs", [5, 9])
def test_the_study_of_an_extended_run(runs, epochs):
    longer = lrsearch.extend(runs("default"), epochs=epochs, output="longer", quiet=True)
    assert_trains_the_same(paste(longer), longer)


def test_an_unfinished_run_of_the_first_release(runs):
    result = runs("release")
    assert result.best_params == {"lr": 0.0338, "momentum": 0.9}
    assert "not decided yet" in (shown := command("show", result.folder).out) and "--study" in shown
    shutil.copy(ROOT / "tests/compatibility/format-1/line.py", ".")
    again = paste(result)
    assert again.summary["best_value"] == pytest.approx(result.summary["best_value"], rel=1e-3)


def test_the_call_for_a_factory_makes_the_variant_that_won(runs):
    result = runs("widths")
    assert result.best_params["task.width"] == result.state_dict()["0.bias"].numel() == 16
    assert_trains_the_same(paste_call(result, task=make_task), result)


def test_the_call_names_each_object_that_the_folder_cannot_hold():
    def one_cycle(optimizer, total):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=total)

    def set_eps(state, value):
        state.optimizer.param_groups[0]["eps"] = value

    objects = {
        "envelope": {"scheduler": one_cycle},
        "space": {"fuzz": {"choices": [1e-3, 1e-2], "apply": set_eps}},
        "metrics": {"one": lambda output, target: 1.0},
    }
    study = real.SMALL | {"epochs": 2, "optimizer": {"lr": 0.003}}
    result = lrsearch.run(study, strategy="greedy", quiet=True, **objects)
    assert len(result.best_study) < 1000
    again = paste_call(result, **objects)
    assert_trains_the_same(again, result)
    assert "valid_one" in again.history


def test_names_stay_text_in_the_call(runs):
    result, objects = runs("hostile"), real.CALLS["hostile"]
    assert all(line.isprintable() for line in result.best_study.splitlines())
    again = paste_call(result, **five(make_task()), **objects)
    assert_trains_the_same(again, result)
    assert again.summary["name"] == f"{HOSTILE}-best"


def test_a_study_that_this_version_cannot_run_is_not_offered(runs):
    manifest = Path(shutil.copytree(runs("default").folder, "odd"), "run.json")
    manifest.write_text(manifest.read_text().replace('"mlp"', '"unheard of"'))
    assert lrsearch.load("odd").best_study is None
    assert command("show", "odd").code == 0


TRICKY = st.sampled_from([HOSTILE, "a:\xa0b", "x\n```\ny", "1e3", "no", "#", "Größe", "C:\\d", ""])
LEAVES = st.one_of(st.text(), TRICKY, st.floats(allow_nan=False), st.integers(), st.none())


@pytest.mark.slow
@settings(max_examples=20)
@given(
    st.recursive(LEAVES, lambda part: st.lists(part) | st.dictionaries(TRICKY, part), max_leaves=6)
)
def test_any_value_is_one_printable_line_that_reads_back(value):
    line = yaml.dump_inline(value)
    assert line.isprintable()
    assert yaml.Document(f"key: {line}\n", "pasted").data == {"key": value}


def test_a_value_that_was_never_varied_is_not_given_as_found():
    result = greedy(epochs=1, gammas=[1, 2], space={"momentum": [0.5], "weight_decay": [0, 0.1]})
    assert result.best_params.keys() == {"lr", "weight_decay"}
    assert result.summary["never_varied"] == {"momentum": result.history.momentum.unique().item()}
    assert "never varied, so they are as given: momentum" in command("show", result.folder).out
