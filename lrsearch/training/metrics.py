"""Metrics from names, torchmetrics objects or functions."""

import copy
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from lrsearch.config import imports
from lrsearch.config.base import Spec, as_list
from lrsearch.config.study import METRICS
from lrsearch.core.errors import Key, StudyError, did_you_mean

_REGRESSION = {"mae": "MeanAbsoluteError", "mse": "MeanSquaredError", "rmse": "MeanSquaredError"}
_CLASSIFICATION = {
    "accuracy": "Accuracy",
    "f1": "F1Score",
    "precision": "Precision",
    "recall": "Recall",
    "auroc": "AUROC",
    "iou": "JaccardIndex",
}


def build_metrics(
    wanted: Any, sample: tuple[Any, Any] | None, ignore_index: int | None, base: Path, key: Key
) -> dict[str, Any]:
    """Metrics by name. Built-in ones follow the shapes in `sample`, (predictions, targets)."""
    metrics = {}
    for place, (name, item) in enumerate(_entries(wanted)):
        item = Spec(name=item) if isinstance(item, str) else item
        if sample is None:
            raise StudyError.at(key, "need the step to return predictions and targets")
        if isinstance(item, Spec) and item.name in METRICS:
            name, metric = name or item.name, _named(item, *sample, ignore_index, (*key, place))
        elif isinstance(item, Spec) and not re.search("[.:]", item.name):
            message = f"{item.name!r} is not known{did_you_mean(item.name, METRICS)}"
            raise StudyError.at((*key, place), message)
        else:
            metric = imports.instantiate(item, base, (*key, place))
            metric = copy.deepcopy(metric) if is_stateful(metric) else metric
        if not callable(metric):
            raise StudyError.at((*key, place), f"should be a metric, not {type(metric).__name__}")
        if (name := name or _name_of(metric)) in metrics or name == "loss":
            raise StudyError.at((*key, place), f"there is already a column named {name!r}")
        if is_stateful(metric):
            metric.reset()
        metrics[name] = metric
    return metrics


def is_stateful(metric: Any) -> bool:
    return hasattr(metric, "metric_state")


def _entries(wanted: Any) -> list[tuple[str | None, Any]]:
    """(name, metric) pairs from a list, a mapping or a MetricCollection, or a list of those."""
    if hasattr(wanted, "items") and "name" not in wanted:
        return list(wanted.items())
    if isinstance(wanted, dict):
        return [(None, Spec.model_validate(wanted))]
    entries: list[tuple[str | None, Any]] = []
    for item in as_list(wanted):
        pair = item if isinstance(item, tuple) and len(item) == 2 else (None, item)
        entries += _entries(item) if hasattr(item, "items") else [pair]
    return entries


def _name_of(metric: Any) -> str:
    metric = getattr(metric, "func", metric)
    name = getattr(metric, "__name__", type(metric).__name__).strip("<>")
    name = re.sub(r"^(Multiclass|Multilabel|Binary)", "", name)
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


def _named(spec: Spec, predictions: Any, targets: Any, ignore_index: int | None, key: Key) -> Any:
    import torchmetrics  # slow to import, and many runs have no metric

    if not (isinstance(predictions, Tensor) and isinstance(targets, Tensor)):
        raise StudyError.at(key, f"{spec.name} needs a tensor each of predictions and targets")
    arguments: dict[str, Any]
    if spec.name in _REGRESSION or spec.name == "r2":
        kind = _REGRESSION.get(spec.name, "R2Score")
        arguments = {"squared": False} if spec.name == "rmse" else {}
        layout = "values"
    else:
        kind = _CLASSIFICATION.get(spec.name, "Accuracy")
        layout, arguments = _classification(spec.name, predictions, targets)
        # Checking each batch's values would make a GPU wait at every step.
        arguments |= {"ignore_index": ignore_index, "validate_args": False}
    try:
        metric = getattr(torchmetrics, kind)(**arguments | spec.arguments)
    except (TypeError, ValueError) as error:
        raise StudyError.at(key, f"{spec.name}: {error}") from None
    metric.lrsearch_layout = layout
    return metric


def _classification(name: str, predictions: Tensor, targets: Tensor) -> tuple[str, dict[str, Any]]:
    if predictions.numel() == targets.numel() and predictions.is_floating_point():
        if predictions.dim() == 2 and (labels := predictions.shape[1]) > 1:
            return "flags", {"task": "multilabel", "num_labels": labels, "average": "macro"}
        return "flags", {"task": "binary"}
    if not predictions.is_floating_point():
        raise StudyError.at(("metrics",), f"{name} needs a score for each class, not class numbers")
    is_last = predictions.dim() > 2 and predictions.shape[:-1] == targets.shape
    classes = predictions.shape[-1 if is_last else 1]
    arguments = {"task": "multiclass", "num_classes": classes}
    arguments["average"] = "micro" if name.endswith("accuracy") else "macro"
    if top := re.match(r"top(\d+)", name):
        arguments["top_k"] = min(classes, int(top[1]))
    return "classes_last" if is_last else "classes", arguments


def arranged(metric: Any, predictions: Any, targets: Any) -> tuple[Any, Any]:
    """Predictions and targets in the layout that a named metric expects."""
    match getattr(metric, "lrsearch_layout", None):
        case "values":
            return predictions.reshape(targets.shape).contiguous(), targets.contiguous()
        case "flags":
            return predictions.reshape(targets.shape), (targets > 0.5).long()
        case "classes_last":
            return predictions.flatten(0, -2), targets.flatten()
    return predictions, targets


def flattened(name: str, result: Any) -> dict[str, Any]:
    """A metric's result by column: its own name, or those of its components."""
    if not isinstance(result, Mapping):
        return {name: result}
    return {f"{name}_{part}" if part == "loss" else str(part): v for part, v in result.items()}
