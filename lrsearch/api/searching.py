"""The public ways to start a search."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from lrsearch.api.launching import default_folder, start
from lrsearch.api.result import Result
from lrsearch.api.tuning import checked, tune_source
from lrsearch.config.source import StudySource
from lrsearch.core.errors import InputError
from lrsearch.task import Task

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer

PathLike = str | os.PathLike[str]
_TASK_KEYWORDS = (
    *("step", "eval_step", "test_loader", "postprocess"),
    *("pretrained", "directions", "class_to_index"),
)


def search(
    model: nn.Module | None = None,
    optimizer: Optimizer | Literal["auto"] | None = None,
    loss: Callable[..., Any] | None = None,
    train_loader: Iterable[Any] | None = None,
    valid_loader: Iterable[Any] | None = None,
    *,
    output: PathLike | None = None,
    resume: bool = True,
    quiet: bool = False,
    **settings: Any,
) -> Result:
    """Search while training a copy of `model`, and return the best weights and their schedule.

    Args:
        optimizer: Or "auto", to have the search choose among AdamW, SGD and Muon.
        output: The run folder, which resumes if it exists. By default a new one under `runs/`.
        resume: False starts a new folder beside an existing one.
        settings: `epochs`, any other key of a study or of its `search:` section, and the keywords
            of `Task`, such as `step`. `task=` takes the place of the five objects.
    """
    source = source_from_objects(model, optimizer, loss, train_loader, valid_loader, settings)
    folder = Path(output) if output else default_folder(str(source.data["name"]), timestamped=True)
    return start(source, folder, resume=resume, quiet=quiet)


def run(
    study: PathLike | Mapping[str, Any],
    *,
    output: PathLike | None = None,
    resume: bool = True,
    quiet: bool = False,
    **settings: Any,
) -> Result:
    """Do what `lrsearch run` does, with a study file or the mapping that one would hold.

    Keywords override the study's keys. The folder is `runs/<name>` unless `output` is given.
    """
    source = source_from_study(study).with_keywords(settings)
    folder = Path(output) if output else None
    if source.data.get("command"):
        return checked(tune_source(source, folder, resume=resume, quiet=quiet))
    return start(source, folder, resume=resume, quiet=quiet)


def source_from_study(study: PathLike | Mapping[str, Any]) -> StudySource:
    return (
        StudySource(study, Path.cwd())
        if isinstance(study, Mapping)
        else StudySource.read(Path(study))
    )


def source_from_objects(
    model: Any, optimizer: Any, loss: Any, train: Any, valid: Any, settings: Mapping[str, Any]
) -> StudySource:
    keywords = {key: value for key, value in settings.items() if key not in _TASK_KEYWORDS}
    objects = {"model": model, "optimizer": optimizer, "train_loader": train, "valid_loader": valid}
    missing = [name for name, value in objects.items() if value is None]
    if "task" in keywords:
        keywords |= {key: settings[key] for key in ("step", "eval_step") if key in settings}
        if optimizer == "auto":
            keywords["optimizer"] = objects.pop("optimizer")
        given = [name for name, value in (objects | {"loss": loss}).items() if value is not None]
        if extra := [*given, *(key for key in settings if key not in keywords)]:
            raise InputError(
                "task= takes the place of the model and all that goes with it, so "
                f"{', '.join(extra)} would be ignored. Give that to the Task."
            )
    elif missing:
        raise InputError(f"Give {', '.join(missing)}; or give task= in place of all five objects.")
    else:
        extras = {key: settings[key] for key in _TASK_KEYWORDS if key in settings}
        keywords["task"] = Task(model, optimizer, loss, train, valid, **extras)
    return StudySource({"name": "search"}, Path.cwd()).with_keywords(keywords)
