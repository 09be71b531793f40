"""Copying, saving and restoring what a task's objects remember."""

from lrsearch.training.state.attributes import (
    LOSS_PREFIX,
    ExtraState,
    initial_state,
    load_initial,
    modules_in_eval,
    named_parameters,
    set_mode,
    with_changes,
)
from lrsearch.training.state.averages import (
    MovingAverage,
    WindowMean,
    average_type,
    is_running_statistic,
)
from lrsearch.training.state.copying import copy_task
from lrsearch.training.state.loop_state import LoopBackup, LoopState
from lrsearch.training.state.optimizer_state import (
    group_members,
    is_stock,
    load_optimizer,
    optimizers_in,
    own_attributes,
    regroup,
)
from lrsearch.training.state.sharing import SharedWeightsChangedError
from lrsearch.training.state.user_code import gradient_hooks, register_gradient_hooks
from lrsearch.training.state.weights import load_where_it_fits

__all__ = [
    "LOSS_PREFIX",
    "ExtraState",
    "LoopBackup",
    "LoopState",
    "MovingAverage",
    "SharedWeightsChangedError",
    "WindowMean",
    "average_type",
    "copy_task",
    "gradient_hooks",
    "group_members",
    "initial_state",
    "is_running_statistic",
    "is_stock",
    "load_initial",
    "load_optimizer",
    "load_where_it_fits",
    "modules_in_eval",
    "named_parameters",
    "optimizers_in",
    "own_attributes",
    "register_gradient_hooks",
    "regroup",
    "set_mode",
    "with_changes",
]
