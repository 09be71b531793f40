import optuna
import pytest

from lrsearch import InputError
from tests.controller.quadratic import scripted, states

GAMMAS = [0.6, 0.7, 0.8, 0.9, 1, 1.1, 1.2, 1.3, 50]


def with_a_hopeless_sibling(branch, step):
    return 10 + step if branch.gamma == 50 else branch.gamma - step / 1000


class Everything(optuna.pruners.BasePruner):
    def prune(self, study, trial):
        return True


@pytest.mark.parametrize(
    "pruner",
    [
        "auto",
        "median",
        "percentile",
        "successive_halving",
        "hyperband",
        {"name": "threshold", "upper": 5},
        "patient",
        "wilcoxon",
        optuna.pruners.MedianPruner(),
        optuna.pruners.SuccessiveHalvingPruner(),
    ],
    ids=lambda pruner: pruner if isinstance(pruner, str) else type(pruner).__name__,
)
def test_each_pruner_prunes_a_hopeless_sibling_and_saves_its_steps(pruner):
    rounds, trainer = scripted(with_a_hopeless_sibling, gammas=GAMMAS, pruner=pruner)
    for round in rounds:
        assert round.outcomes[-1].state == "pruned"
        assert round.outcomes[-1].steps <= 10
        assert round.winner.branch.gamma == 0.6
    assert trainer.steps == sum(round.steps for round in rounds) < 4 * 9 * 20


def test_halving_keeps_half_at_each_rung():
    rounds, _ = scripted(with_a_hopeless_sibling, gammas=GAMMAS[:8], pruner="successive_halving")
    assert [outcome.steps for outcome in rounds[0].outcomes] == [20, 20, 10, 10, 5, 5, 5, 5]


@pytest.mark.parametrize(("pruner", "count"), [("none", 9), ("auto", 4)])
def test_nothing_is_pruned_when_off_or_by_default_under_five_branches(pruner, count):
    rounds, trainer = scripted(with_a_hopeless_sibling, gammas=GAMMAS[-count:], pruner=pruner)
    assert "pruned" not in states(rounds[0])
    assert trainer.steps == 4 * count * 20


def test_a_round_never_loses_all_its_branches():
    rounds, _ = scripted(with_a_hopeless_sibling, gammas=GAMMAS, pruner=Everything())
    assert states(rounds[0]) == ["won"] + ["pruned"] * 8


def test_children_are_compared_with_siblings_not_ancestors():
    rounds, _ = scripted(lambda _, step: step, gammas=GAMMAS, pruner="median")
    assert all("pruned" not in states(round) for round in rounds)


def test_a_pruner_that_lacks_its_arguments_is_refused():
    with pytest.raises(InputError, match=r"search\.pruner: Either lower or upper"):
        scripted(with_a_hopeless_sibling, pruner="threshold")
