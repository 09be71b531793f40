import html
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import lrsearch
from lrsearch.analysis.figures import cost, curves, schedules, sensitivity, style, tree
from lrsearch.core.words import printable
from tests.analysis.simulated import cut_short, hostile, simulate

FIGURES = ("tree", "curves", "schedule", "sensitivity", "cost")


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    """It has probes, and branches that won, lost, were pruned and diverged."""
    return simulate(tmp_path_factory.mktemp("run"), gammas=[0.1, 0.5, 1, 2, 1e9], budget=4)


def test_each_branch_of_the_tree_starts_where_its_parent_ended(result):
    data = tree.compute(result._stored)
    edges = {edge.branch: edge for edge in data.edges}
    assert len(edges) + len(data.probes) == len(result.branches)
    for row in result.branches.dropna(subset="parent").itertuples():
        edge, parent = edges[row.branch], edges[row.parent]
        assert (edge.start, edge.height_at(edge.start)) == (parent.end, parent.lr)
        assert (edge.end, edge.height_at(edge.end)) == (row.end_epoch, row.lr)
    assert [t.branch for t in data.edges if t.state == style.WINNING] == list(result.lineage.branch)
    assert data.best[0] == result.summary["best_branch"]


def test_the_first_fork_fans_out_from_its_branch_of_gamma_one(result):
    first = result.branches.query("round == 2")
    roots = [edge.parent_lr for edge in tree.compute(result._stored).edges if edge.start == 0]
    assert roots == pytest.approx([first.query("gamma == 1").lr.item()] * len(first))


def test_the_tree_tells_states_apart_without_colour(result):
    figure = result.plot.tree()
    symbols = {t.name: t.marker.symbol for t in figure.data if t.mode == "markers"}
    assert {"lost", "pruned", "diverged", style.WINNING} <= symbols.keys()
    assert len({symbols[state] for state in ("lost", "pruned", "diverged")}) == 3
    widths = {t.legendgroup: t.line.width for t in figure.data if t.mode == "lines"}
    assert widths[style.WINNING] > 2 * widths["lost"]
    assert figure.layout.yaxis.type == "log"


def test_a_rate_far_out_is_in_view_and_its_details_are_true(result):
    figure = result.plot.tree()
    tips = next(t for t in figure.data if t.name == "diverged" and t.xaxis != "x2")
    assert max(tips.y) < 10 ** figure.layout.yaxis.range[1] < 1e4
    assert "gamma 1e+09" in tips.hovertext[0]


def test_the_winning_lineage_may_pass_through_a_branch_that_lost():
    result = simulate(strategy="pbt", noise=0.3)
    assert "lost" in set(result.lineage.state)
    leading = [t.branch for t in tree.compute(result._stored).edges if t.state == style.WINNING]
    assert leading == list(result.lineage.branch)


@pytest.mark.parametrize("column", ["valid_loss", "valid_accuracy", "train_loss"])
def test_the_winners_curve_is_the_historys(result, column):
    data = curves.compute(result._stored, column)
    rows = result.history.query("lineage").dropna(subset=column)
    assert data.winner == list(zip(rows.step / 20, rows[column], strict=True))
    assert data.siblings and not data.siblings.keys() & set(rows.branch)


def test_a_metric_goes_by_its_short_name_and_a_wrong_one_is_explained(result):
    assert result.plot.curves("accuracy").layout.yaxis.title.text == "valid_accuracy"
    with pytest.raises(lrsearch.InputError, match="did you mean 'valid_accuracy'"):
        result.plot.curves("valid_acuracy")


def test_the_drawn_rate_is_the_schedules(result):
    rates = schedules.compute(result._stored).optimizer_lr
    assert [rate for _, rate in rates] == [result.schedule.lr_at(step) for step in range(320)]


def test_every_dimension_has_a_panel_that_suits_its_values():
    space = {"decay": {"low": 0, "high": 1}, "betas": [[0.9, 0.99], [0.8, 0.9]], "mode": ["a", "b"]}
    axes = simulate(epochs=4, strategy="greedy", space=space).plot.schedule().select_yaxes()
    kinds = {axis.title.text: axis.type for axis in axes}
    assert kinds.keys() == {"lr", *space}
    assert (kinds["decay"], kinds["betas"], kinds["mode"]) == ("linear", "category", "category")


def test_sensitivity_has_the_bracket_and_each_fork(result):
    bracket, *forks = sensitivity.compute(result._stored)
    assert bracket.untrained == pytest.approx(2.3, abs=0.01)
    assert [panel.round.index for panel in forks] == [3, 4, 5]
    for panel in forks:
        rows = result.branches.query(f"round == {panel.round.index} and state in ['won', 'lost']")
        assert [(d.branch.lr, d.score) for d in panel.finished] == sorted(
            zip(rows.lr, rows.score, strict=True)
        )


def test_of_many_rounds_the_first_and_last_are_shown_and_any_can_be_asked_for():
    result = simulate(strategy="greedy", epochs=40)
    shown = [panel.round.index for panel in sensitivity.compute(result._stored)]
    assert (len(shown), shown[0], shown[-1]) == (12, 1, 40)
    assert result.plot.sensitivity([17]).layout.annotations[0].text == "round 17, to epoch 17"
    with pytest.raises(lrsearch.InputError, match="rounds 1 to 40"):
        result.plot.sensitivity([0])


def test_a_fixed_run_has_no_sensitivity():
    with pytest.raises(lrsearch.InputError, match="no probes and no fork"):
        simulate(strategy="fixed").plot.sensitivity()


def test_what_pruning_saved_is_what_it_costs_to_go_without():
    study = {"strategy": "greedy", "epochs": 3, "gammas": [0.1, 0.3, 1, 2, 3]}
    pruned, whole = simulate("a", pruner="median", **study), simulate("b", pruner="none", **study)
    data = cost.compute(pruned._stored)
    assert sum(data.spent.values()) == pruned.summary["cost_epochs"]
    assert data.spent[style.WINNING] == 3
    saved = whole.summary["cost_epochs"] - pruned.summary["cost_epochs"]
    assert data.saved == {"pruned": saved} and saved > 0


@pytest.mark.parametrize("decided", [1, 2])
def test_a_run_in_mid_round_is_drawn(result, decided):
    plot = cut_short(result, decided).plot
    assert "running" in [trace.name for trace in plot.tree().data]
    assert all(getattr(plot, name)().layout.height for name in FIGURES)


def test_a_run_with_no_finished_round_says_so(result):
    with pytest.raises(lrsearch.InputError, match="no finished round yet"):
        cut_short(result, decided=0).plot.tree()


@pytest.mark.parametrize("name", FIGURES)
def test_names_are_never_markup_in_a_figure(name):
    text = json.dumps(json.loads(getattr(hostile().plot, name)().to_json()))
    assert not [bit for bit in ("<img", "<a ", "</script", "$x$", "\\u001b") if bit in text]


@given(st.text())
def test_a_label_reads_as_its_text(text):
    assert not set("<>$") & set(style.label(text))
    assert html.unescape(style.label(text)) == printable(text)
