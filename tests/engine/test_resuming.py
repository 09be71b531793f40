"""Stopping and going on, within one process. Other files use real signals and kills."""

import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import lrsearch
from lrsearch import InputError
from tests import tiny
from tests.engine import quick
from tests.tiny import assert_same_run, greedy, make_task


class Tally(lrsearch.Callback):
    """Its state feeds back into training, so a resume that lost it would show."""

    def __init__(self):
        self.batches = 0

    def on_batch_start(self, state):
        self.batches += 1
        state.batch[0] += self.batches / 1000


def with_trouble(trouble, at, **options):
    """A task that calls `trouble` in these of its training steps, counted over all branches."""
    task, calls = quick.make_task(**options), iter(range(10**6))

    def step(model, batch):
        if model.training and next(calls) in at:
            trouble()
        predictions = model(batch[0])
        return {
            "loss": task.loss(predictions, batch[1]),
            "predictions": predictions,
            "targets": batch[1],
        }

    return replace(task, step=step)


STUDIES = {
    "greedy": {
        "strategy": "greedy",
        "gammas": [0.2, 0.5, 1, 2, 4],
        "ema": 0.9,
        "precision": "fp16",
    },
    "skipping": {
        "strategy": "greedy",
        "gammas": [0.2, 0.5, 1, 2, 4],
        "skip_after": 1,
        "max_live": 1,
    },
    "lookahead": {"accumulate": 5, "metrics": ["accuracy"], "keep_epochs": [2], "average_best": 2},
    "sampler": {
        "sampler": "tpe",
        "space": {"momentum": {"low": 0.5, "high": 0.95}},
        "beam": 2,
        "budget": 5,
    },
    "pbt": {"strategy": "pbt", "callbacks": [Tally()]},
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "lookahead")) for n in STUDIES]
)
def test_a_run_that_is_stopped_again_and_again_ends_the_same(name):
    options, settings = {"dropout": 0.2, "norm": True}, STUDIES[name] | {"epochs": 3}
    whole = tiny.search(with_trouble(None, (), **options), **settings)
    for stops in range(100):  # noqa: B007
        task = with_trouble(lambda: signal.raise_signal(signal.SIGTERM), [12], **options)
        try:
            result = tiny.search(task, output="run", **settings)
            break
        except lrsearch.Interrupted as interrupt:
            assert interrupt.result.summary["status"] == "interrupted"
            assert "running" in set(interrupt.result.history.state)
    assert stops >= 3
    assert_same_run(result, whole)
    timeless = {"seconds": 0, "cost_runs_by_time": None, "time_split": None}
    assert result.summary | timeless == whole.summary | timeless


@pytest.mark.slow
def test_an_epoch_longer_than_max_time_still_gets_done():
    statuses = []
    while "finished" not in statuses:
        assert len(statuses) < 20
        statuses.append(greedy(epochs=1, gammas=[1, 2], max_time=0, output="run").summary["status"])
    assert statuses.count("interrupted") > 3
    assert_same_run(lrsearch.load("run"), greedy(epochs=1, gammas=[1, 2]))


def test_a_signal_does_not_wait_for_a_long_validation(monkeypatch):
    monkeypatch.setattr("lrsearch.engine.loop.rounds._LONG_SECONDS", 0)
    task, validated, trained = make_task(norm=True), [], []

    def step(model, batch):
        (trained if model.training else validated).append(1)
        if not model.training and len(validated) == 40:
            signal.raise_signal(signal.SIGTERM)
        return task.loss(model(batch[0]), batch[1])

    with pytest.raises(lrsearch.Interrupted):
        greedy(replace(task, step=step), output="run")
    assert len(validated) == 40
    assert_same_run(greedy(replace(task, step=step), output="run"), greedy(task))
    assert len(trained) == 3 * 3 * 12


def fail():
    raise OSError("the disk with the photos is gone")


def test_a_users_error_is_raised_and_logged_and_the_run_resumes_from_its_last_epoch():
    settings = {"strategy": "fixed", "epochs": 6, "horizon": 6, "checkpoint_every": 0}
    with pytest.raises(OSError, match="photos"):
        tiny.search(with_trouble(fail, [4 * 12 + 5]), output="run", **settings)
    assert lrsearch.load("run").summary["status"] == "failed"
    assert "in fail\n" in Path("run/run.log").read_text()
    steps = []
    result = tiny.search(with_trouble(lambda: steps.append(1), range(99)), output="run", **settings)
    assert len(steps) == 2 * 12
    assert_same_run(result, tiny.search(quick.make_task(), **settings))


def test_a_resume_starts_from_the_stored_initial_weights_not_the_callers_new_ones():
    with pytest.raises(OSError, match="photos"):
        greedy(with_trouble(fail, [3]), output="run")
    other = quick.make_task()
    torch.nn.init.normal_(other.model[0].weight)
    assert_same_run(
        greedy(replace(other, step=with_trouble(None, ()).step), output="run"),
        greedy(quick.make_task()),
    )


@pytest.fixture(scope="module")
def two_epochs(tmp_path_factory):
    return greedy(epochs=2, output=tmp_path_factory.mktemp("resuming") / "run").folder


def other_data():
    return replace(make_task(), train_loader=tiny.batches(184, 16, 7))


@pytest.mark.parametrize(
    ("task", "settings", "difference"),
    [
        (make_task, {"gammas": [1, 2]}, r"search.gammas: was None, is now \[1.0, 2.0\]"),
        (make_task, {"seed": 1}, "seed: was 0, is now 1"),
        (make_task, {"epochs": 1}, "only be made longer"),
        (lambda: make_task(width=8), {}, r"model.0.weight: was '\[16, 8\]', is now '\[8, 8\]'"),
        (lambda: make_task(optimizer="adamw"), {}, "optimizer.class: was 'SGD', is now 'AdamW'"),
        (lambda: make_task(lr=0.1), {}, "optimizer.lr"),
        (
            lambda: replace(make_task(), train_loader=tiny.batches(32, 16, 0)),
            {},
            "was 12, is now 2",
        ),
        (lambda: replace(make_task(), loss=torch.nn.MultiMarginLoss()), {}, "is now 'MultiMargin"),
        (other_data, {}, "data.first training batch"),
    ],
)
def test_another_run_is_refused_with_the_difference_and_nothing_changes(
    two_epochs, task, settings, difference
):
    shutil.copytree(two_epochs, "run")
    before = {path: path.read_bytes() for path in Path("run").rglob("*.*")}
    with pytest.raises(InputError, match=difference):
        greedy(task(), **{"epochs": 2, "output": "run"} | settings)
    assert {path: path.read_bytes() for path in Path("run").rglob("*.*")} == before


def test_more_epochs_go_on_where_the_schedule_allows_it_also_in_a_moved_folder(two_epochs):
    shutil.copytree(two_epochs, "elsewhere")
    assert_same_run(greedy(epochs=3, output="elsewhere", max_live=1), greedy(epochs=3))
    tiny.search(epochs=2, output="decayed")
    with pytest.raises(InputError, match="the schedule was laid out over 2"):
        tiny.search(epochs=4, output="decayed")


def named_step(model, batch):
    return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])


def test_a_stopped_run_whose_task_is_refused_goes_on_once_it_is_given_a_step():
    assert greedy(output="run", max_time=0).summary["status"] == "interrupted"
    unreadable = replace(make_task(), valid_loader=[{"pixels": torch.ones(2, 8)}])
    with pytest.raises(InputError, match=r"(?s)step=.*run is intact.*same command or call"):
        greedy(unreadable, output="run")
    result = greedy(output="run", step=f"{__name__}:named_step")
    assert tiny.same_weights(result.state_dict("latest"), greedy().state_dict("latest"))


def test_a_round_whose_candidates_have_changed_starts_again(caplog):
    def run(factor, task):
        def proposer(parent, context):
            return [{"lr": parent["lr"] * factor}, {}]

        return greedy(task or quick.make_task(), proposer=proposer, output="run" if task else None)

    with pytest.raises(lrsearch.Interrupted):
        run(3, with_trouble(lambda: signal.raise_signal(signal.SIGINT), [3]))
    assert_same_run(run(2, with_trouble(None, ())), run(2, None))
    assert "starts again" in caplog.text


def test_a_finished_run_completes_a_journal_that_a_kill_cut_short(two_epochs):
    journal = Path(shutil.copytree(two_epochs, "run"), "optuna.journal")
    lines, written = journal.read_bytes().splitlines(keepends=True), journal.stat().st_mtime_ns
    tiny.greedy(epochs=2, output="run")
    assert journal.stat().st_mtime_ns == written
    journal.write_bytes(b"".join(lines[:-1]))
    tiny.greedy(epochs=2, output="run")
    assert len(journal.read_bytes().splitlines()) == len(lines)
