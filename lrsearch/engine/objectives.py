"""Which columns a task gives, and which way each of them improves."""

import logging
import warnings
from collections.abc import Mapping
from typing import Any, Literal

from lrsearch.config.study import Study
from lrsearch.core.errors import Key, StudyError, did_you_mean
from lrsearch.core.records import Objective
from lrsearch.training.forward import components
from lrsearch.training.framework import FrameworkTask
from lrsearch.training.job import Job
from lrsearch.training.meter import Meter

log = logging.getLogger(__name__)

Direction = Literal["min", "max"]
Columns = Mapping[str, Direction | None]

_RISING = ("accuracy", "acc", "f1", "precision", "recall", "auroc", "auc", "iou", "dice", "r2")
_FALLING = ("loss", "error", "mae", "mse", "rmse", "perplexity", "nll")


def find_columns(job: Job, outputs: Mapping[str, Mapping[str, Any]]) -> Columns:
    """The history's score columns, going by the output for one "train" and one "valid" batch."""
    task, columns = job.task, dict[str, Any](train_loss="min")
    for prefix, metrics in (("train", job.train_metrics), ("valid", job.valid_metrics)):
        output, step = (
            outputs[prefix],
            task.step if prefix == "train" else task.eval_step or task.step,
        )
        columns |= {
            f"{prefix}_{n}": guess_direction(n) if step else "min" for n in components(output)
        }
        for name, metric in metrics.items():
            meter = Meter({name: metric}, task.postprocess, job, is_training=False)
            meter.is_lenient = True
            with warnings.catch_warnings(action="ignore"):  # one batch may lack some classes
                meter.add_predictions(output)
                found = meter.read() or [name]
            rises = getattr(metric, "higher_is_better", None)
            known = None if rises is None else "max" if rises else "min"
            columns |= {f"{prefix}_{part}": known or guess_direction(part) for part in found}
    if isinstance(task, FrameworkTask):
        columns.pop("valid_loss", None)  # only the whole pass tells whether there is one
        scores = task.find_scores(job).items()
        columns |= {f"valid_{name}": way or guess_direction(name) for name, way in scores}
    return columns


def objectives_for(study: Study, columns: Columns) -> dict[str, Objective]:
    """What weights are kept by: the monitor as "best", and each of `keep_best_of`."""
    if study.search.all_data:
        for key in ("keep_best_of", "average_best"):
            if getattr(study, key):
                raise StudyError.at((key,), "needs validation scores, and all_data leaves none")
        return {"best": Objective("train_loss")}
    monitor = _monitor(study, columns)
    objectives = {"best": _objective(monitor, study.direction, columns, ("monitor",))}
    for place, name in enumerate(study.keep_best_of):
        other = _objective(name, None, columns, ("keep_best_of", place))
        objectives[f"best-{other.monitor}"] = other
    return objectives


def _monitor(study: Study, columns: Columns) -> str:
    """A task without a validation loss goes by the score that is most like one."""
    scores = [name for name in columns if name.startswith("valid_")]
    if study.monitor != "valid_loss" or "valid_loss" in scores or not scores:
        return study.monitor
    chosen = min(scores, key=lambda n: (not columns[n], columns[n] != "min", "total" not in n))
    log.warning("There is no valid_loss, so %s picks winners. To choose, set `monitor`.", chosen)
    return chosen


def _objective(name: str, given: Direction | None, columns: Columns, key: Key) -> Objective:
    monitor = name if name in columns else f"valid_{name}"
    if monitor not in columns:
        raise StudyError.at(key, f"the task gives no {name!r}{did_you_mean(name, columns)}")
    if not (direction := given or columns[monitor]):
        raise StudyError.at(key, f"is {monitor} better high or low? Set direction to max or min")
    return Objective(monitor, direction)


def guess_direction(name: str) -> Direction | None:
    words = name.lower().split("_")
    if any(word in _FALLING for word in words):
        return "min"
    return "max" if any(word in _RISING for word in words) else None
