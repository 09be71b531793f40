"""The studies that ship, each run at a small size on data made here."""

import math
from pathlib import Path

import pytest
import torch
import torchvision

import lrsearch
from lrsearch.config.source import StudySource
from tests.zoo.samples import houses, write_photos, write_scenes

STUDIES = Path(__file__).parent.parent / "studies"


def run(name, folder, **changes):
    """A mapping among the `changes` is laid over the study's own section."""
    study = StudySource.read(STUDIES / f"{name}.yaml").data
    merged = {k: study.get(k, {}) | v if isinstance(v, dict) else v for k, v in changes.items()}
    return lrsearch.run(STUDIES / f"{name}.yaml", output=folder / "run", **merged)


@pytest.mark.parametrize("path", sorted(STUDIES.glob("*.yaml")), ids=lambda path: path.stem)
def test_every_study_is_valid_and_says_what_it_is(path):
    assert StudySource.read(path).validate().name == path.stem
    assert path.read_text(encoding="utf-8").startswith("# ")


def test_quickstart(tmp_path):
    assert run("quickstart", tmp_path, epochs=4).history["valid_accuracy"].max() > 0.9


@pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").is_dir(), reason="needs dataset-fashion-mnist"
)
@pytest.mark.slow
def test_fashion_mnist(tmp_path):
    result = run("fashion_mnist", tmp_path, epochs=2, data={"limit": 400, "batch_size": 32})
    assert result.summary["best_value"] > 0.6
    assert result.class_to_index["Trouser"] == 1


@pytest.mark.slow
def test_architecture(tmp_path):
    result = run("architecture", tmp_path, epochs=2, data={"limit": 200})
    keys = ["round", "data.batch_size", "data.transforms.RandomCrop.padding", "model.hidden"]
    variants = result.branches[keys].astype(str).drop_duplicates()
    first, second, third, *_ = variants.groupby("round").size()
    assert (first, second) == (8, 4) and third < 4
    assert result.model.head.in_features == 256


def test_table_regression(tmp_path):
    (path := tmp_path / "houses.csv").write_text(houses(200), encoding="utf-8")
    result = run("table_regression", tmp_path, epochs=8, data={"path": str(path)})
    assert result.history["valid_r2"].max() > 0.8
    assert 100 < result.history["valid_mae"].min() < 40_000  # in money, not in deviations


def test_segmentation(tmp_path):
    data = {"path": str(write_scenes(tmp_path / "scenes", border=255)), "size": 16, "batch_size": 2}
    assert run("segmentation", tmp_path, epochs=4, data=data).summary["best_value"] > 0.6


def test_char_transformer(tmp_path):
    (text := tmp_path / "book.txt").write_text("to be or not to be, " * 100)
    task = {"text": str(text), "context": 8, "width": 16, "layers": 1}
    result = run("char_transformer", tmp_path, epochs=2, steps_per_epoch=20, task=task)
    assert result.summary["best_value"] < 0.7 * math.log(len(set(text.read_text())))


@pytest.mark.slow
def test_dog_breeds(tmp_path, monkeypatch):
    # Random weights stand where torchvision would have put the download.
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    name = torchvision.models.Inception_V3_Weights.DEFAULT.url.rpartition("/")[2]
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    pretrained = torchvision.models.inception_v3(init_weights=False).state_dict()
    torch.save(pretrained, tmp_path / "hub/checkpoints" / name)
    photos = write_photos(tmp_path / "dogs", 2, (120, 90), "jpg", colours=["red", "blue"])

    data = {"path": str(photos), "valid": 0.5}
    result = run("dog_breeds", tmp_path, epochs=1, data=data, search={"gammas": [0.5, 1]})
    weights = result.state_dict()
    assert weights["fc.0.weight"].shape == (1024, 2048)
    assert weights["fc.3.weight"].shape == weights["AuxLogits.fc.3.weight"].shape == (2, 1024)
    key = "AuxLogits.conv1.conv.weight"  # only the auxiliary loss reaches it
    assert 0 < (weights[key] - pretrained[key]).norm() < 0.5 * pretrained[key].norm()
    with torch.no_grad():
        output = lrsearch.load(result.folder).model(torch.zeros(1, 3, 299, 299))
    assert output.exp().sum().item() == pytest.approx(1)


def test_every_epoch(tmp_path):
    result = run("every_epoch", tmp_path, epochs=3, data="digits")
    assert list(result.branches.query("phase == 'train'").groupby("round").size()) == [3] * 3
    assert result.summary["cost_runs"] <= 2 and result.history["valid_accuracy"].max() > 0.9


@pytest.mark.slow
def test_custom_space_moves_each_of_its_dimensions(tmp_path):
    history = run("custom_space", tmp_path, epochs=2).history
    names = ["lr", "weight_decay", "model.dropout", "loss.label_smoothing", "accumulate"]
    assert (history[names].nunique() > 1).all()
