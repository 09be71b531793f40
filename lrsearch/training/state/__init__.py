"""Copying, saving and restoring what a task's objects remember."""

from lrsearch.training.state.attributes import (
    LOSS_PREFIX,
    ExtraState,
    callback_states,
    initial_state,
    load_callbacks,
    load_initial,
    modules_in_eval,
    named_modules,
    named_parameters,
    set_mode,
)
from lrsearch.training.state.averages import average_type, is_running_statistic, running_statistics
from lrsearch.training.state.copying import copy_task
from lrsearch.training.state.encoding import Decoder, Encoder
from lrsearch.training.state.optimizer_state import (
    group_members,
    is_stock,
    load_optimizer,
    optimizers_in,
    own_attributes,
    refill,
    regroup,
)
from lrsearch.training.state.sharing import SharedWeightsChangedError
from lrsearch.training.state.user_code import (
    gradient_hooks,
    has_attributes,
    register_gradient_hooks,
)
from lrsearch.training.state.weights import OtherEntriesError, load_model, match_pruning

__all__ = [
    "LOSS_PREFIX",
    "Decoder",
    "Encoder",
    "ExtraState",
    "OtherEntriesError",
    "SharedWeightsChangedError",
    "average_type",
    "callback_states",
    "copy_task",
    "gradient_hooks",
    "group_members",
    "has_attributes",
    "initial_state",
    "is_running_statistic",
    "is_stock",
    "load_callbacks",
    "load_initial",
    "load_model",
    "load_optimizer",
    "match_pruning",
    "modules_in_eval",
    "named_modules",
    "named_parameters",
    "optimizers_in",
    "own_attributes",
    "refill",
    "register_gradient_hooks",
    "regroup",
    "running_statistics",
    "set_mode",
]
