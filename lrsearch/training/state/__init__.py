"""Copying, saving and restoring what a task's objects remember."""

from lrsearch.training.state.attributes import (
    LOSS_PREFIX,
    ExtraState,
    initial_state,
    load_initial,
    modules_in_eval,
    named_parameters,
    restore_optimizer,
    saved_optimizer,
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
    is_stock,
    load_optimizer,
    optimizers_in,
    own_attributes,
)
from lrsearch.training.state.sharing import SharedWeightsChangedError
from lrsearch.training.state.user_code import gradient_hooks, register_gradient_hooks
from lrsearch.training.state.weights import load_where_it_fits
