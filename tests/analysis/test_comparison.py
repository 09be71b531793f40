import shutil
from dataclasses import replace

import pytest

import lrsearch
from lrsearch.analysis.figures.several_runs import best_so_far
from tests.analysis.simulated import HOSTILE, cut_short, simulate
from tests.tiny import batches, command, greedy, make_task


@pytest.mark.parametrize("name", ["spaced", "by accuracy"])
def test_the_best_so_far_only_improves_and_ends_at_the_summary(runs, name):
    result = runs(name)
    costs, values = zip(*best_so_far(result._stored), strict=True)
    assert list(costs) == sorted(costs)
    assert list(values) == sorted(values, reverse=result.summary["direction"] == "min")
    assert (costs[-1], values[-1]) == (result.summary["cost_epochs"], result.summary["best_value"])


def test_a_score_is_known_only_once_its_siblings_are_paid_for():
    assert best_so_far(simulate(strategy="greedy")._stored)[0][0] == 3


@pytest.mark.parametrize("monitor", ["valid_loss", "valid_accuracy"])
def test_folders_and_results_are_compared(monitor):
    simulate("slow", strategy="fixed", lr=1e-4, monitor=monitor)
    comparison = lrsearch.compare("slow", simulate("searched", monitor=monitor))
    assert comparison.table.run.tolist() == ["slow", "searched"]
    assert comparison.summary["best"] == "searched"
    lines = [trace for trace in comparison.plot().data if trace.showlegend]
    assert [line.name for line in lines] == ["slow", "searched"]
    assert lines[0].line.dash != lines[1].line.dash


def test_labels_are_given_or_else_kept_apart():
    one, two = simulate("a/run", epochs=2), simulate("b/run", epochs=2)
    assert list(lrsearch.compare([one, two, two]).table.run) == ["a/run", "b/run", "b/run (2)"]
    named = lrsearch.compare({"mine": one, HOSTILE: two})
    assert list(named.table.run) == ["mine", HOSTILE]
    assert "<img" not in named._repr_html_()


def test_each_fold_is_a_run(runs):
    shutil.copytree(runs("folds").folder, "folds")
    assert lrsearch.compare("folds").table.run.tolist() == ["folds/fold-1", "folds/fold-2"]


def test_a_run_with_no_score_yet_is_listed_and_is_not_the_best():
    done = simulate()
    comparison = lrsearch.compare(cut_short(done, decided=0), done)
    assert comparison.summary["best"] == "run"
    assert "interrupted" in comparison.report("both.html").read_text(encoding="utf-8")


def test_a_replay_on_all_the_data_is_listed_and_claims_no_validation_score(runs):
    final = lrsearch.replay(runs("default"), all_data=True, output="final", quiet=True)
    comparison = lrsearch.compare({"final": final, "search": runs("default")})
    assert (comparison.summary["monitor"], comparison.summary["best"]) == ("valid_loss", "search")
    assert comparison.table.best_value.isna().tolist() == [True, False]
    assert comparison.table.test_loss.notna().all()
    assert comparison.plot().layout.yaxis.title.text == "best valid_loss so far"
    report = final.report().read_text("utf-8").partition("<h2>")[0]
    for text in (command("show", "final").out, final._repr_html_(), report):
        assert "no validation score" in text and "valid_loss" not in text


def test_only_runs_that_share_their_validation_data_are_ranked():
    def run(name, size, seed):
        task = replace(make_task(), valid_loader=batches(32, size, seed))
        return greedy(task, epochs=1, gammas=[1], output=name)

    first, rebatched, other = run("first", 16, 1), run("rebatched", 8, 1), run("other", 16, 2)
    assert lrsearch.compare(first, rebatched).summary["best"] in ("first", "rebatched")
    assert lrsearch.compare(first, other).summary["best"] is None
    assert "first and other were validated on different" in command("compare", "first", "other").out


def test_what_cannot_be_compared_is_refused():
    with pytest.raises(lrsearch.InputError, match=r"monitors valid_loss .* valid_accuracy"):
        lrsearch.compare(simulate("a"), simulate("b", monitor="valid_accuracy"))
    with pytest.raises(lrsearch.InputError, match="at least one run"):
        lrsearch.compare()


@pytest.mark.slow
def test_the_test_scores_of_a_real_run_keep_their_names_everywhere(runs):
    result = lrsearch.load(shutil.copytree(runs("folds").folder, "real"))
    expected = [lrsearch.test(fold)["test_loss"] for fold in result.folds]
    comparison = lrsearch.compare(result)
    for table in (comparison.table, result.fold_scores):
        assert table.test_loss.tolist() == pytest.approx(expected)
    pages = [result.folds[0], result, comparison]
    texts = [page._repr_html_() for page in pages]
    for text in [*texts, command("compare", "real").out, command("show", "real").out]:
        assert "test_loss" in text and "test_test" not in text
