"""Searching the architecture, the batch size and the optimizer."""

import gc
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset, random_split

import lrsearch
from lrsearch import InputError
from lrsearch.config.source import StudySource
from lrsearch.core.records import Branch
from lrsearch.engine.checking import check
from lrsearch.engine.origin import Inherited
from lrsearch.engine.plan import plan_run
from lrsearch.engine.setup import SetupRequest, open_task
from lrsearch.training.runner import Runner
from tests import tiny
from tests.execution.stage import workers_from
from tests.training import plain
from tests.zoo.samples import houses

DIGITS = {"data": {"name": "digits", "limit": 120}, "model": "mlp", "epochs": 2}


def batched(size=16, width=6, shift=0.0, rows=96, held_out=40, smoothing=0.0):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(8, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Linear(width, 3)
    )
    x, y = tiny.points(rows, 0)
    train = DataLoader(TensorDataset(x + shift, y), size)
    valid = DataLoader(TensorDataset(*tiny.points(held_out, 1)), size)
    loss = nn.CrossEntropyLoss(label_smoothing=smoothing)
    return plain.task_of(model, loss=loss, train=train, valid=valid)


def prepared(space, **study):
    source = StudySource(DIGITS | study | {"search": {"space": space}}, Path.cwd())
    with plan_run(source) as run:
        return run.info, [run.setup.job.for_variant(each.values).task for each in run.info.variants]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """A search whose winner is its last variant, with the larger batch."""
    folder = tmp_path_factory.mktemp("variants")
    (folder / "houses.csv").write_text(houses(260), encoding="utf-8")
    data = {"name": "table", "path": str(folder / "houses.csv"), "target": "price", "test": 0.15}
    space = {"model.hidden": [[1], [16, 16]], "data.batch_size": [12, 32]}

    def last_variant(standings, context):
        return max(standings, key=lambda s: (s.branch.values["data.batch_size"], -s.score))

    study = {"data": data, "model": "mlp", "optimizer": "auto", "epochs": 6}
    search = {"space": space, "budget": 4, "selector": last_variant}
    return lrsearch.run(study | {"search": search}, output=folder / "run", quiet=True), folder


def test_a_large_model_wins_although_a_small_one_leads_early():
    def make_task(deep):
        generator = torch.Generator().manual_seed(0)
        x = torch.randn(1280, 4, generator=generator)
        y = (x.sum(1) + 0.7 * x[:, 0] * x[:, 1] * x[:, 2]).unsqueeze(1)
        layers = [nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)]
        model = nn.Sequential(*layers) if deep else nn.Linear(4, 1)
        train, valid = (list(zip(x[r].split(32), y[r].split(32), strict=True)) for r in rows)
        return lrsearch.Task(model, plain.sgd(model, 0.01), nn.MSELoss(), train, valid)

    rows = slice(1024), slice(1024, None)
    result = tiny.search(make_task, epochs=12, space={"task.deep": [False, True]})
    trained = result.history.query("phase == 'train' and epoch == 1").dropna(subset="valid_loss")
    assert not trained.loc[trained.valid_loss.idxmin(), "task.deep"]
    assert isinstance(result.model, nn.Sequential)
    assert result.summary["cost_runs"] <= 2


@pytest.mark.parametrize("name", ["task.size", "data.batch_size"])
def test_each_batch_size_gives_what_a_plain_loop_does(name):
    sizes = [20, 7, 96]
    result = plain.unforked(
        batched if name == "task.size" else batched(), space={name: sizes}, beam=3
    )
    last = result.history.query("epoch == @plain.EPOCHS").set_index(name)
    for size in sizes:
        plain.train(task := batched(size))
        assert last.valid_loss[size] == pytest.approx(tiny.valid_loss(task.model, task), rel=1e-6)
    assert result.summary["cost_epochs"] == len(sizes) * plain.EPOCHS
    plain.train(task := batched(result.schedule[0][name]))
    assert tiny.same_weights(result.state_dict("latest"), task.model.state_dict())
    assert result.schedule.steps == plain.EPOCHS * len(task.train_loader)


def test_an_argument_that_changes_the_training_data_reaches_it():
    history = plain.unforked(batched, space={"task.shift": [0.0, 2.0]}, epochs=1).history
    plain.train(task := batched(shift=2.0), epochs=1)
    assert history.valid_loss.iloc[-1] == pytest.approx(tiny.valid_loss(task.model, task))


def test_clipping_is_searched():
    history = plain.unforked(batched(), space={"clip_norm": [9.0, 0.01]}, epochs=1).history
    alone = plain.unforked(batched(), clip_norm=0.01, epochs=1)
    assert history.valid_loss.iloc[-1] == plain.last(alone) != history.valid_loss.iloc[0]


def test_the_result_is_the_winning_variant(table):
    result, folder = table
    values, best = result.schedule[0], result.summary["best_value"]
    assert (values["model.hidden"], values["data.batch_size"]) == ([16, 16], 32)
    assert result.schedule.steps == 6 * 6  # of 169 rows
    assert type(result.optimizer).__name__.lower() == result.best_params["optimizer.name"]
    assert {*result.optimizer.state} == {*result.model.parameters()}
    loaded = lrsearch.load(result.folder)
    assert tiny.same_weights(loaded.model.state_dict(), torch.load(result.folder / "best.pt"))
    assert lrsearch.test(loaded, split="valid")["valid_loss"] == pytest.approx(best)
    assert lrsearch.test(loaded) == pytest.approx(result.summary["test"])
    assert len(lrsearch.predict(loaded, folder / "houses.csv")) == 260
    assert not any(name.startswith("task.") for name in result.history)


def test_the_winner_is_replayed_bit_for_bit(table):
    replayed = lrsearch.replay(table[0].folder, output="again", quiet=True)
    assert tiny.same_weights(replayed.state_dict(), table[0].state_dict("latest"))


@pytest.mark.slow
@pytest.mark.parametrize("epochs", [5, 8], ids=["from before the decay", "from the end"])
def test_an_extension_goes_on_with_the_winner(epochs):
    space = {"task.width": [1, 8], "task.size": [12, 40]}
    first = tiny.search(batched, space=space, epochs=4, budget=3)
    longer = lrsearch.extend(first, epochs=epochs, quiet=True)
    assert longer.summary["best_value"] <= first.summary["best_value"]
    assert {name: longer.schedule[-1][name] for name in space}.items() <= first.schedule[0].items()
    replayed = lrsearch.replay(longer, quiet=True)
    assert tiny.same_weights(replayed.state_dict(), longer.state_dict("latest"))


@pytest.mark.slow
@pytest.mark.parametrize("elsewhere", [{"max_time": 0, "max_live": 1}, {"workers": 2}])
def test_stops_and_workers_change_nothing(elsewhere):
    study = {"space": {"task.size": [48, 20], "task.width": [2, 6]}, "budget": 3, "threads": 1}
    whole = tiny.search(batched, **study)
    assert whole.history.groupby(["task.size", "task.width"]).ngroups == 4
    with workers_from():
        result = tiny.search(batched, output="run", **study, **elsewhere)
    for _ in range(3 * ("max_time" in elsewhere)):
        assert result.summary["status"] == "interrupted"
        result = tiny.search(batched, output="run", **study, **elsewhere)
    tiny.assert_same_run(tiny.search(batched, output="run", **study), whole)


def test_a_resume_keeps_each_variants_epoch_when_the_optimizer_is_chosen_too():
    study = DIGITS | {"optimizer": "auto", "search": {"space": {"data.batch_size": [48, 12]}}}
    source = StudySource(study, Path.cwd())
    with plan_run(source) as new:
        lengths = [each.steps_per_epoch for each in new.info.variants]
    with open_task(SetupRequest.of(source, Inherited.going_on(new.info))) as again:
        assert [each.steps_per_epoch for each in again.variants] == lengths
    assert lengths[0] < lengths[-1]


def test_memory_is_planned_for_the_largest_variant_and_freed_of_those_that_are_dropped():
    def source(widths):
        study = {"task": batched, "epochs": 1, "search": {"space": {"task.width": widths}}}
        return StudySource(study, Path())

    assert check(source([2, 64, 8])).footprint == check(source([64])).footprint
    with plan_run(source([2, 64, 8])) as run:
        runner = Runner(run.setup.job, run.setup.batch_source)
        runner.place([Branch(w, None, {"lr": 0.1, "task.width": w}) for w in (8, 64)], None)
        models = [weakref.ref(runner.branches.job_of(id).task.model) for id in (8, 64)]
        runner.drop([64])
        runner.finalize(8)
        gc.collect()
        assert [model() is not None for model in models] == [True, False]


def test_keys_go_to_the_models_and_optimizers_that_have_them():
    space = {"model.name": ["mlp", "cnn"], "model.channels": [[2], [3]]}
    info, tasks = prepared(space, model={"name": "mlp", "hidden": [5]})
    assert [type(task.model).__name__ for task in tasks] == ["MLP", "CNN", "CNN"]
    assert {task.model.head.in_features for task in tasks} == {5}
    space = {"optimizer.name": ["sgd", "adam"], "optimizer.weight_decay": [0, 0.1]}
    info, tasks = prepared(space, optimizer={"name": "sgd", "momentum": 0.8})
    assert info.root_keys == ("optimizer.name",)
    assert [task.optimizer.defaults.get("momentum") for task in tasks] == [0.8, None]


def test_the_strength_of_an_augmentation_changes_training_batches_only():
    data = DIGITS["data"] | {"transforms": [{"name": "RandomRotation", "degrees": 10}]}
    _, tasks = prepared({"data.transforms.RandomRotation.degrees": [0, 40]}, data=data)
    train, valid = (
        [next(getattr(task, name).iterate(0, 0, "cpu"))[0] for task in tasks]
        for name in ("train_loader", "valid_loader")
    )
    assert torch.equal(*valid) and not torch.equal(*train)


def test_an_argument_of_ones_own_model_is_set_in_mid_run_only_if_that_works():
    Path("net.py").write_text("""
from torch import nn

class Net(nn.Sequential):
    def __init__(self, depth, width=4, gain=1.0):
        middle = [nn.ReLU()] * depth
        super().__init__(nn.Flatten(), nn.Linear(64, width), *middle, nn.Linear(width, 10))
        self.width, self.gain = width, gain

    def forward(self, x):
        return super().forward(x) * self.gain
""")
    space = {"model.depth": [1], "model.width": {"low": 4, "high": 9}, "model.gain": [1.0, 2.0]}
    info, tasks = prepared(space, model="net.py:Net")
    assert set(info.root_keys) == {"model.depth", "model.width"}
    assert [task.model[1].out_features for task in tasks] == [4, 6, 9]


def test_a_split_that_moves_with_the_model_is_held_still():
    def make_task(width):
        model = nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, 3))
        parts = random_split(TensorDataset(*tiny.points(120, 0)), [80, 40])
        train, valid = (DataLoader(part, 20) for part in parts)
        return plain.task_of(model, train=train, valid=valid)

    result = plain.unforked(make_task, space={"task.width": [1, 16]})
    assert result.model[0].out_features == 16
    torch.manual_seed(0)
    x, y = next(iter(DataLoader(make_task(1).valid_loader.dataset, 40)))
    expected = functional.cross_entropy(result.model(x), y).item()
    assert result.summary["best_value"] == pytest.approx(expected)
    assert lrsearch.test(result, split="valid")["valid_loss"] == pytest.approx(expected)
    replayed = lrsearch.replay(result, quiet=True)
    assert tiny.same_weights(replayed.state_dict(), result.state_dict("latest"))


def test_a_moving_split_is_refused_if_another_argument_changes_the_data():
    def make_task(width, shift):
        model = nn.Sequential(nn.Linear(8, width), nn.Linear(width, 3))
        x, y = tiny.points(60, 0)
        train, valid = (
            DataLoader(p, 20) for p in random_split(TensorDataset(x + shift, y), [40, 20])
        )
        return plain.task_of(model, train=train, valid=valid)

    with pytest.raises(InputError, match=r"would ignore task\.shift\. Give the split a generator"):
        plain.unforked(make_task, space={"task.width": [1, 4], "task.shift": [0, 1]})


def test_a_moving_split_is_noticed_without_targets_too():
    def make_task(width):
        model = nn.Sequential(nn.Linear(8, width), nn.Linear(width, 8))
        parts = random_split(TensorDataset(tiny.points(60, 0)[0]), [40, 20])
        train, valid = (DataLoader(part, 20) for part in parts)
        step = lambda model, batch: functional.mse_loss(model(batch[0]), batch[0])  # noqa: E731
        return plain.task_of(model, loss=None, train=train, valid=valid, step=step)

    search = {"space": {"task.width": [1, 4]}}
    with plan_run(StudySource({"task": make_task, "epochs": 1, "search": search}, Path())) as run:
        assert "gets the first one's loaders" in run.info.notes[-1]


@pytest.mark.parametrize(
    ("dimension", "reason"),
    [
        ("data.valid: [0.1, 0.2]", "changes which samples are validated"),
        ("data.valid_transforms: [[], [Grayscale]]", "changes the validation data"),
        ("loss.name: [cross_entropy, mse]", "changes what valid_loss means"),
        ("model: {hidden: [8, 16]}", "write each key with a dot, as in model.hidden"),
        ("epochs: [2, 4]", "equal samples seen"),
        ("precision: [fp32, bf16]", "sets how the run goes"),
        ("optimizer.lr: [0.1, 0.2]", "name it lr"),
        ("batch_size: [8, 16]", "did you mean 'data.batch_size'"),
        ("model.hiden: [8, 16]", "did you mean 'model.hidden'"),
        ("model.channels: [8, 16]", "unknown key"),
        ("model.hidden: [[8], [0]]", "greater than or equal to 1"),
        ("model.name: [mlp, unet]", "it is for segmentation"),
        ("optimizer.name: [sgd, adamv]", "'adamv' is not known"),
        ("data.transforms.0.degrees: [5, 8]", "the list has no item '0'"),
    ],
)
def test_check_refuses_a_key_by_name_and_line(dimension, reason):
    study = "data: {name: digits, limit: 60}\nmodel: mlp\nepochs: 2\nsearch:\n  space:\n"
    Path("s.yaml").write_text(f"{study}    {dimension}\n")
    printed = tiny.command("check", "s.yaml")
    message = " ".join(printed.err.split())
    assert printed.code == 2
    assert f"s.yaml:6: search.space.{dimension.partition(':')[0]}: " in message
    assert reason in message


@pytest.mark.parametrize(
    ("space", "settings", "reason"),
    [
        ({"task.held_out": [40, 60]}, {}, "other samples or targets are validated"),
        ({"task.rows": [96, 48]}, {}, "an epoch has 48 samples and not 96"),
        ({"task.smoothing": [0.0, 0.1]}, {}, "the loss is another"),
        ({"task.size": [8, 16]}, {"steps_per_epoch": 4}, "Remove steps_per_epoch"),
        ({"optimizer.name": ["sgd", "adamw"]}, {}, "the task has its own"),
        ({"data.size": [8, 16]}, {}, "search that as task.<argument>"),
    ],
)
def test_variants_that_cannot_be_compared_are_refused(space, settings, reason):
    with pytest.raises(InputError, match=f"search.space.{next(iter(space))}: .*{reason}"):
        tiny.search(batched, space=space, output="run", **settings)
    assert not Path("run").exists()


def test_a_variant_that_fails_is_named_before_training():
    with pytest.raises(ValueError, match="1 value per channel") as caught:
        tiny.search(batched, space={"task.size": [16, 1]}, output="run")
    assert "task.size 1" in "".join([str(caught.value), *getattr(caught.value, "__notes__", ())])
    assert not Path("run").exists()
