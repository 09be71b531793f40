import bisect
import html
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import lrsearch
from lrsearch.analysis.figures import cost, curves, schedules, sensitivity, style, tree, variants
from lrsearch.core.words import printable
from tests.analysis import real
from tests.analysis.simulated import HOSTILE, cut_short, hostile, simulate
from tests.tiny import make_task, valid_loss

FIGURES = ("tree", "curves", "schedule", "sensitivity", "cost", "effects")


@pytest.fixture(scope="module")
def result(runs):
    """It has probes, and branches that won, lost, were pruned and diverged."""
    return runs("every state")


@pytest.mark.parametrize(
    ("name", "dimension"),
    [("every state", "lr"), ("spaced", "model.dropout"), ("release", "momentum")],
)
def test_each_branch_of_the_tree_starts_where_its_parent_ended(runs, name, dimension):
    result = runs(name)
    data = tree.compute(result._stored, dimension)
    edges = {edge.branch: edge for edge in data.edges}
    assert len(edges) + len(data.probes) == len(result.branches)
    for _, row in result.branches.dropna(subset="parent").iterrows():
        edge, parent = edges[row.branch], edges[row.parent]
        assert (edge.start, edge.height_at(edge.start)) == (parent.end, parent.height)
        assert (edge.end, edge.height_at(edge.end)) == (row.end_epoch, row[dimension])
    assert [t.branch for t in data.edges if t.state == style.WINNING] == list(result.lineage.branch)
    assert data.best[0] == result.summary["best_branch"]


@pytest.mark.parametrize(
    ("name", "dimension"), [("spaced", "betas"), ("optimizers", "optimizer.name")]
)
def test_words_and_lists_each_get_a_row_of_the_tree(runs, name, dimension):
    result = runs(name)
    axis, values = result.plot.tree(dimension).layout.yaxis, result.branches[dimension]
    rows = dict(zip(axis.tickvals, axis.ticktext, strict=True))
    edges = tree.compute(result._stored, dimension).edges
    assert [rows[edge.height] for edge in edges] == [str(values[edge.branch]) for edge in edges]
    assert axis.title.text == dimension and len(rows) > 1


def test_a_dimension_that_was_not_searched_is_explained(runs):
    with pytest.raises(lrsearch.InputError, match="did you mean 'weight_decay'"):
        runs("spaced").plot.tree("weightdecay")


def test_the_first_fork_fans_out_from_its_branch_of_gamma_one(result):
    first = result.branches.query("round == 2")
    roots = [edge.parent_height for edge in tree.compute(result._stored).edges if edge.start == 0]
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
    assert "gamma 1e+30" in tips.hovertext[0]


def test_the_winning_lineage_may_pass_through_a_branch_that_lost():
    result = simulate(strategy="pbt", noise=0.3)
    assert "lost" in set(result.lineage.state)
    leading = [t.branch for t in tree.compute(result._stored).edges if t.state == style.WINNING]
    assert leading == list(result.lineage.branch)


@pytest.mark.parametrize("column", ["valid_loss", "valid_accuracy", "train_loss"])
def test_the_winners_curve_is_the_historys(result, column):
    data = curves.compute(result._stored, column)
    rows = result.history.query("lineage").dropna(subset=column)
    assert data.winner == list(zip(rows.step / 12, rows[column], strict=True))
    assert data.siblings and not data.siblings.keys() & set(rows.branch)


def test_a_metric_goes_by_its_short_name_and_a_wrong_one_is_explained(result):
    assert result.plot.curves("accuracy").layout.yaxis.title.text == "valid_accuracy"
    with pytest.raises(lrsearch.InputError, match="did you mean 'valid_accuracy'"):
        result.plot.curves("valid_acuracy")


def test_the_drawn_rate_is_the_schedules(result):
    rates = schedules.compute(result._stored).optimizer_lr
    assert [rate for _, rate in rates] == [result.schedule.lr_at(step) for step in range(96)]


def test_every_dimension_has_a_panel_that_suits_its_values(runs):
    axes = {axis.title.text: axis for axis in runs("spaced").plot.schedule().select_yaxes()}
    assert axes.keys() == {"lr", *real.SPACE}
    assert (axes["model.dropout"].type, axes["weight_decay"].type) == ("linear", "log")
    assert axes["betas"].ticktext == ("[0.9, 0.999]", "[0.8, 0.9]")
    words = {axis.title.text: axis for axis in runs("optimizers").plot.schedule().select_yaxes()}
    tried = set(runs("optimizers").branches["optimizer.name"])
    assert set(words["optimizer.name"].ticktext) == tried and len(tried) > 1


@pytest.mark.parametrize("name", ["ranges", "release"])
def test_the_schedule_follows_the_lineage_and_marks_the_best_weights(runs, name):
    result = runs(name)
    traces = result.plot.schedule().data
    stars = [trace.y[0] for trace in traces if trace.name == "best weights"]
    assert stars == list(result.best_params.values())
    lines = [trace for trace in traces if trace.name == style.WINNING]
    for dimension, line in zip(result.best_params, lines, strict=True):
        for _, row in result.lineage.iterrows():
            assert line.y[bisect.bisect_right(line.x, row.start_epoch) - 1] == row[dimension]


@pytest.mark.parametrize(
    ("name", "key"), [("widths", "task.width"), ("optimizers", "optimizer.name")]
)
def test_each_variant_has_a_curve_of_its_own_scores(runs, name, key):
    result = runs(name)
    history = result.history.query("phase == 'train'")
    found, per_epoch = variants.compute(result._stored), result._stored.clock.steps_per_epoch
    assert {variant.values[key] for variant in found} == set(history[key])
    assert found[0].is_winning and found[0].values[key] == result.lineage[key].iloc[-1]
    for variant in found:
        own = history[history[key] == variant.values[key]]
        assert variant.line[-1][0] == own.step.max() / per_epoch
        rows = set(zip(own.step / per_epoch, own.valid_loss, strict=True))
        shared = [point for point in variant.line if point[0] in dict(rows)]
        assert shared and set(shared) <= rows
    assert [trace.name.startswith(key) for trace in result.plot.variants().data] == [True] * len(
        found
    )


def test_a_run_without_variants_says_so(result):
    with pytest.raises(lrsearch.InputError, match="several variants"):
        result.plot.variants()


def test_the_effects_figure_draws_the_table_with_twice_its_noise(runs):
    result = runs("spaced")
    figure, table = result.plot.effects(), result.effects
    assert set(figure.layout.yaxis.ticktext) == {"lr", *real.SPACE}
    lines = [trace for trace in figure.data if (trace.name or "").startswith("round")]
    drawn = {pair for t in lines for pair in zip(t.y, t.error_y.array, strict=True)}
    assert drawn == {(0, 0), *zip(table.effect, 2 * table.noise, strict=True)}


def test_sensitivity_has_the_bracket_and_each_fork(result):
    bracket, *forks = sensitivity.compute(result._stored)
    assert bracket.untrained == pytest.approx(valid_loss((task := make_task()).model, task))
    assert [panel.round.index for panel in forks] == [2, 3, 4]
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


def test_a_run_in_mid_round_is_drawn(runs):
    plot = runs("release").plot
    assert "running" in [trace.name for trace in plot.tree().data]
    assert all(getattr(plot, name)().layout.height for name in FIGURES)


def test_a_run_in_its_first_round_of_training_is_drawn(result):
    plot = cut_short(result, decided=1).plot
    assert "running" in [trace.name for trace in plot.tree().data]
    assert all(getattr(plot, name)().layout.height for name in FIGURES if name != "effects")


def test_a_run_with_no_finished_round_says_so(result):
    with pytest.raises(lrsearch.InputError, match="no finished round yet"):
        cut_short(result, decided=0).plot.tree()


@pytest.mark.parametrize("name", FIGURES)
def test_names_are_never_markup_in_a_figure(runs, name):
    figures = [getattr(each.plot, name)() for each in (hostile(), runs("hostile"))]
    figures += [runs("hostile").plot.tree(HOSTILE)] if name == "tree" else []
    text = json.dumps([json.loads(figure.to_json()) for figure in figures])
    assert not [bit for bit in ("<img", "<a ", "</script", "$x$", "\\u001b") if bit in text]


@given(st.text())
def test_a_label_reads_as_its_text(text):
    assert not set("<>$") & set(style.label(text))
    assert html.unescape(style.label(text)) == printable(text)
