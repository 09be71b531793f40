"""From a stored run back to its model and optimizer."""

import copy

import torch
from torch import nn

from lrsearch.api.opened import OpenedRun
from lrsearch.config import imports
from lrsearch.core.errors import InputError
from lrsearch.core.protocols import Export
from lrsearch.core.records import OPTIMIZER, Values
from lrsearch.engine.automatic import with_optimizer
from lrsearch.engine.jobs import TaskMaker
from lrsearch.task import BranchState, PreparedTask, Task
from lrsearch.training.optimizers import HyperparameterSetter
from lrsearch.training.randomness import preserved_randomness
from lrsearch.training.state import ExtraState, copy_task, restore_optimizer, set_mode


@imports.scope()
def rebuild(run: OpenedRun, weights: str) -> tuple[nn.Module, Task | None]:
    """A model with these weights, and if the task is at hand, its optimizer and loss as well."""
    stored, values = run.stored, run.stored.values_of(weights)
    export = run.export(weights)
    with preserved_randomness():
        task = _task(run, values)
    if task is None:
        if run.model is None:
            return built_in_model(run, weights), None
        return _loaded(run, export, copy.deepcopy(run.model)), None
    model = _loaded(run, export, task.model, task)
    state = BranchState(model, task.optimizer, task.loss)
    attributes = {name: value for name, value in values.items() if name.startswith("model.")}
    space = stored.study["search"]["space"]
    applied = {
        n for n in attributes if isinstance(space, dict) and (space.get(n) or {}).get("apply")
    }
    HyperparameterSetter(state, {}, 1, stored.info.root_keys).apply(
        state, {n: v for n, v in attributes.items() if n not in applied}
    )
    if export.get("optimizer"):
        restore_optimizer(task, export)
    return model, task


def built_in_model(run: OpenedRun, weights: str) -> nn.Module:
    """The model that the study names, with these weights. It reads no data."""
    from lrsearch.zoo.build import rebuild_model

    if run.stored.study.get("task") is not None:
        raise InputError(
            "This run's model is defined by its user's code, which opening a folder never runs. "
            "Use state_dict(), or pass load(..., model=model); or, if you trust the folder as you "
            "would a script, trust=True (on the command line: --trust)."
        )
    model = rebuild_model(*run.variant(weights), run.code_folder)
    return _loaded(run, run.export(weights), model)


def _loaded(
    run: OpenedRun, export: Export, model: nn.Module, task: Task | None = None
) -> nn.Module:
    state = BranchState(model, task and task.optimizer, task and task.loss)  # type: ignore[arg-type]
    try:
        set_mode(state, training=False)  # first, since a LoRA layer merges its weights in `eval`
        ExtraState(state, next(model.parameters(), torch.empty(0)).device).load_export(export)
    except RuntimeError as error:
        message = f"The model does not fit the weights in {run.stored.folder}. {error}"
        raise InputError(message) from None
    return model


def _task(run: OpenedRun, values: Values) -> Task | None:
    stored, arguments = run.stored, run.stored.info.variant_of(values)
    if isinstance(run.task, Task) and not (run.source and stored.differs_from_the_first(arguments)):
        task = run.task
        name = arguments[OPTIMIZER] if stored.chooses_optimizer else None
        task = copy_task(with_optimizer(task, name) if name else task)
        if isinstance(task, PreparedTask) and task.given_on:  # a search keeps its copy on the host
            task.model.to(task.given_on)
        return task
    if not (run.source or run.trust or run.task):
        return None
    source = run.source_to_rerun()
    return TaskMaker.of(source.validate(), source.base, stored.info.fold, stored.info)(arguments)
