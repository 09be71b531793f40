"""Trials of a task on a few batches, before the run starts."""

from lrsearch.training.checks.fast_paths import tune, working_device
from lrsearch.training.checks.fingerprint import (
    batch_fingerprint,
    callback_settings,
    data_fingerprint,
    parameter_shapes,
    pass_fingerprint,
    runners_first_step,
    settings_fingerprint,
)
from lrsearch.training.checks.footprint import (
    Footprint,
    does_not_fit,
    explaining_a_lack_of_memory,
    free_on_host,
    measure,
    plan_for,
    plan_memory,
)
from lrsearch.training.checks.frozen import frozen_in_all, frozen_parameters
from lrsearch.training.checks.inspection import (
    all_targets,
    check_target_is_not_an_input,
    check_task,
    first_output,
    first_training_output,
    gives_logits,
    materialize,
    needs_closure,
    not_a_task,
)
from lrsearch.training.checks.rehearsal import self_check, undoing_trials
from lrsearch.training.checks.value_checks import STEPS, ValueTrials

__all__ = [
    "STEPS",
    "Footprint",
    "ValueTrials",
    "all_targets",
    "batch_fingerprint",
    "callback_settings",
    "check_target_is_not_an_input",
    "check_task",
    "data_fingerprint",
    "does_not_fit",
    "explaining_a_lack_of_memory",
    "first_output",
    "first_training_output",
    "free_on_host",
    "frozen_in_all",
    "frozen_parameters",
    "gives_logits",
    "materialize",
    "measure",
    "needs_closure",
    "not_a_task",
    "parameter_shapes",
    "pass_fingerprint",
    "plan_for",
    "plan_memory",
    "runners_first_step",
    "self_check",
    "settings_fingerprint",
    "tune",
    "undoing_trials",
    "working_device",
]
