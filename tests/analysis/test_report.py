import base64
import html
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import lrsearch
from tests.analysis import real
from tests.analysis.browser import chromium, visit
from tests.analysis.simulated import cut_short, hostile, simulate, tuned
from tests.tiny import ROOT, command, search


def body(path):
    """A page without its scripts."""
    return path.read_text(encoding="utf-8").partition("</main>")[0]


def test_the_verdict_comes_first_and_the_environment_last():
    result = simulate(overfit=0.03)
    page = body(result.report())
    parts = (
        *(
            "What won",
            "The model overfits",
            "<h2>What mattered",
            "The search tree",
            "Learning curves",
        ),
        "The schedule",
        *("Sensitivity", "Where the compute went", "The study", "The environment"),
    )
    places = [page.index(part) for part in parts]
    assert places == sorted(places)
    download = re.search(r'download="rounds.csv" href="[^,]*,([^"]*)"', page)[1]
    assert base64.b64decode(download).decode() == result.to_csv("rounds")


def figures(page, title):
    section = page.partition(f"<h2>{title}</h2>")[2].partition("</section>")[0]
    return json.loads(re.search(r'"application/json">(.*)</script>', section)[1])


def test_the_report_of_a_real_run_shows_every_dimension(runs):
    page = body(runs("spaced").report("spaced.html"))
    titles = [tree["layout"]["yaxis"]["title"]["text"] for tree in figures(page, "The search tree")]
    assert titles == ["lr", *real.SPACE]
    [effects] = figures(page, "What mattered")
    assert {row.split()[0] for row in effects["layout"]["yaxis"]["ticktext"]} == {"lr", *real.SPACE}
    assert runs("spaced").best_study in html.unescape(page)
    assert "The variants" not in page
    [variants] = figures(body(runs("widths").report("widths.html")), "The variants")
    assert [line["name"] for line in variants["data"]] == ["task.width 16 (won)", "task.width 2"]


@pytest.mark.slow
def test_a_verification_joins_the_summary_the_report_and_show():
    result = search(epochs=1)
    assert result.summary["verification"] is None
    assert "lrsearch verify" not in command("show", result.folder).out  # it needs the task again
    verdict = lrsearch.verify(result, seeds=2, quiet=True).verdict
    assert result.summary["verification"]["verdict"] == verdict
    assert json.loads(command("show", result.folder, "--json").out) == result.summary
    pages = [html.unescape(page) for page in (body(result.report()), result._repr_html_())]
    assert all(verdict in text for text in (*pages, command("show", result.folder).out))


def test_a_report_replaces_its_own_file_and_no_other():
    result = simulate(epochs=2, strategy="fixed")
    assert result.report() == result.report() == Path("run/report.html")
    Path("run/report.html").write_text("my notes")
    with pytest.raises(lrsearch.InputError, match="not written by lrsearch"):
        result.report()
    assert Path("run/report.html").read_text() == "my notes"


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege there")
def test_a_report_is_not_written_through_a_link():
    result = simulate(epochs=2, strategy="fixed")
    Path("run/report.html").symlink_to(Path("elsewhere.html").resolve())
    with pytest.raises(lrsearch.InputError, match="left alone"):
        result.report()
    assert not Path("elsewhere.html").exists()


def test_an_output_that_cannot_be_a_file_is_explained():
    result = simulate(epochs=2, strategy="fixed")
    with pytest.raises(lrsearch.InputError, match="is not a file"):
        result.report("run")
    with pytest.raises(lrsearch.InputError, match="Cannot write"):
        result.report("run/run.json/report.html")


def test_a_run_that_has_only_probed_is_reported_without_curves():
    page = body(cut_short(simulate(), decided=1).report())
    assert "Sensitivity" in page and "Learning curves" not in page


def test_a_scripts_trials_are_reported_in_steps_and_claim_no_weights():
    result = tuned()
    page, race = body(result.report()), result.branches.query("round == round.max()")
    assert "training loss" in page and "best weights" not in page and "Learning curves" not in page
    [tree] = figures(page, "The search tree")
    assert tree["layout"]["xaxis"]["title"]["text"] == "step"
    assert result.best_params["lr"] == race.query("state == 'won'").lr.item()
    assert set(result.effects.value) == set(race.query("state != 'won'").lr)
    assert (result.best_study, result.summary["diagnoses"]) == (None, [])
    comparison = lrsearch.compare(result, simulate(epochs=2))
    assert comparison.summary["best"] is None
    assert comparison.table.trial_score[0] == result.summary["best_value"]


def test_the_notebook_card_is_small_and_holds_the_verdict(runs):
    card = simulate(overfit=0.03)._repr_html_()
    assert "best valid_loss" in card and "The model overfits" in card
    assert len(card) < 10_000 and "<script" not in card
    assert "± " in runs("folds")._repr_html_()
    assert "No round has finished" in cut_short(simulate(), decided=0)._repr_html_()


def test_names_are_text_in_the_page_and_the_card(runs):
    made_up, trained = hostile(), runs("hostile")
    for page in (body(made_up.report()), made_up._repr_html_(), trained._repr_html_()):
        assert "&lt;img" in page and "<img" not in page and "\x1b" not in page


@pytest.mark.slow
def test_looking_at_a_run_imports_no_torch(runs):
    folder = runs("default").folder
    script = """
import sys, lrsearch
from lrsearch.cli import app

app(["show", sys.argv[1]], standalone_mode=False)
assert not {"pandas", "plotly", "optuna", "torch"} & sys.modules.keys()
result = lrsearch.load(sys.argv[1])
result.report(), result._repr_html_(), result.to_optuna(), lrsearch.compare(result).plot()
assert "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script, folder], cwd=ROOT, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def wait_for_figures(page, count):
    page.locator(".plot .cartesianlayer").nth(count - 1).wait_for(state="attached")
    assert page.locator(".plot").count() == count
    for plot in page.locator(".plot").all():
        assert plot.locator(".trace path").count() > 0


@pytest.mark.slow
def test_a_browser_draws_every_figure_with_no_error_and_no_request(browser, runs):
    with visit(browser, runs("folds").report("folds.html").resolve().as_uri()) as seen:
        wait_for_figures(seen.page, 7)
        curves = seen.page.locator("section", has_text="Learning curves")
        curves.locator("select").select_option("fold 2, valid_accuracy")
        assert curves.locator(".ytitle").text_content() == "valid_accuracy"
        assert seen.page.locator(".modebar-btn[data-title*='Share']").count() == 0
        with seen.page.expect_download() as download:
            seen.page.get_by_role("link", name="lineage").click()
        assert download.value.path().read_text().startswith("branch,round,")
        assert (seen.errors, seen.requests) == ([], [])


@pytest.mark.slow
def test_a_browser_shows_hostile_names_as_text_even_on_hover(browser):
    with visit(browser, hostile().report().resolve().as_uri()) as seen:
        wait_for_figures(seen.page, 6)
        tree = seen.page.locator("section", has_text="The search tree").locator(".plot")
        tree.locator(".scatterlayer .point").first.hover(force=True)
        details = tree.locator(".hovertext").text_content()
        assert details.startswith("branch ") and '<img src="x"' in details and "$x$" in details
        assert seen.page.locator("main img, .plot a").count() == 0
        assert seen.page.evaluate("window.hacked") is None
        assert (seen.errors, seen.requests) == ([], [])
