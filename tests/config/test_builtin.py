import subprocess
import sys
from pathlib import Path

import pytest

from lrsearch.config.resolved import resolved
from lrsearch.config.source import StudySource
from lrsearch.config.study import Study
from lrsearch.core.errors import StudyError

PHOTOS = {"name": "image_folder", "path": "photos"}
TABLE = {"name": "table", "path": "x.csv", "target": "label"}


def validate(**keys):
    return StudySource({"epochs": 1, "data": "digits", "model": "mlp", **keys}, Path()).validate()


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"data": TABLE | {"target": ["a", 2024], "valid": "v.csv", "test": 0.1}, "folds": 3},
        {
            "data": PHOTOS | {"batch_size": 64, "cache": "1.5GB", "size": 64},
            "model": {"name": "resnet18", "weights": "DEFAULT", "head": "linear"},
            "optimizer": {"name": "sgd", "lr": 1e-2, "momentum": 0.9},
            "loss": "cross_entropy",
        },
        {"data": PHOTOS | {"transforms": ["random_horizontal_flip"], "cache": False}},
        {"model": {"name": "timm/resnet18.a1_in1k", "drop_path_rate": 0.1}, "checkpoint": "a.pt"},
        {"data": {"name": "mine.py:load", "rows": 5}, "model": {"name": "a/b.py:Net", "x": None}},
        {"data": {"name": "image_masks", "path": Path("scenes")}, "model": "fcn_resnet50"},
    ],
)
def test_a_resolved_study_reads_back_as_the_same(keys):
    study = validate(**keys)
    assert resolved(Study.model_validate(resolved(study))) == resolved(study)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data": "digit"}, "data.name: 'digit' is not known; did you mean 'digits'"),
        ({"data": {"path": "x"}}, "data.name: is required"),
        ({"data": 3}, "data: should be a name"),
        ({"data": "table"}, "data.target: is required"),
        ({"data": PHOTOS | {"batchsize": 8}}, "did you mean 'batch_size'"),
        ({"data": PHOTOS | {"valid": 20}}, "data.valid: should be a share between 0 and 1"),
        ({"data": PHOTOS | {"cache": 8}}, "data.cache: should be a size such as"),
        ({"data": PHOTOS | {"group": "("}}, "data.group: should be a regular expression"),
        ({"data": PHOTOS | {"transforms": ["RandomCorp"]}}, "did you mean 'RandomCrop'"),
        ({"data": PHOTOS | {"transforms": ["ToTensor"]}}, r"transforms\[0\]: leave ToTensor out"),
        ({"data": TABLE | {"group": "a", "time": "b"}}, "data.time: and group"),
        ({"data": TABLE | {"encoding": "ansi-ish"}}, "is not an encoding"),
        ({"data": TABLE, "model": "cnn"}, "a table needs tabular"),
        ({"model": "tabular"}, "it is for data of the name table"),
        ({"data": TABLE | {"valid": 0.2}, "folds": 3}, "data.valid: has no effect beside folds"),
        ({"model": "unet"}, "the data has no masks"),
        ({"model": "resnet81"}, "did you mean 'resnet18'"),
        ({"model": {"name": "mlp", "hiden": 8}}, "did you mean 'hidden'"),
        ({"model": {"name": "resnet18", "weight": "DEFAULT"}}, "did you mean 'weights'"),
        ({"model": {"name": "resnet18", "num_classes": 3}}, "comes from the data"),
        ({"model": "timm/hf-hub:someone/model"}, "model.name"),
        ({"model": {"name": "timm/resnet18", "checkpoint_path": "x"}}, "the study's checkpoint"),
        ({"optimizer": "adamww"}, "did you mean 'adamw'"),
        ({"optimizer": {"name": "sgd", "momentun": 0.9}}, "did you mean 'momentum'"),
        ({"optimizer": {"weight_decay": -1}}, "optimizer.weight_decay: should be greater"),
        ({"loss": {"label_smoothing": 2}}, "loss.label_smoothing"),
        ({"loss": "crossentropy"}, "did you mean 'cross_entropy'"),
        ({"checkpoint": {"path": "a.pt", "match": "names"}}, "did you mean 'name'"),
        ({"task": "a.py:make"}, "data: cannot be given beside task"),
        ({"model": None}, "model: is required"),
    ],
)
def test_a_fault_names_its_key_and_a_way_out(keys, message):
    with pytest.raises(StudyError, match=message):
        validate(**keys)


def test_one_pass_finds_the_faults_of_every_section():
    with pytest.raises(StudyError) as caught:
        validate(data={"name": "table", "pth": "x"}, model="mpl", optimizer={"lr": 0}, loss="mes")
    sections = {fault.key[0] for fault in caught.value.faults}
    assert sections == {"data", "model", "optimizer", "loss"}


def test_the_schema_tells_editors_the_names_and_keys():
    definitions = Study.model_json_schema()["$defs"]
    assert "target" in definitions["Table"]["required"]
    assert "resnet18" in definitions["TorchvisionModel"]["properties"]["name"]["enum"]


def test_validating_imports_no_torch():
    code = (
        "import sys; from lrsearch.config.study import Study;"
        "Study(epochs=1, data='digits', model='resnet18', optimizer='sgd', loss='nll');"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
