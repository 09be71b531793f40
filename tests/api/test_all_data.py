import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler, random_split

import lrsearch
from lrsearch import InputError
from lrsearch.training.data.joined_loader import with_all_data
from tests import tiny
from tests.zoo.samples import build, everything, houses, same, write_photos

MARKED = """
import torch

class Ones(torch.utils.data.Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.transform(torch.ones(1)), index % 2

def splits():
    return Ones(torch.neg), Ones(torch.abs), Ones(torch.abs)
"""


def in_order():
    return replace(tiny.make_task(lr=0.01, shuffle=False), test_loader=tiny.batches(48, 16, 2))


def test_it_trains_as_a_plain_loop_over_both_splits_and_validates_nothing(capsys):
    found = tiny.greedy(in_order(), metrics=["accuracy"], average_best=2, ema=0.9)
    final = lrsearch.replay(found, all_data=True, to="latest", tensorboard=True)

    task = in_order()
    both = map(torch.cat, zip(tiny.points(184, 0), tiny.points(150, 1), strict=True))
    loader = DataLoader(TensorDataset(*both), 16)
    for entry in found.schedule:  # one for each epoch
        task.optimizer.param_groups[0]["lr"] = entry["lr"]
        for x, y in loader:
            task.optimizer.zero_grad()
            task.loss(task.model(x), y).backward()
            task.optimizer.step()
    assert tiny.same_weights(final.model.state_dict(), task.model.state_dict())
    x, y = tiny.points(48, 2)
    assert final.summary["test"]["test_loss"] == pytest.approx(task.loss(task.model(x), y).item())

    assert final.history.valid_loss.isna().all()
    shown = [capsys.readouterr().err, tiny.command("show", final.folder).out]
    written = [
        *final.folder.rglob("events.*"),
        *map(final.folder.joinpath, ["run.log", "rounds.jsonl"]),
    ]
    for text in (*shown, json.dumps(final.summary), *(p.read_text("latin-1") for p in written)):
        assert "valid_accuracy" not in text and not re.search(r"valid_loss\W+\d", text)
    with pytest.raises(InputError, match="trained on its validation data"):
        lrsearch.test(final, split="valid")
    again = lrsearch.replay(final, quiet=True)
    assert tiny.same_weights(again.state_dict(), final.state_dict())


@pytest.mark.slow
def test_the_same_call_resumes_and_mean_weights_need_no_validation():
    found = tiny.search(tiny.make_task(dropout=0.1, norm=True), strategy="pbt", score="mean")
    assert found.summary["best_weights"] == "mean"
    options = {"all_data": True, "to": "best", "quiet": True}
    whole = lrsearch.replay(found, output="whole", **options)
    stopped = lrsearch.replay(found, max_time=1e-6, **options)
    resumed = lrsearch.replay(found, **options)
    assert (stopped.summary["status"], stopped.folder) == ("interrupted", resumed.folder)
    assert resumed.summary["best_weights"] == "mean"
    tiny.assert_same_run(resumed, whole)


def split_after_the_model(width):
    model = nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, 3))
    parts = random_split(TensorDataset(*tiny.points(160, 0)), [96, 32, 32])
    train, valid, test = (DataLoader(part, 16) for part in parts)
    optimizer = torch.optim.AdamW(model.parameters(), 0.03)
    return lrsearch.Task(model, optimizer, nn.CrossEntropyLoss(), train, valid, test_loader=test)


@pytest.mark.slow
def test_a_variant_that_had_the_first_ones_split_keeps_it_on_a_resume_and_in_a_later_test():
    found = tiny.greedy(split_after_the_model, epochs=2, space={"task.width": [1, 32]})
    assert found.best_params["task.width"] == 32
    lrsearch.replay(found, all_data=True, quiet=True, max_time=1e-6)
    final = lrsearch.replay(found, all_data=True, quiet=True)
    assert lrsearch.test(final) == final.summary["test"]


def test_epochs_of_a_set_length_grow_with_the_data():
    found = tiny.greedy(epochs=2, steps_per_epoch=4)  # of 12 batches, which become 21
    assert lrsearch.replay(found, all_data=True, quiet=True).schedule.steps == 2 * 7


def test_it_ends_where_the_search_had_its_best_weights():
    found = tiny.greedy(in_order(), epochs=4, planned_lrs=[[0.01], [0.01], [3.0], [3.0]])
    assert found.history.set_index("epoch").valid_loss.idxmin() == 2
    final = lrsearch.replay(found, all_data=True, quiet=True)
    assert [entry["lr"] for entry in final.schedule] == [0.01, 0.01]


def test_bad_requests_change_nothing():
    task = tiny.make_task()
    weighted = WeightedRandomSampler(torch.ones(184), 32)
    task = replace(task, train_loader=DataLoader(task.train_loader.dataset, 16, sampler=weighted))
    requests = {
        "WeightedRandomSampler of train_loader": tiny.greedy(task, epochs=1),
        "has not finished": tiny.greedy(max_time=1e-6),
    }
    before = set(Path().rglob("*"))
    for message, result in requests.items():
        with pytest.raises(InputError, match=message):
            lrsearch.replay(result, all_data=True)
    assert set(Path().rglob("*")) == before


def test_folds_in_time_order_give_one_model_on_all_rows_but_the_test_rows():
    lines = houses(50).splitlines()
    dated = [f"{lines[0]},day", *(f"{line},{day}" for day, line in enumerate(lines[1:]))]
    Path("houses.csv").write_text("\n".join(dated), "utf-8")
    data = {"name": "table", "path": "houses.csv", "target": "price", "time": "day", "test": 0.2}
    study = {"data": data | {"batch_size": 4}, "model": "mlp", "folds": 2, "epochs": 2}
    lrsearch.run(study, strategy="greedy", output="run", quiet=True)
    printed = tiny.command("replay", "run", "--all-data")
    assert "median rates" in printed.err
    final = lrsearch.load("run-all-data")
    assert (final.folds, final.schedule.steps) == ((), 2 * 40 // 4)

    last = pd.read_csv("houses.csv")[40:]
    errors = lrsearch.predict(final, last).iloc[:, -1].to_numpy() - last.price.to_numpy()
    assert np.abs(errors).mean() == pytest.approx(final.summary["test"]["test_mae"], rel=1e-4)


def test_a_table_run_of_format_1_keeps_its_reading():
    shutil.copytree(tiny.ROOT / "tests/zoo/format-1", ".", dirs_exist_ok=True)
    found = lrsearch.run("study.yaml", output="run", quiet=True)
    final = lrsearch.replay("run", all_data=True, quiet=True)
    assert final.schedule.steps > found.schedule.steps
    assert len(lrsearch.predict("run-all-data", "new.csv")) == len(pd.read_csv("new.csv"))
    assert lrsearch.verify("run", 1, quiet=True).original > 0


def test_a_data_function_lends_its_training_transform_to_validation_rows_only(tmp_path):
    Path("marked.py").write_text(MARKED)
    task = with_all_data(build(tmp_path, data={"name": "marked.py:splits"}))
    assert everything(task.train_loader)[0].flatten().tolist() == [-1] * 8
    assert everything(task.test_loader)[0].flatten().tolist() == [1] * 4


def test_validation_images_are_prepared_as_training_images_are_whatever_is_cached(tmp_path):
    write_photos(tmp_path / "photos", size=(40, 30))
    data = {"name": "image_folder", "path": "photos", "size": 16}
    data |= {"transforms": [{"name": "RandomResizedCrop", "size": 16}]}
    cached, uncached = (
        with_all_data(build(tmp_path, data=data | {"cache": cache})).train_loader
        for cache in ("1GB", False)
    )
    assert sorted(cached.rows) == list(range(18))
    assert same(everything(cached), everything(uncached))
