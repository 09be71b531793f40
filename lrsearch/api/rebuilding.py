"""From a stored run back to its study, task and model."""

import copy
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lrsearch.api.result import Result
from lrsearch.config.resolved import needs_python
from lrsearch.config.source import StudySource
from lrsearch.config.tracking import TrackingSettings
from lrsearch.core.errors import InputError
from lrsearch.core.protocols import Export
from lrsearch.core.records import root_arguments
from lrsearch.engine.tasks import TaskMaker
from lrsearch.store.reader import StoredRun
from lrsearch.task import BranchState, Task
from lrsearch.training.copying import copy_task
from lrsearch.training.hyperparameters import HyperparameterSetter
from lrsearch.training.randomness import preserved_randomness
from lrsearch.training.updater import load_optimizer

_OF_THE_OCCASION = ("device", "workers", "devices", "cluster", "max_time")


def source_of(result: Result, task: Any = None) -> StudySource:
    """A run's study, to be run again: here, and without its trackers.

    Of a search, only the dimensions with an `apply` function are kept.
    """
    stored = result._stored
    if result._source:
        data, base = dict(result._source.data), result._source.base
        dimensions = {n: dict(d) for n, d in result._source.validate().search.dimensions.items()}
    else:
        data, base = dict(stored.study), _study_dir(stored)
        space = stored.study["search"]["space"]
        dimensions = space if isinstance(space, dict) else {}
    space = {n: d for n, d in dimensions.items() if isinstance(d, dict) and d.get("apply")}
    data["search"] = {
        "strategy": "fixed",
        "space": {n: d for n, d in space.items() if not needs_python(d)},
    }
    if (task := task or (None if result._source else result._task)) is not None:
        data["task"] = task
    if needs_python(data.get("task")):
        raise InputError(
            f"{stored.folder} was made from Python objects, which a folder cannot hold. "
            "Pass them again as task=lrsearch.Task(...), or name a study file."
        )
    left_out = {*_OF_THE_OCCASION, *TrackingSettings.model_fields}
    return StudySource(
        {k: v for k, v in data.items() if k not in left_out and not needs_python(v)}, base
    )


def _study_dir(stored: StoredRun) -> Path:
    """Where the study's paths start: as seen from the run folder, if both were moved together."""
    options = [(stored.folder / each).resolve() for each in stored.info.study_dirs]
    sections = [stored.study.get(key) or {} for key in ("task", "data", "model")]
    names = [str(s.get("path") or s.get("name", "")).rsplit(":", 1)[0] for s in sections]
    return max(reversed(options), key=lambda base: sum((base / n).exists() for n in names if n))


def rebuild(result: Result, export: Export) -> tuple[nn.Module, Optimizer | None]:
    """The model with these weights, and its optimizer if the task is at hand."""
    stored, values = result._stored, result._stored.values_of("best")
    with preserved_randomness():
        task = _task(result)
        own = task.model if task else copy.deepcopy(result._model)
        model = _built_in(result) if own is None else own
    try:
        model.load_state_dict(export["model"])
    except RuntimeError as error:
        raise InputError(
            f"The model does not fit the weights in {stored.folder}. {error}"
        ) from None
    if task is None:
        return model.eval(), None
    state = BranchState(task.model, task.optimizer, task.loss)
    attributes = {name: value for name, value in values.items() if name.startswith("model.")}
    space = stored.study["search"]["space"]
    applied = {
        n for n in attributes if isinstance(space, dict) and (space.get(n) or {}).get("apply")
    }
    HyperparameterSetter(state, {}, 1).apply(
        state, {n: v for n, v in attributes.items() if n not in applied}
    )
    if export["optimizer"]:
        load_optimizer(task.optimizer, export["optimizer"])
    return model.eval(), task.optimizer


def _task(result: Result) -> Task | None:
    stored = result._stored
    arguments = root_arguments(stored.values_of("best"))
    is_at_hand = not result._source or arguments == root_arguments(stored.info.start)
    if result._task and is_at_hand:
        return copy_task(result._task)
    if not (result._source or result._trust):
        return None
    source = source_of(result)
    return TaskMaker.of(source.validate(), source.base, stored.info.fold)(arguments)


def _built_in(result: Result) -> nn.Module:
    from lrsearch.zoo.build import rebuild_model

    stored = result._stored
    if stored.study.get("task") is not None:
        raise InputError(
            "This run's model is defined by its user's code, which opening a folder never runs. "
            "Use state_dict(), or pass load(..., model=model); or, if you trust the folder as you "
            "would a script, load(..., trust=True)."
        )
    return rebuild_model(source_of(result).validate(), stored.info.about, None)
