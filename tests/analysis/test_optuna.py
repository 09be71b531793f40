import optuna
import pytest
from optuna.trial import TrialState

from tests.analysis.simulated import simulate

SPACE = {"decay": {"low": 0, "high": 1}, "betas": [[0.9, 0.99], [0.8, 0.9]]}


def test_a_trial_stands_for_each_branch(runs):
    result = runs("every state")
    trials, branches = result.to_optuna().trials, result.branches
    assert [trial.number for trial in trials] == list(branches.branch)
    assert [trial.params["lr"] for trial in trials] == list(branches.lr)
    states = {row.state: trials[row.branch].state for row in branches.itertuples()}
    assert states == {
        "won": TrialState.COMPLETE,
        "lost": TrialState.COMPLETE,
        "pruned": TrialState.PRUNED,
        "diverged": TrialState.FAIL,
    }
    assert trials[0].distributions["lr"].high == branches.lr.max()


def test_the_best_trial_follows_the_monitor(runs):
    result = runs("by accuracy")
    assert result.to_optuna().best_value == result.summary["best_value"]


def test_an_open_round_has_no_trials(runs):
    result = runs("release")
    assert len(result.to_optuna().trials) == result.rounds.branches[:2].sum()


@pytest.mark.parametrize(
    "name",
    [
        *("optimization_history", "intermediate_values", "slice", "contour", "edf", "rank"),
        *("parallel_coordinate", "param_importances", "timeline"),
    ],
)
def test_optunas_own_plots_draw_it(name):
    study = simulate(strategy="greedy", epochs=3, space=SPACE, pruner="none").to_optuna()
    assert getattr(optuna.visualization, f"plot_{name}")(study).data
