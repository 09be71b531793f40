import io
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

import lrsearch
from lrsearch.tracking.tensorboard import pictures_in
from tests.tiny import make_task, search
from tests.tracking.helpers import crash, run, wait_until, watched


def events(curve, folder="run"):
    return EventAccumulator(str(Path(folder, "tensorboard", curve))).Reload()


def curve(name, tag, folder="run"):
    found = events(name, folder)
    known = tag in found.Tags()["scalars"]
    return [(event.step, event.value) for event in found.Scalars(tag)] if known else []


def test_each_branch_and_the_winner_have_the_curves_of_the_history():
    task = make_task()
    first, *_, last = task.model
    groups = [{"params": first.parameters(), "lr": 0.01}, {"params": last.parameters()}]
    optimizer = torch.optim.SGD(groups, lr=0.1)
    objects = (task.model, optimizer, task.loss, task.train_loader, task.valid_loader)
    history = lrsearch.search(
        *objects, epochs=2, strategy="greedy", output="run", tensorboard=True, quiet=True
    ).history

    for row in history.itertuples():
        for tag in ("train_loss", "valid_loss"):
            expected = [(row.step, pytest.approx(getattr(row, tag)))]
            assert curve(f"branch-{row.branch}", tag) == expected
        content = events(f"branch-{row.branch}").PluginTagToContent("hparams")
        values = parse_session_start_info_plugin_data(content["_hparams_/session_start_info"])
        assert values.hparams["lr"].number_value == row.lr
        assert values.hparams["state"].string_value == row.state
    won = history[history.state == "won"]
    assert dict(curve("winner", "valid_loss")) == pytest.approx(
        dict(zip(won.step, won.valid_loss, strict=True))
    )
    low, high = ([value for _, value in curve("winner", f"lr/group-{g}")] for g in (0, 1))
    assert low == pytest.approx(list(won.optimizer_lr))
    assert high == pytest.approx([10 * rate for rate in low])


def test_a_resume_leaves_each_step_once_and_other_files_alone():
    crash("run", tensorboard=True)
    foreign = Path("run/tensorboard/winner/events.out.tfevents.1.mine")
    foreign.touch()
    run("run", tensorboard=True)
    run("whole", tensorboard=True)
    assert [step for step, _ in curve("winner", "valid_loss")] == [12, 24, 36]
    for name in ("winner", "branch-4"):
        assert curve(name, "valid_loss") == curve(name, "valid_loss", "whole")
    assert foreign.exists()


def test_the_winners_curve_grows_inside_a_long_round(monkeypatch):
    monkeypatch.setattr("lrsearch.engine.loop.rounds._SLICE_SECONDS", 1e-9)
    seen = []

    def look(count):
        if count == 30:
            wait_until(lambda: Path("run/tensorboard/winner").exists())
            wait_until(lambda: curve("winner", "valid_loss"), seconds=10)
            seen.append(Path("run/rounds.jsonl").read_text())

    search(watched(look), strategy="fixed", horizon=4, epochs=4, output="run", tensorboard=True)
    assert seen == [""]
    assert [step for step, _ in curve("winner", "valid_loss")] == [12, 24, 36, 48]


def test_class_counts_sample_images_and_the_study_are_shown():
    study = {"epochs": 1, "data": "digits", "model": "mlp", "search": {"strategy": "fixed"}}
    lrsearch.run(study, output="run", tensorboard=True, quiet=True)
    found = events("winner")
    text = {
        tag: found.Tensors(f"{tag}/text_summary")[0].tensor_proto.string_val[0].decode()
        for tag in ("class_counts", "study")
    }
    assert "train" in text["class_counts"] and "142" in text["class_counts"]
    assert "    epochs: 1" in text["study"]
    grid = np.array(Image.open(io.BytesIO(found.Images("samples")[0].encoded_image_string)))
    assert grid.shape == (16, 64, 3)
    assert grid.min() == 0 and grid.max() >= 254


def test_pictures_are_found_in_any_batch_and_lose_their_normalization():
    plain = torch.linspace(0, 1, 2 * 3 * 4 * 4).view(2, 3, 4, 4)
    normalize = {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.2, 0.2]}
    mean = torch.tensor(normalize["mean"]).view(3, 1, 1)
    batch = {"label": torch.zeros(2), "inputs": [(plain - mean) / 0.2]}
    assert torch.allclose(pictures_in(batch, normalize), plain, atol=1e-6)
    assert torch.equal(pictures_in((plain, None), None), plain)
    assert pictures_in((torch.zeros(4, 8), "text"), None) is None
