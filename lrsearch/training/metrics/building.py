"""Metrics from names, torchmetrics objects or functions."""

import copy
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from lrsearch.config import imports
from lrsearch.config.settings import Spec, as_list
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


@dataclass(frozen=True)
class MetricInput:
    """One batch as metrics see it, and ways to find out what one batch cannot show.

    Attributes:
        loss: The name of the function of torch that made its loss.
        are_logits: Whether the predictions can lie outside of 0 to 1.
        all_targets: Those of every validation batch.
    """

    predictions: Any
    targets: Any
    ignore_index: int | None = None
    loss: str | None = None
    are_logits: Callable[[], bool] = lambda: True
    all_targets: Callable[[], Iterable[Tensor]] = tuple


def build_metrics(wanted: Any, sample: MetricInput | None, base: Path, key: Key) -> dict[str, Any]:
    """Metrics by name. Those that were named are set up to suit the `sample`.

    These get a `lrsearch_layout`, and any that needs probabilities gets a `lrsearch_squash`.
    """
    metrics = {}
    for place, (name, item) in enumerate(_entries(wanted)):
        item = Spec(name=item) if isinstance(item, str) else item
        item = _spec(item, (*key, place)) if isinstance(item, Mapping) else item
        if sample is None:
            raise StudyError.at(key, "need the step to return predictions and targets")
        if isinstance(item, Spec) and item.name in METRICS:
            name, metric = name or item.name, _named(item, sample, (*key, place))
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
            if (squash := _squash_for(metric)) and sample.are_logits():
                metric.lrsearch_squash = squash
        metrics[name] = metric
    return metrics


def _squash_for(metric: Any) -> str | None:
    """What turns logits into the probabilities that one of torchmetrics' own classes needs.

    Left to itself, it takes any batch that happens to lie within 0 and 1 for probabilities.
    """
    update = type(metric).update
    if not update.__module__.startswith("torchmetrics.classification"):
        return None
    if update.__qualname__.startswith(("Binary", "Multilabel")):
        return "sigmoid"
    return "softmax" if hasattr(metric, "thresholds") or hasattr(metric, "n_bins") else None


def is_stateful(metric: Any) -> bool:
    return hasattr(metric, "metric_state")


def _entries(wanted: Any) -> list[tuple[str | None, Any]]:
    """(name, metric) pairs from a list, a mapping or a MetricCollection, or a list of those."""
    if hasattr(wanted, "items") and "name" not in wanted:
        return list(wanted.items())
    if isinstance(wanted, Mapping):
        return [(None, wanted)]
    entries: list[tuple[str | None, Any]] = []
    for item in as_list(wanted):
        is_pair = isinstance(item, tuple | list) and len(item) == 2
        entries += _entries(item) if hasattr(item, "items") else [item if is_pair else (None, item)]
    return entries


def _spec(given: Mapping[str, Any], key: Key) -> Spec:
    if not isinstance(given.get("name"), str):
        raise StudyError.at(key, "should have a name, as in {name: f1, average: micro}")
    return Spec.model_validate(dict(given))


def _name_of(metric: Any) -> str:
    metric = getattr(metric, "func", metric)
    name = getattr(metric, "__name__", type(metric).__name__).strip("<>")
    name = re.sub(r"^(Multiclass|Multilabel|Binary)", "", name)
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


def _named(spec: Spec, sample: MetricInput, key: Key) -> Any:
    import torchmetrics  # slow to import, and many runs have no metric

    if not (isinstance(sample.predictions, Tensor) and isinstance(sample.targets, Tensor)):
        raise StudyError.at(key, f"{spec.name} needs a tensor each of predictions and targets")
    arguments: dict[str, Any]
    if spec.name in _REGRESSION or spec.name == "r2":
        kind = _REGRESSION.get(spec.name, "R2Score")
        arguments = {"squared": False} if spec.name == "rmse" else {}
        layout = "values"
    else:
        kind = _CLASSIFICATION.get(spec.name, "Accuracy")
        layout, arguments = _classification(spec.name, sample)
        # Checking each batch's values would make a GPU wait at every step.
        arguments |= {"ignore_index": sample.ignore_index, "validate_args": False}
    try:
        metric = getattr(torchmetrics, kind)(**arguments | spec.arguments)
    except (TypeError, ValueError) as error:
        raise StudyError.at(key, f"{spec.name}: {error}") from None
    metric.lrsearch_layout = layout
    return metric


def _classification(name: str, sample: MetricInput) -> tuple[str, dict[str, Any]]:
    predictions, targets = sample.predictions, sample.targets
    if not predictions.is_floating_point():
        raise StudyError.at(("metrics",), f"{name} needs a score for each class, not class numbers")
    is_last = predictions.dim() > 2 and predictions.shape[:-1] == targets.shape
    if (axis := _axis_of_probabilities(sample)) is not None:
        is_last = axis == -1
    elif predictions.numel() == targets.numel():
        if predictions.dim() == 2 and (labels := predictions.shape[1]) > 1:
            return "flags", {"task": "multilabel", "num_labels": labels, "average": "macro"}
        return "flags", {"task": "binary"}
    classes = predictions.shape[-1 if is_last else 1]
    arguments = {"task": "multiclass", "num_classes": classes}
    arguments["average"] = "micro" if name.endswith("accuracy") else "macro"
    if top := re.match(r"top(\d+)", name):
        arguments["top_k"] = min(classes, int(top[1]))
    return "classes_last" if is_last else "classes", arguments


def _axis_of_probabilities(sample: MetricInput) -> int | None:
    """Where the classes are, if targets are soft or one-hot rather than a flag for each label."""
    targets, loss = sample.targets, sample.loss or ""
    if targets.shape != sample.predictions.shape or targets.dim() < 2:
        return None
    if loss == "cross_entropy":
        return 1
    # Under a binary loss, rows that happen to hold a single 1 are still flags.
    if loss.startswith("binary") and bool(((targets == 0) | (targets == 1)).all()):
        return None

    def adds_up_to_one(axis: int) -> bool:
        def fits(each: Tensor) -> bool:
            return bool((each.float().sum(axis) - 1).abs().max() < 1e-2)

        return targets.shape[axis] > 1 and fits(targets) and all(map(fits, sample.all_targets()))

    return next(filter(adds_up_to_one, (1, -1)), None)
