import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import lrsearch
from tests.analysis import real
from tests.analysis.simulated import folded, simulate, write
from tests.tiny import command, make_task, search

DECAY = {"weight_decay": {"gammas": [0.5, 1, 2]}}


def found(result):
    return {d["name"]: d for d in result.summary["diagnoses"]}


@pytest.mark.parametrize("monitor", ["valid_loss", "valid_accuracy"])
@pytest.mark.parametrize("lr", [1e-3, 0.1])
@pytest.mark.parametrize("seed", range(2))
def test_a_healthy_default_run_gets_no_warning(seed, lr, monitor):
    assert found(simulate(seed=seed, lr=lr, monitor=monitor, speed=3, noise=0.02)) == {}


@pytest.mark.parametrize(
    ("name", "setting", "faulty", "mended"),
    [
        (
            "edge",
            "search.gammas",
            {"lr": 1e-4, "bracket": False, "gammas": [0.5, 1, 2]},
            {"lr": 0.1},
        ),
        ("unsettled", "search.budget", {"lr": 1e-4, "bracket": False}, {"lr": 0.1}),
        (
            "edge",
            "search.gammas",
            {"lr": 1, "bracket": False, "speed": 20, "gammas": [0.8, 1, 1.25]},
            {"lr": 0.03},
        ),
        ("bound", "search.max_lr", {"lr": 1e-4, "max_lr": 1e-3}, {"max_lr": 10}),
        ("bound", "search.min_lr", {"lr": 1, "min_lr": 0.5, "speed": 20}, {"min_lr": 1e-6}),
        (
            "bound",
            "search.space.lr.high",
            {"lr": 1e-4, "space": {"lr": {"gammas": [0.5, 1, 2], "high": 1e-3}}},
            {"space": None},
        ),
        ("collapse", "search.strategy", {"strategy": "greedy"}, {"strategy": "lookahead"}),
        (
            "noise",
            "search.gammas",
            {"strategy": "greedy", "gammas": [0.9, 1, 1.1], "pruner": "none", "noise": 1},
            {"noise": 1e-7},
        ),
        ("overfitting", "optimizer.weight_decay", {"overfit": 0.03}, {"overfit": 0}),
        (
            "overfitting",
            "optimizer.weight_decay",
            {"overfit": 0.03, "monitor": "valid_accuracy"},
            {"overfit": 0},
        ),
        ("improving", "epochs", {"epochs": 8, "speed": 0.03}, {"epochs": 8, "speed": 10}),
    ],
)
def test_a_fault_is_named_with_its_setting_and_goes_once_mended(name, setting, faulty, mended):
    diagnosis = found(simulate("faulty", **faulty))[name]
    assert diagnosis["setting"] == setting
    assert setting in diagnosis["advice"]
    assert name not in found(simulate("mended", **faulty | mended))


def test_a_collapse_is_not_also_told_to_widen_its_gammas():
    assert "edge" not in found(simulate(strategy="greedy"))


@pytest.mark.parametrize("seed", range(5))
def test_a_noisy_curve_is_neither_overfitting_nor_improving(seed):
    assert found(simulate(strategy="fixed", noise=0.5, speed=5, epochs=30, seed=seed)) == {}


def test_a_run_that_has_not_ended_is_not_still_improving():
    run = simulate(epochs=4, speed=0.05)._stored
    assert "improving" not in found(write(Path("cut"), run.manifest, run.rounds[:-1], "running"))


def test_another_dimension_at_its_edge_names_its_own_gammas():
    run = simulate(strategy="greedy", epochs=4, space=DECAY, start={"weight_decay": 0.01})._stored

    def doubling(round):
        def changed(outcome):
            decay = 0.01 * 2 ** (round.index - (outcome.state != "won"))
            values = outcome.branch.values | {"weight_decay": decay}
            return replace(outcome, branch=replace(outcome.branch, values=values))

        return replace(round, outcomes=tuple(map(changed, round.outcomes)), margin=1.0)

    result = write(Path("doubling"), run.manifest, [doubling(round) for round in run.rounds])
    settings = [d["setting"] for d in result.summary["diagnoses"]]
    assert "search.space.weight_decay.gammas" in settings


def test_a_run_that_was_still_improving_is_extended_by_the_command_that_it_prints():
    study = real.SMALL | {"optimizer": {"lr": 1e-3}, "search": {"strategy": "greedy", "gammas": 1}}
    result = lrsearch.run(study, output="my run", quiet=True)
    lines = command("show", "my run").out.splitlines()
    [words] = (shlex.split(line) for line in lines if line.startswith("    lrsearch extend"))
    assert command(*words[1:], "--quiet").code == 0
    longer = lrsearch.load("my run-8-epochs")
    assert longer.summary["best_value"] < result.summary["best_value"]
    assert (
        "lrsearch.extend("
        in found(search(make_task(lr=0.01), strategy="fixed", epochs=2))["improving"]["advice"]
    )


def test_folds_share_what_most_of_them_have():
    summary = folded(overfit=0.03).summary
    assert summary["diagnoses"][0]["finding"].startswith("In 3 of 3 folds, such as fold 1: ")
    assert json.loads(json.dumps(summary)) == summary


def test_a_real_network_that_learns_its_noise_by_heart_overfits():
    task = make_task(lr=0.03, width=128, optimizer="adam")
    assert "overfitting" in found(search(task, strategy="fixed", epochs=24))


@pytest.mark.parametrize("seed", range(2))
def test_a_search_on_random_labels_says_first_that_it_learned_nothing(seed):
    def coin_flips(count):
        draw = {"generator": torch.Generator().manual_seed(count + seed)}
        return [(torch.randn(32, 8, **draw), torch.randint(3, (32,), **draw)) for _ in range(count)]

    result = search(replace(make_task(), train_loader=coin_flips(12), valid_loader=coin_flips(10)))
    [diagnosis] = result.summary["diagnoses"]
    assert diagnosis["name"] in ("stalled", "never improved")
    opening = " ".join(diagnosis["finding"].split()[:4])
    closing, card = command("show", result.folder).out, result._repr_html_()
    assert closing.index(opening) < closing.index(": finished")
    assert card.index(opening) < card.index("best valid_loss")
