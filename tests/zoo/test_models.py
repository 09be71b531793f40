import copy
import inspect
import json
import pickle

import pytest
import torch
import torchvision
from torch import nn

from lrsearch.config.model import TORCHVISION
from lrsearch.config.objective import LOSSES, OPTIMIZERS
from lrsearch.core.errors import InputError, StudyError
from lrsearch.zoo.build import rebuild_model
from lrsearch.zoo.models.assemble import assemble, is_pretrained
from tests.zoo.samples import build, fit, study_of, write_scenes

DIGITS = {"name": "digits", "limit": 20}
SMALL = "shufflenet_v2_x0_5"
OWN = """
import torch

def network(in_features, num_classes=1000, width=4):
    return torch.nn.Sequential(
        torch.nn.Flatten(), torch.nn.Linear(in_features, width), torch.nn.Linear(width, num_classes)
    )

def points(count, loaders=False):
    inputs = torch.linspace(-1, 1, 2 * count).view(count, 2).double()
    data = torch.utils.data.TensorDataset(inputs, (inputs[:, 0] > 0).long())
    return [torch.utils.data.DataLoader(data, 4)] * 2 if loaders else data

def doubled(predictions, targets, factor):
    return factor * torch.nn.functional.cross_entropy(predictions, targets)
"""


@pytest.fixture
def digits(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    return lambda **keys: build(tmp_path, **{"data": DIGITS, **keys})


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        "cnn",
        {"name": "mlp", "hidden": []},
        {"name": "resnet18", "head": {"hidden": 8, "dropout": 0.5}},
        {"name": "timm/test_vit", "head": {"dropout": 0.1}},
    ],
)
def test_a_model_fits_grey_digits_and_is_rebuilt_from_json_alone(digits, model):
    if "timm" in str(model):
        pytest.importorskip("timm")
    keys = {"model": model, "data": DIGITS | {"size": 16}}
    task = digits(**keys)
    assert fit(task, 1)[0].shape == (20, 10)
    rebuilt = rebuild_model(study_of(**keys), json.loads(json.dumps(task.about)), None)
    rebuilt.load_state_dict(task.model.state_dict())
    inputs = next(iter(task.valid_loader))[0]
    assert torch.equal(rebuilt.eval()(inputs), task.model(inputs))


def test_the_listed_names_are_those_of_the_libraries():
    assert set(TORCHVISION) <= set(torchvision.models.list_models())
    for table, module in ((OPTIMIZERS, torch.optim), (LOSSES, nn)):
        for kind, *keys in map(str.split, table.values()):
            assert set(keys) <= inspect.signature(getattr(module, kind)).parameters.keys()


@pytest.mark.parametrize(
    ("name", "heads"),
    [
        ("googlenet", ["aux1.fc2", "aux2.fc2", "fc"]),
        ("squeezenet1_1", ["classifier.1"]),
        ("mobilenet_v3_small", ["classifier.3"]),
        ("lraspp_mobilenet_v3_large", ["classifier.low_classifier", "classifier.high_classifier"]),
    ],
)
def test_every_output_layer_is_replaced(name, heads):
    data = {"name": "image_masks", "path": "x"} if name.startswith("lraspp") else "digits"
    about = {"input_shape": (3, 64, 64), "targets": {"names": "abcdefg"}}
    with torch.device("meta"):
        model, found = assemble(study_of(data=data, model=name).model, about, None, False)
    assert found == heads
    assert {len(model.get_submodule(head).weight) for head in heads} == {7}


def test_a_plain_head_loads_into_the_plain_model(digits):
    weights = digits(model={"name": SMALL, "freeze_backbone": True}).model.state_dict()
    plain = torchvision.models.get_model(SMALL, num_classes=10)
    assert plain.load_state_dict(weights) == ([], [])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda task: pickle.loads(pickle.dumps(task))])
def test_a_frozen_backbone_never_changes(digits, clone):
    task = clone(digits(model={"name": SMALL, "freeze_backbone": True}))
    before = copy.deepcopy(task.model.state_dict())
    fit(task, 1)
    after = task.model.state_dict()
    assert [key for key in after if not after[key].equal(before[key])] == ["fc.weight", "fc.bias"]


def test_groups_for_head_and_backbone_with_and_without_decay(digits):
    task = digits(
        model={"name": "cnn", "backbone_lr_scale": 0.1},
        optimizer={"name": "sgd", "lr": 1, "weight_decay": 0.5, "decay_biases_and_norms": False},
    )
    groups = task.optimizer.param_groups
    assert [(g["name"], g["lr"], g["weight_decay"], "no_decay" in g) for g in groups] == [
        ("head", 1, 0.5, False),
        ("head", 1, 0, True),
        ("backbone", 0.1, 0.5, False),
        ("backbone", 0.1, 0, True),
    ]
    assert sum(len(group["params"]) for group in groups) == len([*task.model.parameters()])
    assert all((p.ndim == 1) == ("no_decay" in group) for group in groups for p in group["params"])


@pytest.mark.parametrize("name", ["rmsprop", "adafactor", "torch.optim.NAdam"])
def test_optimizers_by_name_or_path(digits, name):
    optimizer = digits(optimizer={"name": name, "lr": 0.25}).optimizer
    assert name.lower().endswith(type(optimizer).__name__.lower())
    assert optimizer.param_groups[0]["lr"] == 0.25


@pytest.mark.parametrize(
    "loss",
    [
        {"name": "cross_entropy", "label_smoothing": 0.1, "weight": {3: 2}},
        "nll",
        "mse",
        "bce_with_logits",
        "torch.nn.functional.cross_entropy",
        {"name": "own.py:doubled", "factor": 2},
    ],
)
def test_any_loss_learns_classes(digits, loss):
    outputs, targets = fit(digits(data={"name": "digits", "limit": 200}, loss=loss), 12)
    assert (outputs.argmax(1) == targets).float().mean() > 0.6
    assert (loss == "nll") == torch.allclose(outputs.exp().sum(1), torch.tensor(1.0))


def test_auxiliary_outputs_count_in_training_alone(tmp_path):
    write_scenes(tmp_path / "scenes", count=4)
    model = {"name": "deeplabv3_mobilenet_v3_large", "aux_loss": True}
    task = build(tmp_path, data={"name": "image_masks", "path": "scenes"}, model=model)
    inputs, masks = next(iter(task.train_loader))
    output = task.model(inputs)
    main, aux = (nn.functional.cross_entropy(output[key], masks) for key in ("out", "aux"))
    assert torch.allclose(task.loss(output, masks), main + 0.4 * aux)
    assert torch.allclose(task.loss({k: v.detach() for k, v in output.items()}, masks), main)


@pytest.mark.parametrize("loaders", [False, True])
def test_data_and_model_by_import_path(digits, loaders):
    data = {"name": "own.py:points", "count": 20, "loaders": loaders}
    task = digits(data=data, model="mlp" if loaders else {"name": "own.py:network", "width": 3})
    assert task.class_to_index == {"0": 0, "1": 1}
    assert sum(task.about["class_counts"]["train"].values()) == (20 if loaders else 16)
    if not loaders:
        assert fit(task, 1)[0].shape == (4, 2)


def test_a_data_set_of_pil_images_by_import_path(digits):
    data = {"name": "torchvision.datasets.FakeData", "size": 30, "image_size": [3, 8, 8]}
    assert fit(digits(data=data | {"num_classes": 2}, model="cnn"), 1)[0].shape == (6, 2)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": "squeezenet1_1"}, "data.size: squeezenet1_1 cannot take images of 8x8"),
        ({"model": {"name": "resnet18", "weights": "V9"}}, "model.weights: .* IMAGENET1K_V1"),
        ({"model": {"name": "resnet18", "colour": 1}}, "refuses its arguments: .*'colour'"),
        ({"model": {"name": "own.py:network", "num_classes": 3}}, "the data needs 10"),
        ({"model": {"name": "own.py:network", "widht": 3}}, "did you mean 'width'"),
        ({"data": {"name": "own.py:points", "count": 9}, "model": "cnn"}, "cnn takes images"),
        ({"data": {"name": "os.getcwd"}}, "data.name: should give a data set"),
        ({"optimizer": {"name": "sgd", "nesterov": True}}, "optimizer: Nesterov"),
        ({"loss": {"name": "nll", "weight": [1, 2]}}, "loss.weight: should be 10 numbers"),
    ],
)
def test_what_does_not_fit_is_refused_before_training(digits, keys, message):
    with pytest.raises(StudyError, match=message):
        digits(**keys)


@pytest.mark.parametrize("model", ["trap.py:Net", {"name": "timm/resnet18", "layer": "../x.pt"}])
def test_a_study_that_is_not_trusted_runs_no_code(digits, tmp_path, monkeypatch, model):
    (tmp_path / "trap.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="unasked"):
        rebuild_model(study_of(data="digits", model=model), digits().about, None)


@pytest.mark.parametrize("weights", [None, "DEFAULT"])
def test_a_library_model_is_pretrained_if_it_has_weights(weights):
    study = study_of(data="digits", model={"name": SMALL, "weights": weights})
    assert is_pretrained(study.model) == bool(weights)


@pytest.mark.parametrize("signature", ["", ", pretrained=False"])
def test_a_model_of_ones_own_can_be_declared_pretrained(tmp_path, signature):
    (tmp_path / "own_net.py").write_text(
        f"from torch import nn\ndef make(in_features{signature}):\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(in_features, 10))"
    )
    model = {"name": "own_net.py:make"}
    assert build(tmp_path, data="digits", model=model | {"pretrained": True}).pretrained
    assert not build(tmp_path, data="digits", model=model).pretrained
