import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import lrsearch
from lrsearch import InputError
from tests import tiny
from tests.compatibility.test_promises import FORMAT_1
from tests.engine.quick import make_task
from tests.tiny import same_weights

STEPS = 12


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def rates(result):
    return [result.schedule.lr_at(step) for step in range(result.schedule.steps)]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return tiny.search(make_task(), epochs=8, output=tmp_path_factory.mktemp("extend") / "run")


@pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param(
            {"envelope": "cosine", "ema": 0.9, "average_best": 2, "keep_epochs": [2]},
            marks=pytest.mark.slow,
        ),
        pytest.param({"space": {"momentum": [0.5, 0.9]}, "budget": 3}, marks=pytest.mark.slow),
        {"patience": 1, "epochs": 6},
        pytest.param(
            {"epochs": None, "budget": "6 epochs", "optimizer": "auto"}, marks=pytest.mark.slow
        ),
        {"strategy": "greedy"},
        pytest.param({"strategy": "pbt", "branches": 3}, marks=pytest.mark.slow),
        {"strategy": "fixed", "envelope": "linear"},
    ],
    ids=str,
)
def test_an_extension_is_never_worse_and_replays_from_the_start(settings):
    task, settings = make_task(dropout=0.1, norm=True), {"epochs": 4} | settings
    task = replace(task, optimizer=settings.pop("optimizer", task.optimizer))
    first = tiny.search(task, **settings)
    before = contents(first.folder)
    longer = lrsearch.extend(first, epochs=7, quiet=True)
    assert contents(first.folder) == before
    assert (longer.summary["status"], longer.summary["epochs"]) == ("finished", 7)
    assert longer.summary["rounds"] > first.summary["rounds"]
    assert longer.summary["best_value"] <= first.summary["best_value"]
    assert tiny.valid_loss(longer.model, task) == pytest.approx(longer.summary["best_value"])
    for to in ("latest", "best"):
        again = lrsearch.replay(longer, to=to, quiet=True)
        assert same_weights(again.state_dict(), longer.state_dict(to))


def test_the_schedule_of_an_extension_trains_a_plain_loop_to_its_weights():
    task = make_task(lr=0.002, shuffle=False)
    first = tiny.search(task, strategy="fixed", envelope="linear", fused=False)
    longer = lrsearch.extend(first, epochs=9, quiet=True)
    scheduler = longer.schedule.scheduler(task.optimizer)
    for x, y in [*task.train_loader] * 9:
        task.optimizer.zero_grad()
        task.loss(task.model(x), y).backward()
        task.optimizer.step()
        scheduler.step()
    torch.testing.assert_close(task.model.state_dict(), longer.state_dict("latest"))
    assert longer.summary["best_value"] < first.summary["best_value"]


def test_a_few_more_epochs_go_on_from_before_the_decay(finished):
    longer = lrsearch.extend(finished, epochs=10, output="few", quiet=True)
    pairs = zip(rates(finished), rates(longer), strict=False)
    shared = next(step for step, (old, new) in enumerate(pairs) if old != new)
    assert 2 * STEPS <= shared <= 5 * STEPS
    assert longer.schedule.steps == 10 * STEPS


def test_many_more_epochs_go_on_from_the_end_and_search_within_the_budget():
    first = tiny.search(make_task(lr=0.001), epochs=4, max_lr=0.002)
    longer = lrsearch.extend(first, epochs=16, quiet=True)
    assert rates(longer)[: 4 * STEPS] == rates(first)
    assert rates(longer)[4 * STEPS] < 0.001  # it warms up again
    assert longer.rounds.branches[len(first.rounds) :].max() > 1
    assert longer.summary["cost_epochs"] - first.summary["cost_epochs"] <= 2 * 12
    assert longer.summary["best_value"] < first.summary["best_value"]


@pytest.mark.slow
def test_an_extension_can_be_extended_and_reported(finished):
    once = lrsearch.extend(finished, epochs=9, output="once", quiet=True)
    twice = lrsearch.extend(once.folder, epochs=11, task=make_task(), quiet=True)
    again = lrsearch.replay(twice, quiet=True)
    assert same_weights(again.state_dict(), twice.state_dict("latest"))
    assert twice.report().stat().st_size


def test_an_extension_resumes_bit_for_bit(finished):
    whole = lrsearch.extend(finished, epochs=10, output="whole", quiet=True)
    for _ in range(3):
        cut = lrsearch.extend(finished, epochs=10, output="cut", max_time=0, quiet=True)
        assert cut.summary["status"] == "interrupted"
    tiny.assert_same_run(lrsearch.extend(finished, epochs=10, output="cut", quiet=True), whole)


def test_the_command_extends_every_fold():
    study = {
        "data": {"name": "digits", "limit": 60},
        "model": "mlp",
        "epochs": 1,
        "folds": 2,
        "search": "fixed",
    }
    lrsearch.run(study, output="folded", quiet=True)
    assert tiny.command("extend", "folded", "--epochs", 2).code == 0
    assert [f.summary["epochs_run"] for f in lrsearch.load("folded-2-epochs").folds] == [2, 2]


def test_a_run_of_format_1_is_extended_once_it_has_finished():
    kept = Path(shutil.copytree(FORMAT_1, "kept"))
    refusal = tiny.command("extend", kept / "run", "--epochs", 12)
    assert refusal.code == 2 and "has not finished" in refusal.err
    first = lrsearch.run(kept / "study.yaml", output=kept / "run", quiet=True)
    longer = lrsearch.extend(kept / "run", epochs=12, quiet=True)
    assert (longer.summary["epochs_run"], longer.summary["time_split"]) == (12, None)
    assert longer.summary["best_value"] <= first.summary["best_value"]


def test_objects_from_python_must_be_passed_again():
    def halves(parent, context):
        return [{"lr": parent["lr"] / 2}, {}]

    folder = tiny.greedy(make_task(), epochs=1, proposer=halves).folder
    with pytest.raises(InputError, match=r"search\.proposer"):
        lrsearch.extend(folder, epochs=2, task=make_task())
    longer = lrsearch.extend(folder, epochs=2, task=make_task(), proposer=halves, quiet=True)
    assert longer.summary["epochs_run"] == 2


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"epochs": 5}, "already trained for 8 epochs"),
        ({"epochs": 8}, "the new total"),
        ({"epochs": "many"}, "epochs: "),
        ({"task": None}, "task="),
        ({"task": make_task(width=8)}, "not the task and study"),
        ({"seed": 1}, "seed: was 0"),
    ],
)
def test_a_bad_request_changes_nothing(finished, keywords, message):
    before = contents(finished.folder.parent)
    with pytest.raises(InputError, match=message):
        lrsearch.extend(finished.folder, **{"epochs": 12, "task": make_task()} | keywords)
    assert contents(finished.folder.parent) == before


def test_no_other_folder_is_written_to(finished):
    Path("notes").mkdir()
    Path("notes/mine.txt").write_text("mine")
    for output, message in (("notes", "not empty"), (finished.folder, "does not go on from")):
        with pytest.raises(InputError, match=message):
            lrsearch.extend(finished, epochs=12, output=output)
    with pytest.raises(InputError, match="followed a schedule"):
        lrsearch.extend(lrsearch.replay(finished, output="again", quiet=True), epochs=12)
