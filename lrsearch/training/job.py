"""All that a runner needs, in one piece that can be sent to another process."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from lrsearch.config.study import Study
from lrsearch.core.envelope import Clock
from lrsearch.core.records import Values
from lrsearch.core.stopwatch import Stopwatch
from lrsearch.task import PreparedTask
from lrsearch.training.hyperparameters import Apply
from lrsearch.training.runtime import RuntimeOptions

log = logging.getLogger(__name__)


@dataclass
class Findings:
    """What trying the task has shown. All replicas share it, so that they all act alike.

    Attributes:
        needs_closure: The optimizer's `step` takes a function that computes the loss again.
        needs_whole_validation: The task's own code scores a pass, and may fail on part of one.
        step_sums: The training step's loss is a sum over its batch. None until it has run.
        step_is_uneven: The training step's loss is not a mean over rows, or a fixed multiple.
        step_asserts: The training step calls a function that a NaN would make kill the GPU.
        calls: How the model takes each shape of batch.
    """

    needs_closure: bool = False
    validation_needs_gradients: bool = False
    validation_needs_autocast: bool = False
    needs_whole_validation: bool = False
    step_sums: bool | None = None
    step_is_uneven: bool = False
    step_asserts: bool = False
    calls: dict[Any, Any] = field(default_factory=dict)
    warnings: set[str] = field(default_factory=set)

    def warn(self, message: str) -> None:
        """Say something once."""
        if message not in self.warnings:
            self.warnings.add(message)
            log.warning("%s", message)


@dataclass(frozen=True)
class Job:
    """Attributes:
    task: In its initial state, and never changed. Its loaders also serve every variant.
    variant: Makes the task for other arguments of the task factory.
    frozen: The parameters that never change, which branches share and snapshots leave out.
    applies: Users' functions for their own dimensions, by name.
    """

    study: Study
    task: PreparedTask
    clock: Clock
    runtime: RuntimeOptions
    variant: Callable[[Values], PreparedTask] | None = None
    frozen: frozenset[str] = frozenset()
    applies: Mapping[str, Apply] = field(default_factory=dict)
    train_metrics: Mapping[str, Any] = field(default_factory=dict)
    valid_metrics: Mapping[str, Any] = field(default_factory=dict)
    findings: Findings = field(default_factory=Findings)
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
