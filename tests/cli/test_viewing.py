import http.client
import json
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.analysis.browser import chromium, visit
from tests.analysis.simulated import cut_short, folded, hostile, simulate
from tests.tiny import ROOT, command

VIEWERS = ("show", "report", "compare", "dashboard")


def test_show_has_a_line_for_each_round_then_the_summary_and_warnings():
    result = simulate(overfit=0.03)
    table, summary, warning, steps = command("show", "run").out.split("\n\n")
    for line, reason in zip(table.splitlines()[1:], result.rounds.reason, strict=True):
        assert reason in line
    assert summary.startswith("simulated: finished")
    assert warning.startswith("  ! The model overfits")
    assert "lrsearch show run --study" in steps
    assert command("show", "run", "--study").out == result.best_study


def test_show_leaves_out_the_middle_of_a_long_run():
    simulate(strategy="greedy", epochs=100)
    table = command("show", "run").out.partition("\n\n")[0].splitlines()
    assert len(table) == 42 and "60 more" in table[21] and table[-1].split()[0] == "100"


def test_show_has_a_line_for_each_fold():
    folded(epochs=2)
    lines = command("show", "folds").out.splitlines()
    assert [line.split()[0] for line in lines[:4]] == ["fold", "1", "2", "3"]


def test_show_prints_the_summary_as_json_or_a_table_as_csv():
    result = simulate(overfit=0.03)
    assert json.loads(command("show", "run", "--json").out) == result.summary
    assert command("show", "run", "--csv", "lineage").out == result.to_csv("lineage")
    assert command("show", "run", "--csv", "lineage", "--json").code == 2
    assert command("show", "run", "--study", "--json").code == 2


@pytest.mark.parametrize("viewer", ["show", "compare"])
def test_no_escape_code_reaches_the_terminal(viewer):
    printed = command(viewer, hostile().folder)
    assert "\x1b" not in printed.out and r"[red]\x1b[2J" in printed.out


@pytest.mark.skipif(sys.platform == "win32", reason="a file name cannot hold a colon there")
def test_a_narrow_terminal_cuts_no_name_and_no_command(monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    name = "[bold]:smile:-" + "long-" * 30
    simulate(name, epochs=2)
    assert f"\n{name}  lookahead  finished" in command("compare", name).out
    assert f"  lrsearch report '{name}'" in command("show", name).out


def test_report_prints_where_it_wrote():
    simulate(epochs=2, strategy="fixed")
    assert command("report", "run").out.strip() == str(Path("run/report.html"))
    assert command("report", "run", "--output", "new/place.html").code == 0
    assert Path("new/place.html").read_bytes() == Path("run/report.html").read_bytes()


def test_compare_prints_a_table_or_json_and_writes_a_page():
    simulate("searched"), simulate("slow", strategy="fixed", lr=1e-4)
    assert command("compare", "slow", "searched").out.endswith("The best valid_loss: searched\n")
    printed = command("compare", "slow", "searched", "--json", "-o", "both.html")
    assert [row["run"] for row in json.loads(printed.out)["runs"]] == ["slow", "searched"]
    assert "best valid_loss so far" in Path("both.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("viewer", VIEWERS)
def test_a_folder_that_is_no_run_or_is_newer_is_explained(viewer):
    Path("odd").mkdir()
    printed = command(viewer, "odd")
    assert printed.code == 2 and "is not a run folder" in printed.err
    Path("odd/run.json").write_text('{"format": 99}')
    printed = command(viewer, "odd")
    assert printed.code == 2 and "Upgrade lrsearch" in printed.err


def test_a_run_with_no_finished_round_is_explained():
    cut_short(simulate(), decided=0)
    assert command("show", "cut").out.startswith("No round has finished yet.")
    for viewer in ("report", "dashboard"):
        printed = command(viewer, "cut")
        assert printed.code == 2 and "no finished round yet" in printed.err


def test_missing_events_come_with_the_way_to_get_them():
    printed = command("dashboard", simulate().folder, "--tensorboard")
    assert printed.code == 2 and "tensorboard: true" in printed.err


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege there")
def test_tensorboard_is_not_led_out_of_the_folder():
    (events := simulate().folder / "tensorboard").mkdir()
    Path("private").write_text("")
    (events / "events.out.tfevents.1").symlink_to(Path("private").resolve())
    printed = command("dashboard", "run", "--tensorboard")
    assert printed.code == 2 and "leads outside" in printed.err


def test_a_port_that_is_taken_is_explained():
    pytest.importorskip("optuna_dashboard")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        printed = command("dashboard", simulate().folder, "--port", taken.getsockname()[1])
    assert printed.code == 2 and "--port" in printed.err


@contextmanager
def dashboard(folder, *flags):
    words = [sys.executable, "-m", "lrsearch", "dashboard", folder.resolve(), "--port", "0", *flags]
    with subprocess.Popen(words, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:")
            yield url
        finally:
            process.terminate()


def get(url, path, **headers):
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=30)) as connection:
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        return json.load(response) if response.status == 200 else response.status


@pytest.mark.slow
def test_optuna_dashboard_serves_each_fold_to_this_machine_only():
    pytest.importorskip("optuna_dashboard")
    result = folded(count=2, epochs=4)
    with dashboard(result.folder) as url:
        trials = get(url, "/api/studies/1")["trials"]
        assert len(trials) == result.folds[1].summary["branches"]
        assert get(url, "/api/studies", Host="other.invalid") == 403
        with chromium() as browser, visit(browser, url) as seen:
            seen.page.get_by_text("simulated fold-2").wait_for()
            assert seen.requests == []


@pytest.mark.slow
def test_tensorboard_serves_the_runs_events():
    summary = pytest.importorskip("tensorboard.summary")
    folder = simulate(epochs=2).folder
    writer = summary.Writer(str(folder / "tensorboard"))
    writer.add_scalar("valid_loss", 0.5, step=3)
    writer.close()
    with dashboard(folder, "--tensorboard") as url:
        deadline = time.monotonic() + 30
        while not get(url, "/data/plugin/scalars/tags") and time.monotonic() < deadline:
            time.sleep(0.1)
        [(_, step, value)] = get(url, "/data/plugin/scalars/scalars?run=.&tag=valid_loss")
        assert (step, value) == (3, 0.5)
        assert "projector" not in get(url, "/data/plugins_listing")
