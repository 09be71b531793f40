"""With much validation data, branches are compared on a part of it."""

from dataclasses import replace

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from tests import tiny

BATCHES = 32


def much_to_validate(count=BATCHES):
    return replace(
        tiny.make_task(), valid_loader=DataLoader(TensorDataset(*tiny.points(4 * count, 1)), 4)
    )


def readings(result):
    return [each for round in result._stored.rounds for each in round.readings if each.valid]


@pytest.fixture(scope="module")
def screened(tmp_path_factory):
    """A search of five epochs, and how many batches it validated."""
    calls = []

    def note(module, *_):
        calls.append(isinstance(module, torch.nn.Sequential) and not module.training)

    with torch.nn.modules.module.register_module_forward_hook(note):
        result = tiny.search(much_to_validate(), epochs=5, output=tmp_path_factory.mktemp("run"))
    return result, sum(calls)


def test_it_validates_at_most_three_times_what_a_plain_loop_does(screened):
    assert screened[1] <= 3 * 5 * BATCHES


def test_every_figure_that_is_shown_comes_from_all_the_data(screened):
    result, _ = screened
    expected = tiny.valid_loss(result.model, much_to_validate())
    assert result.summary["best_value"] == pytest.approx(expected, rel=1e-5)
    assert result.summary["best_scores"]["valid_loss"] == result.summary["best_value"]
    assert "on a part of the validation data" in tiny.command("show", result.folder).out
    assert result.history.valid_loss.min() == result.summary["best_value"]
    assert set(result.history.dropna(subset="valid_loss").epoch) == {1, 2, 3, 4, 5}
    assert result.history.train_loss.notna().all()


@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_same_end(screened):
    result, _ = screened
    for _ in range(2):
        stopped = tiny.search(much_to_validate(), epochs=5, output="run", max_time=0)
        assert stopped.summary["status"] == "interrupted"
    resumed = tiny.search(much_to_validate(), epochs=5, output="run")
    tiny.assert_same_run(resumed, result)


@pytest.mark.parametrize(
    ("count", "settings"),
    [(23, {}), (BATCHES, {"validate_every": 6})],
)
def test_cheap_validation_is_left_whole(count, settings):
    result = tiny.search(much_to_validate(count), epochs=1, **settings)
    assert not any(each.partial for each in readings(result) if each.closes or not each.step)


def test_a_run_that_ends_in_mid_epoch_is_validated_in_full_there():
    result = tiny.search(much_to_validate(), epochs=None, budget="2.5 epochs")
    last = readings(result)[-1]
    assert not last.partial
    assert last.step == result._stored.rounds[-1].end


def test_all_data_is_validated_if_no_part_has_its_share_of_a_rare_class():
    x, y = tiny.points(4 * BATCHES, 1)
    y = torch.where(torch.arange(len(y)) < len(y) - 3, y % 2, 2)
    task = replace(tiny.make_task(), valid_loader=DataLoader(TensorDataset(x, y), 4))
    [first, *_] = tiny.search(task, epochs=1)._stored.rounds
    starts = [reading for reading in first.readings if not reading.step]
    assert {len(losses) for r in starts for losses in r.batch_losses.values()} == {32}
    assert not first.readings[0].partial
