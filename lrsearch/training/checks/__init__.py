"""Trials of a task on a few batches, before the run starts."""

from lrsearch.training.checks.fast_paths import working_device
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
from lrsearch.training.checks.frozen import frozen_in_all
from lrsearch.training.checks.inspection import (
    check_task,
)
from lrsearch.training.checks.rehearsal import undoing_trials
from lrsearch.training.checks.trials import try_on_the_runner
from lrsearch.training.checks.value_checks import STEPS, ValueTrials

__all__ = [
    "STEPS",
    "Footprint",
    "ValueTrials",
    "batch_fingerprint",
    "callback_settings",
    "check_task",
    "data_fingerprint",
    "does_not_fit",
    "explaining_a_lack_of_memory",
    "free_on_host",
    "frozen_in_all",
    "measure",
    "parameter_shapes",
    "pass_fingerprint",
    "plan_for",
    "plan_memory",
    "runners_first_step",
    "settings_fingerprint",
    "try_on_the_runner",
    "undoing_trials",
    "working_device",
]
