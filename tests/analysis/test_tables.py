import csv
import io
import json
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lrsearch
from lrsearch.core.words import printable
from tests.analysis.simulated import hostile, simulate, write
from tests.tiny import search


@settings(max_examples=10)
@given(
    strategy=st.sampled_from(["lookahead", "greedy", "pbt", "fixed"]),
    epochs=st.integers(1, 8),
    lr=st.sampled_from([1e-4, 0.1, 1.5]),
    beam=st.integers(1, 2),
)
def test_the_tables_agree_with_each_other(strategy, epochs, lr, beam):
    with tempfile.TemporaryDirectory() as folder:
        result = simulate(folder, strategy=strategy, epochs=epochs, lr=lr, beam=beam, noise=0.05)
    assert_the_tables_agree(result, epochs)


@pytest.mark.parametrize("name", ["default", "spaced", "optimizers", "widths", "every state"])
def test_the_tables_of_a_real_run_agree_with_each_other(runs, name):
    assert_the_tables_agree(runs(name), runs(name).summary["epochs_run"])


def assert_the_tables_agree(result, epochs):
    branches, rounds, lineage = result.branches, result.rounds, result.lineage
    assert len(branches) == rounds.branches.sum() == result.summary["branches"]
    assert branches.cost_epochs.sum() == pytest.approx(result.summary["cost_epochs"])
    assert rounds.cost_epochs.sum() == pytest.approx(result.summary["cost_epochs"])
    assert rounds.winner.tolist() == branches.query("state == 'won'").branch.tolist()
    assert lineage.parent.tolist()[1:] == lineage.branch.tolist()[:-1]
    assert lineage.cost_epochs.sum() == pytest.approx(epochs)
    assert lineage.lr.tolist() == [entry["lr"] for entry in result.schedule]
    assert set(lineage.branch) == set(result.history.query("lineage").branch)


def test_a_real_run_with_another_dimension_has_a_column_for_it():
    result = search(strategy="greedy", epochs=2, space={"momentum": [0.5, 0.9]})
    assert set(result.branches.momentum) == {0.5, 0.9}
    assert result.rounds.momentum.tolist() == result.lineage.momentum.tolist()
    assert result.rounds.reason.str.contains("the best valid_loss").all()


def test_a_dimension_does_not_take_the_place_of_a_column():
    result = simulate(epochs=2, strategy="greedy", space={"gamma": ["a", "b"]})
    assert set(result.branches.value_gamma) == {"a", "b"}
    assert set(result.branches.gamma) == {0.5, 1, 2}


def test_an_open_round_has_no_winner_and_is_not_in_the_lineage(runs):
    result = runs("release")
    assert result.rounds.winner.isna().tolist() == [False, False, True]
    assert result.lineage["round"].tolist() == [2]
    assert set(result.branches.query("round == 3").state) == {"running", "pruned"}


def test_before_any_round_the_tables_are_empty_but_have_their_columns():
    result = write(Path("new"), simulate()._stored.manifest, [], "interrupted")
    for table in (result.history, result.branches, result.rounds, result.lineage):
        assert table.empty and "lr" in table
    assert result.to_csv("rounds").startswith("round,phase,")


def test_folds_are_stacked_and_scored(runs):
    result = runs("folds")
    for table in (result.history, result.branches, result.rounds, result.lineage, result.effects):
        assert set(table.fold) == {1, 2}
    assert result.fold_scores.best_value.mean() == pytest.approx(result.summary["best_value"])
    assert result.folds[0].fold_scores.empty


@pytest.mark.parametrize("table", ["history", "branches", "rounds", "lineage", "effects"])
def test_no_cell_of_a_csv_is_a_formula(runs, table):
    text = runs("hostile").to_csv(table) + hostile().to_csv(table)
    cells = [cell for row in csv.reader(io.StringIO(text)) for cell in row]
    assert any(cell.startswith("'=1+1") for cell in cells)
    assert not [cell for cell in cells if cell.startswith(("=", "@")) or "\x1b" in cell]


def test_an_unknown_table_is_refused_with_the_nearest_name():
    with pytest.raises(lrsearch.InputError, match="did you mean 'rounds'"):
        simulate().to_csv("round")


@given(st.text())
def test_printable_text_has_no_control_characters_and_stays_as_it_is(text):
    shown = printable(text)
    assert not [c for c in shown if ord(c) < 32 or 127 <= ord(c) < 160]
    assert printable(shown) == shown


@pytest.mark.parametrize(
    ("change", "fault"),
    [({"survivors": (999,)}, "a branch that it does not have"), ({"index": 7}, "out of order")],
)
def test_records_that_contradict_each_other_are_refused(change, fault):
    run = simulate()._stored
    with pytest.raises(lrsearch.InputError, match=fault):
        write(Path("odd"), run.manifest, [replace(run.rounds[0], **change)])


def test_a_run_of_no_steps_is_refused():
    path = simulate().folder / "run.json"
    manifest = json.loads(path.read_text())
    manifest["info"]["clock"]["steps_per_epoch"] = 0
    path.write_text(json.dumps(manifest))
    with pytest.raises(lrsearch.InputError, match="has no steps"):
        lrsearch.load(path.parent)
