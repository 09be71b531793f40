"""Telling a TrainerCallback that only logs or saves from one that may alter training."""

from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import Trainer

from lrsearch.adapters.reading import change_by, own_methods
from lrsearch.adapters.support import SupportReport
from lrsearch.adapters.whose_code import (
    assigns_globals,
    closure_cells,
    global_names,
    is_users,
    outside_variables,
)

_UNLISTED = (
    *("DefaultFlowCallback", "PrinterCallback", "ProgressCallback", "NotebookProgressCallback"),
    *("JITCheckpointCallback", "EarlyStoppingCallback"),
)
"""Other notes cover these: logs, checkpoints and early stopping."""
_TRAINING_KINDS = (Trainer, nn.Module, Optimizer, LRScheduler, Tensor)
_CONSTANTS = (bool, int, float, str, tuple, type, type(None), ModuleType, FunctionType)


def review_callbacks(trainer: Any, report: SupportReport) -> None:
    variables = _used_in_training(trainer)
    for callback in trainer.callback_handler.callbacks:
        name = type(callback).__name__
        if change := _change_by(callback, variables):
            report.refuse(
                name,
                f"{change}, so it may alter training. If it does not, take it off with "
                f"trainer.remove_callback({name}). If it does, rewrite it as a lrsearch.Callback.",
            )
        elif name not in _UNLISTED:
            report.leave_out(name)


def _change_by(callback: Any, variables: dict[str, Any]) -> str | None:
    used = {id(value) for value in variables.values() if not isinstance(value, _CONSTANTS)}
    if id(callback) in used:
        return "the Trainer's own code uses it"
    for name, method in own_methods(callback).items():
        both = [n for n in global_names(method) if isinstance(variables.get(n), int | float)]
        if both and assigns_globals(method):
            return f"its {name} may set {both[0]}"
    return change_by(callback, lambda each: isinstance(each, _TRAINING_KINDS) or id(each) in used)


def _used_in_training(trainer: Any) -> dict[str, Any]:
    """The Trainer's attributes, and the outside variables of the user's training code."""
    found = dict(vars(trainer))
    for kind in filter(is_users, {type(trainer), *map(type, trainer.model.modules())}):
        found |= outside_variables(kind)
    for function in (trainer.compute_loss_func, trainer.data_collator):
        if isinstance(function, FunctionType):
            found |= {name: cell.cell_contents for name, cell in closure_cells(function)}
            found |= {name: function.__globals__[name] for name in global_names(function)}
    return found
