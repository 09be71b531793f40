import bisect
import html
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import lrsearch
from lrsearch.analysis.figures import cost, curves, style, tree, value_paths
from lrsearch.core.words import printable
from tests.analysis import real
from tests.analysis.simulated import HOSTILE, cut_short, simulate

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
    edges, _ = tree.compute(result._stored, dimension)
    assert [edge.branch for edge in edges] == list(result.branches.branch)
    for _, row in result.branches.dropna(subset="parent").iterrows():
        edge, parent = edges[row.branch], edges[row.parent]
        assert edge.line[0] == parent.line[-1]
        assert row.state == "diverged" or edge.line[-1] == (row.end_epoch, row[dimension])
    assert [t.branch for t in edges if t.state == style.WINNING] == list(result.lineage.branch)
    [star] = (trace for trace in result.plot.tree(dimension).data if trace.name == "best weights")
    assert star.y[0] == result.best_params[dimension]


@pytest.mark.parametrize(
    ("name", "dimension"), [("spaced", "betas"), ("optimizers", "optimizer.name")]
)
def test_words_and_lists_each_get_a_row_of_the_tree(runs, name, dimension):
    result = runs(name)
    axis, values = result.plot.tree(dimension).layout.yaxis, result.branches[dimension]
    rows = dict(zip(axis.tickvals, axis.ticktext, strict=True))
    edges, _ = tree.compute(result._stored, dimension)
    assert [rows[edge.line[-1][1]] for edge in edges] == [str(value) for value in values]
    assert axis.title.text == dimension and len(rows) > 1


def test_a_dimension_that_was_not_searched_is_explained(runs):
    with pytest.raises(lrsearch.InputError, match="did you mean 'weight_decay'"):
        runs("spaced").plot.tree("weightdecay")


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
    tips = next(t for t in figure.data if t.name == "diverged")
    assert max(tips.y) < 1e4
    assert "e+2" in tips.hovertext[-1]


def test_the_winning_lineage_may_pass_through_a_branch_that_lost():
    result = simulate(strategy="pbt", noise=0.3)
    assert "lost" in set(result.lineage.state)
    leading = [t.branch for t in tree.compute(result._stored)[0] if t.state == style.WINNING]
    assert leading == list(result.lineage.branch)


@pytest.mark.parametrize("column", ["valid_loss", "valid_accuracy", "train_loss"])
def test_the_winners_curve_is_the_historys(result, column):
    winner, others = curves.compute(result._stored, column)
    rows = result.history.query("lineage").dropna(subset=column)
    assert winner == list(zip(rows.step / 12, rows[column], strict=True))
    assert others and (column == "valid_accuracy" or {o[-1] for o in others}.isdisjoint(winner))


def test_a_metric_goes_by_its_short_name_and_a_wrong_one_is_explained(result):
    assert result.plot.curves("accuracy").layout.yaxis.title.text == "valid_accuracy"
    with pytest.raises(lrsearch.InputError, match="did you mean 'valid_accuracy'"):
        result.plot.curves("valid_acuracy")


def test_the_drawn_rate_is_the_schedules(result):
    rates = value_paths.optimizer_rates(result._stored)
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
    lines, per_epoch = result.plot.variants().data, result._stored.clock.steps_per_epoch
    assert lines[0].name == f"{key} {result.lineage[key].iloc[-1]} (won)"
    assert len(lines) == history[key].nunique()
    for value, own in history.groupby(key):
        [line] = (line for line in lines if line.hovertext == f"{key} {value}")
        assert line.x[-1] == own.step.max() / per_epoch
        rows = set(zip(own.step / per_epoch, own.valid_loss, strict=True))
        shared = {point for point in zip(line.x, line.y, strict=True) if point[0] in dict(rows)}
        assert shared and shared <= rows


def test_a_run_without_variants_says_so(result):
    with pytest.raises(lrsearch.InputError, match="several variants"):
        result.plot.variants()


def test_the_effects_figure_draws_the_table_with_twice_its_noise(runs):
    result = runs("spaced")
    figure, table = result.plot.effects(), result.effects
    drawn = {pair for t in figure.data for pair in zip(t.x, t.error_x.array, strict=True)}
    assert drawn <= set(zip(table.effect, 2 * table.noise.fillna(0), strict=True))
    assert {row.split()[0] for row in figure.layout.yaxis.ticktext} == {"lr", *real.SPACE}
    for bars in figure.data:
        for effect, error in zip(bars.x, bars.error_x.array, strict=True):
            side = "clearly worse" if effect > 0 else "clearly better"
            assert bars.name == (side if 0 < error < abs(effect) else "unclear")


def test_sensitivity_joins_the_branches_that_finished_each_round(result):
    lines = [trace for trace in result.plot.sensitivity().data if trace.mode == "lines"]
    finished = result.branches.query("state in ['won', 'lost']").sort_values("lr")
    compared = result.rounds.query("branches > 1")["round"]
    for line, number in zip(lines, compared, strict=True):
        rows = finished[finished["round"] == number]
        assert (list(line.x), list(line.y)) == (list(rows.lr), list(rows.score))


def test_of_many_rounds_the_first_and_last_are_shown_and_any_can_be_asked_for():
    result = simulate(strategy="greedy", epochs=20)
    shown = [title.text.split(",")[0] for title in result.plot.sensitivity().layout.annotations]
    assert (len(shown), shown[0], shown[-1]) == (12, "round 1", "round 20")
    assert result.plot.sensitivity([17]).layout.annotations[0].text == "round 17, to epoch 17"
    with pytest.raises(lrsearch.InputError, match="rounds 1 to 20"):
        result.plot.sensitivity([0])


def test_a_fixed_run_has_no_sensitivity():
    with pytest.raises(lrsearch.InputError, match="no round that compared"):
        simulate(strategy="fixed").plot.sensitivity()


def test_what_pruning_saved_is_what_it_costs_to_go_without():
    study = {"strategy": "greedy", "epochs": 3, "gammas": [0.1, 0.3, 1, 2, 3]}
    pruned, whole = simulate("a", pruner="median", **study), simulate("b", pruner="none", **study)
    spent, saved = cost.compute(pruned._stored)
    assert sum(spent.values()) == pruned.summary["cost_epochs"]
    assert spent[style.WINNING] == 3
    assert saved == {"pruned": whole.summary["cost_epochs"] - pruned.summary["cost_epochs"]}


def test_a_run_in_mid_round_is_drawn(runs):
    plot = runs("release").plot
    assert "running" in [trace.name for trace in plot.tree().data]
    assert all(getattr(plot, name)().layout.height for name in FIGURES)


def test_a_run_in_its_first_round_of_training_is_drawn(result):
    plot = cut_short(result, decided=1).plot
    assert "running" in [trace.name for trace in plot.tree().data]
    assert all(getattr(plot, name)().layout.height for name in ("sensitivity", "cost", "effects"))
    with pytest.raises(lrsearch.InputError, match="no schedule"):
        plot.schedule()


def test_a_run_with_no_finished_round_says_so(result):
    with pytest.raises(lrsearch.InputError, match="no finished round yet"):
        cut_short(result, decided=0).plot.tree()


@pytest.mark.parametrize("name", FIGURES)
def test_names_are_never_markup_in_a_figure(runs, name):
    figures = [getattr(runs("hostile").plot, name)()]
    figures += [runs("hostile").plot.tree(HOSTILE)] if name == "tree" else []
    text = json.dumps([json.loads(figure.to_json()) for figure in figures])
    assert not [bit for bit in ("<img", "<a ", "</script", "$x$", "\\u001b") if bit in text]


@given(st.text())
def test_a_label_reads_as_its_text(text):
    assert not set("<>$") & set(style.label(text))
    assert html.unescape(style.label(text)) == printable(text)
