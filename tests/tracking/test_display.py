import io
import pickle
import re
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console
from rich.text import Text

from lrsearch.core.protocols import Position
from lrsearch.core.script_facts import ScriptFacts
from lrsearch.core.words import what_was_tried
from lrsearch.tracking import display
from lrsearch.tracking.display import Display
from tests.tiny import ROOT
from tests.tracking.helpers import final_state, run

ERASE_LINE, SHOW_CURSOR = "\x1b[2K", "\x1b[?25h"


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    folder = tmp_path_factory.mktemp("display") / "run"
    run(folder)
    return final_state(folder)


def opened(round, copies=1, **values):
    """`round` as it stood at its start, with its branches repeated."""
    outcomes = tuple(
        replace(o, branch=replace(o.branch, id=id, values=o.branch.values | values))
        for id, o in enumerate(round.outcomes * copies)
    )
    fresh = tuple(replace(o, state="running", steps=0, score=None) for o in outcomes)
    return replace(round, outcomes=fresh, readings=(), survivors=())


class Terminal:
    def __init__(self, state, width=80, height=24):
        self.file = io.StringIO()
        size = {"width": width, "height": height}
        self.display = Display(Console(file=self.file, force_terminal=True, _environ={}, **size))
        self.display.run_started(state.opening)

    def last_frame(self):
        frame = self.file.getvalue().rpartition(ERASE_LINE)[2]
        return [line.rstrip() for line in Text.from_ansi(frame).plain.splitlines()]


def test_a_terminal_shows_rate_loss_state_progress_and_time_left(state):
    terminal, round = Terminal(state), opened(state.rounds[0])
    for step in (3, 6):
        positions = {id: Position(step, 0.75 + id, False) for id in (0, 1)}
        terminal.display.round_moved(round, positions)
    heading, first, second, status = terminal.last_frame()
    terminal.display.run_ended(state.summary)
    assert heading.split() == ["branch", "values", "train_loss", "valid_loss", "state", "progress"]
    assert first.split()[:5] == ["0", "lr", "0.025", "0.75", "running"]
    assert second.split()[3] == "1.75" and "━" in second
    assert status.startswith("Round 1, epoch 0.5 of 3: the cost so far is 0.33 runs; about ")
    assert SHOW_CURSOR in terminal.file.getvalue()


def test_the_table_fits_a_small_terminal_and_shows_values_as_text(state):
    terminal = Terminal(state, width=80, height=10)
    round = opened(state.rounds[0], copies=20, kind="[red]a", long="x" * 90)
    for _ in range(2):
        terminal.display.round_moved(round, {})
    frame = terminal.last_frame()
    terminal.display.run_ended(state.summary)
    assert len(frame) < 10 and max(map(len, frame)) <= 80
    assert "[red]a" in frame[1] and "running" in frame[1]
    assert frame[-1].endswith("(34 more not shown)")


def test_a_rounds_line_breaks_between_words(state):
    terminal = Terminal(state, width=40)
    terminal.display.round_ended(state.rounds[0])
    lines = terminal.last_frame()
    terminal.display.run_ended(state.summary)
    assert len(lines) > 1 and max(map(len, lines)) <= 40
    whole = display.wording.round_line(state.rounds[0], state.opening.info)
    assert " ".join(lines).split() == whole.split()


def test_prints_that_are_piped_stay_on_standard_output(state, capsys):
    terminal = Terminal(state)
    print("mine")
    terminal.display.run_ended(state.summary)
    assert capsys.readouterr().out == "mine\n"


def test_a_pipe_gets_plain_lines_and_word_of_a_long_round(monkeypatch, capsys):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.setattr(display, "_PLAIN_EVERY", 0.0)
    monkeypatch.setattr("lrsearch.engine.loop.rounds._SLICE_SECONDS", 1e-9)
    run("run", quiet=False, name="[bold]mine :smile:")
    out, err = capsys.readouterr()
    assert out == "" and "\x1b" not in err and "\r" not in err
    assert err.startswith("[bold]mine :smile:: ")
    assert [f"Round {n}, epoch {n} of 3: tried lr" in err for n in (1, 2, 3)] == [True] * 3
    [by_time] = re.findall(r"epoch 1.5 of 3: the cost so far is 1.00 runs \((\S+) by time\)", err)
    assert float(by_time) > 1  # validation and bookkeeping take time, and no steps


def test_quiet_prints_nothing(capfd):
    run("run", epochs=1)
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
def test_a_notebook_ends_with_a_line_for_each_round_and_no_table(state, monkeypatch, tmp_path):
    import nbformat
    from nbclient import NotebookClient

    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    moments = [(opened(round), round) for round in state.rounds]
    Path("run.pickle").write_bytes(pickle.dumps((state, moments)))
    code = """
import logging, pathlib, pickle
from lrsearch.tracking import Display, make_console, messages_on
state, moments = pickle.loads(pathlib.Path("run.pickle").read_bytes())
with messages_on(console := make_console(), quiet=False):
    logging.getLogger("lrsearch").info("<b>x</b>")
(display := Display(console)).run_started(state.opening)
for so_far, decided in moments:
    display.round_moved(so_far, {})
    display.round_ended(decided)
display.run_ended(state.summary)
"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    frames = []

    class Client(NotebookClient):
        def process_message(self, message, cell, index):
            frames.append(message["content"].get("data", {}).get("text/plain", ""))
            return super().process_message(message, cell, index)

    Client(notebook, timeout=120, kernel_name="python3").execute()
    outputs = [output.data for output in notebook.cells[0].outputs if "data" in output]
    lines = [Text.from_ansi(output["text/plain"]).plain for output in outputs]
    assert any("progress" in frame and "running" in frame for frame in frames)
    assert [line[:8] for line in lines[-3:]] == ["Round 2,", "Round 3,", "finished"]
    assert not any("progress" in line or "object at" in line for line in lines)
    assert "&lt;b&gt;x" in outputs[0]["text/html"]


@given(st.lists(st.sampled_from([1e-4, 0.003, 0.01, 0.5, 2, 30, 700]), min_size=1, max_size=12))
def test_what_was_tried_names_the_lowest_and_highest_rate_and_no_fixed_value(rates):
    text = what_was_tried([{"lr": rate, "momentum": 0.9} for rate in rates])
    numbers = [float(word) for word in re.findall(r"[\d.]+(?:e-\d+)?", text.partition("lr")[2])]
    if len(set(rates)) > 1:
        assert (numbers[0], numbers[-1]) == (min(rates), max(rates)) and "momentum" not in text
    else:
        assert numbers == [rates[0], 0.9]


def test_a_pipe_hears_of_each_trial_of_a_script(state):
    file, info = io.StringIO(), replace(state.opening.info, script=ScriptFacts(steps=100))
    shown = Display(Console(file=file, _environ={}))
    shown.run_started(replace(state.opening, info=info))
    round = replace(opened(state.rounds[0]), phase="probe")
    for outcome in round.outcomes:
        for _ in range(2):
            shown.round_moved(replace(round, outcomes=(outcome,)), {})
    expected = [f"Round 1, trials of 12 steps: trying lr {rate}" for rate in (0.025, 0.05)]
    assert file.getvalue().splitlines() == expected
