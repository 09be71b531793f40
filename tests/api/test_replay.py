import csv
import io
from dataclasses import replace

import pytest
import torch
from torch.optim import lr_scheduler

import lrsearch
from lrsearch import InputError, Schedule
from tests import tiny
from tests.engine.quick import make_task
from tests.tiny import same_weights


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"strategy": "greedy", "ema": 0.9},
        {
            "strategy": "lookahead",
            "space": {"momentum": [0.5, 0.9], "accumulate": [1, 5]},
            "budget": 4,
        },
        {"strategy": "lookahead", "patience": 1, "epochs": 10},
        {"strategy": "pbt", "score": "mean"},
    ],
    ids=str,
)
def test_replay_reproduces_the_last_and_the_best_weights(settings):
    found = tiny.search(make_task(lr=0.3, dropout=0.1, norm=True), **{"epochs": 4} | settings)
    for to in ("latest", "best"):
        again = lrsearch.replay(found, to=to, quiet=True)
        assert same_weights(again.model.state_dict(), found.state_dict(to))
        assert again.summary["cost_runs"] <= 1
    assert again.summary["best_value"] == found.summary["best_value"]


def test_a_folder_made_from_python_replays_once_the_objects_are_given_again():
    folder = tiny.greedy(make_task(), epochs=1).folder
    with pytest.raises(InputError, match="task="):
        lrsearch.replay(folder)
    task = make_task()
    torch.nn.init.zeros_(task.model[0].weight)  # the run's own initial weights are used
    again = lrsearch.replay(folder, task=task, quiet=True)
    assert same_weights(again.state_dict(), lrsearch.load(folder).state_dict("latest"))


def test_replay_takes_another_seed_and_length():
    found = tiny.greedy(make_task(lr=0.001), epochs=2)
    longer = lrsearch.replay(found, epochs=4, seed=1, quiet=True)
    assert longer.history.lr.tolist() == [0.002, 0.002, 0.004, 0.004]
    assert longer.history.valid_loss[0] != found.history.valid_loss[2]


def test_the_schedule_drives_a_users_own_loop_to_the_same_weights():
    task = make_task(shuffle=False)
    found = tiny.search(task, epochs=4)
    found.schedule.to_json("schedule.json")
    scheduler = Schedule.from_json("schedule.json").scheduler(task.optimizer)
    assert isinstance(scheduler, lr_scheduler.LRScheduler)
    used = []
    for x, y in [*task.train_loader] * 4:
        used.append(scheduler.get_last_lr()[0])
        task.optimizer.zero_grad()
        task.loss(task.model(x), y).backward()
        task.optimizer.step()
        scheduler.step()
    assert same_weights(task.model.state_dict(), found.state_dict("latest"))
    rows = csv.DictReader(io.StringIO(found.schedule.to_csv()))
    assert [float(row["optimizer_lr"]) for row in rows] == used
    torch.save(scheduler.state_dict(), "scheduler.pt")
    assert torch.load("scheduler.pt", weights_only=True)["last_epoch"] == 48

    followed = tiny.search(
        make_task(shuffle=False), epochs=4, strategy="fixed", schedule="schedule.json"
    )
    assert same_weights(followed.state_dict(), found.state_dict("latest"))


@pytest.mark.parametrize(
    ("envelope", "factors"),
    [
        ("constant", [1, 1, 1]),
        ({"name": "step", "milestones": [1, 2], "factor": 0.5}, [1, 0.5, 0.25]),
        (lambda progress: 1 - progress, [25 / 36, 13 / 36, 1 / 36]),
        (
            {"scheduler": lambda o: lr_scheduler.StepLR(o, 1, 0.1), "interval": "epoch"},
            [1, 0.1, 0.01],
        ),
        (
            {"scheduler": lambda o, total: lr_scheduler.PolynomialLR(o, total)},
            [25 / 36, 13 / 36, 1 / 36],
        ),
    ],
)
def test_fixed_trains_one_branch_under_an_envelope(envelope, factors):
    result = tiny.search(make_task(lr=0.1), strategy="fixed", envelope=envelope)
    assert result.history.optimizer_lr.tolist() == pytest.approx([0.1 * f for f in factors])
    assert lrsearch.load(result.folder).schedule.lr_at(35) == pytest.approx(0.1 * factors[-1])


def test_find_lr_comes_to_a_like_rate_from_either_side(tmp_path):
    found = [lrsearch.find_lr(task=make_task(lr=lr), epochs=40, quiet=True) for lr in (1e-5, 100)]
    assert all(0.03 < each.lr < 1.5 for each in found)
    assert all(each.probes.state.tolist().count("won") == 1 for each in found)
    assert not list(tmp_path.iterdir())


def test_test_data_is_evaluated_once_at_the_end_and_again_on_request():
    passes = []

    class Counted(list):
        def __iter__(self):
            passes.append(1)
            return super().__iter__()

    task = replace(make_task(), test_loader=Counted(tiny.batches(50, 16, 2)))
    result = tiny.search(task, epochs=2, metrics=["accuracy"])
    x, y = tiny.points(50, 2)
    assert len(passes) == 1
    assert result.summary["test"]["test_loss"] == pytest.approx(
        task.loss(result.model(x), y).item()
    )
    assert lrsearch.test(result) == result.summary["test"]
    assert lrsearch.test(result, split="valid")["valid_loss"] == result.summary["best_value"]


def test_a_test_and_a_replay_each_make_the_task_once():
    made = []

    def counted():
        made.append(1)
        return make_task()

    result = tiny.greedy(counted, epochs=1)
    lrsearch.test(result, split="valid")
    lrsearch.replay(result, quiet=True)
    assert len(made) == 3


def test_a_schedule_is_replayed_on_each_of_some_folds():
    study = {"data": {"name": "digits", "limit": 60}, "model": "mlp", "epochs": 1}
    found = lrsearch.run(study, strategy="fixed", quiet=True)
    folded = lrsearch.replay(found, folds=2, quiet=True)
    assert [fold.summary["status"] for fold in folded.folds] == ["finished"] * 2


def test_profile_survives_a_batch_that_does_not_fit():
    table = lrsearch.profile(tiny.greedy(epochs=1), batch_sizes=[1, 2**45, 64], repeats=3)
    assert table.status.tolist() == ["ok", "out of memory", "ok"]
    assert table.samples_per_second[2] == pytest.approx(64_000 / table.latency_ms[2])
