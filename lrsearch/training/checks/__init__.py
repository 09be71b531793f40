"""Trials of a task on a few batches, before the run starts."""

from lrsearch.training.checks.fast_paths import working_device
from lrsearch.training.checks.fingerprint import (
    batch_fingerprint,
    callback_settings,
    data_fingerprint,
    pass_fingerprint,
    runners_first_step,
    settings_fingerprint,
)
from lrsearch.training.checks.footprint import (
    Footprint,
    does_not_fit,
    measure,
    plan_for,
    plan_memory,
)
from lrsearch.training.checks.frozen import frozen_in_all
from lrsearch.training.checks.inspection import check_task
from lrsearch.training.checks.runner_trials import runners_steps, try_on_the_runner
from lrsearch.training.checks.value_checks import ValueTrials

__all__ = [
    "Footprint",
    "ValueTrials",
    "batch_fingerprint",
    "callback_settings",
    "check_task",
    "data_fingerprint",
    "does_not_fit",
    "frozen_in_all",
    "measure",
    "pass_fingerprint",
    "plan_for",
    "plan_memory",
    "runners_first_step",
    "runners_steps",
    "settings_fingerprint",
    "try_on_the_runner",
    "working_device",
]
