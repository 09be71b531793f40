"""What prediction needs to know of a run, as the plain data of an export's model.json."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lrsearch.config.study import Study
from lrsearch.core.errors import InputError
from lrsearch.zoo.data.targets import Targets
from lrsearch.zoo.images.preprocessing import spelt_out
from lrsearch.zoo.tables.sheet import ReadOptions

About = Mapping[str, Any]


def can_describe(about: About) -> bool:
    """Whether the run's data is a built-in table or images, whose preprocessing it recorded."""
    return "table" in about or "images" in about


def describe(folds: Sequence[tuple[Study, About]]) -> dict[str, Any]:
    """Each fold, or the one run, is given as its study and what it recorded about its data."""
    study, about = folds[0]
    targets = Targets(**about["targets"])
    if any(other["targets"]["names"] != targets.names for _, other in folds):
        raise InputError("the folds were trained on different classes and cannot be averaged")
    assert study.data
    data = dict(study.data)
    reading = asdict(ReadOptions.of(data))
    if "images" in about:
        root = Path(data.get("root") or "").name
        reading |= {"column": about["images"].get("column"), "root": root}
    description: dict[str, Any] = {"kind": targets.kind, "names": targets.names}
    if targets.kind == "classification":
        labels = about.get("labels") or targets.names
        description |= {"labels": labels, "multilabel": targets.multilabel}
    if targets.kind == "segmentation":
        description["mask_values"] = about["mask_values"]
    models = [_inputs(about) | {"output": _output(study, about)} for study, about in folds]
    return description | {"batch_size": data["batch_size"], "reading": reading, "models": models}


def _inputs(about: About) -> dict[str, Any]:
    if "table" in about:
        return {"table": about["table"]}
    images = {key: about["images"][key] for key in ("grey", "size", "rgb")}
    transforms = spelt_out(about["images"]["transforms"], ("data", "valid_transforms"))
    return {"images": images | {"transforms": transforms} | about["normalize"]}


def _output(study: Study, about: About) -> dict[str, Any]:
    targets = Targets(**about["targets"])
    if targets.kind == "regression":
        return {"function": "rescale", "std": targets.std or [1], "mean": targets.mean or [0]}
    if about.get("gives_probabilities"):
        return {"function": "clamp"}
    loss = study.loss.name if study.loss else targets.default_loss
    return {"function": "sigmoid" if targets.multilabel and loss != "cross_entropy" else "softmax"}
