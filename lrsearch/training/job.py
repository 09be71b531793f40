"""All that a runner needs, in one piece that can be sent to another process."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from lrsearch.config.study import Study
from lrsearch.config.variant_keys import CLIPPING
from lrsearch.core.envelope import Clock
from lrsearch.core.records import Values, variant_of
from lrsearch.core.stopwatch import Stopwatch
from lrsearch.task import PreparedTask
from lrsearch.training.device.runtime import RuntimeOptions
from lrsearch.training.nested import size_in_bytes
from lrsearch.training.optimizers.hyperparameters import Apply

log = logging.getLogger(__name__)


@dataclass
class Findings:
    """What trying the task has shown. All replicas share it, so that they all act alike.

    Attributes:
        needs_closure: The optimizer's `step` takes a function that computes the loss again.
        calls: How the model takes each shape of batch.
    """

    needs_closure: bool = False
    validation_needs_gradients: bool = False
    validation_needs_autocast: bool = False
    calls: dict[Any, Any] = field(default_factory=dict)
    warnings: set[str] = field(default_factory=set)

    def warn(self, message: str) -> None:
        """Say something once."""
        if message not in self.warnings:
            self.warnings.add(message)
            log.warning("%s", message)


@dataclass(frozen=True)
class TriedVariant:
    """What trying one variant has shown. It may share the loaders of the job's own task.

    `passes` are the `train_length` and `passes_are_even` of its `BatchSource`.
    """

    values: Values
    steps_per_epoch: int
    passes: tuple[int | None, bool]
    shares_training: bool
    shares_validation: bool
    findings: Findings
    model_bytes: int


@dataclass(frozen=True)
class Job:
    """Attributes:
    task: In its initial state, and never changed.
    variant: Makes the task for other values at the root.
    arguments: Those that `task` was made for.
    variants: Those that were tried. Any other gets the loaders of `task`.
    frozen: The parameters that never change, which branches share and snapshots leave out.
    applies: Users' functions for their own dimensions, by name.
    """

    study: Study
    task: PreparedTask
    clock: Clock
    runtime: RuntimeOptions
    variant: Callable[[Values], PreparedTask] | None = None
    arguments: Values = field(default_factory=dict)
    variants: tuple[TriedVariant, ...] = ()
    frozen: frozenset[str] = frozenset()
    applies: Mapping[str, Apply] = field(default_factory=dict)
    train_metrics: Mapping[str, Any] = field(default_factory=dict)
    valid_metrics: Mapping[str, Any] = field(default_factory=dict)
    findings: Findings = field(default_factory=Findings)
    stopwatch: Stopwatch = field(default_factory=Stopwatch)

    @property
    def root_keys(self) -> tuple[str, ...]:
        return tuple(self.arguments)

    @property
    def has_variants(self) -> bool:
        return bool(self.arguments) or self.task.chooses_optimizer

    @property
    def model_bytes(self) -> int:
        """The size of the largest variant's weights."""
        sizes = [each.model_bytes for each in self.variants]
        return max(sizes) if sizes else size_in_bytes(self.task.model.state_dict())

    def tried(self, values: Values) -> TriedVariant | None:
        variant = variant_of(values, self.root_keys)
        return next((each for each in self.variants if each.values == variant), None)

    def for_variant(self, values: Values) -> "Job":
        """The job of a branch with these values, with its own task and steps."""
        variant, task = variant_of(values, self.root_keys), self.task
        if variant and self.variant and (variant != self.arguments or task.chooses_optimizer):
            task = self.variant(variant)
        clipping = {name: variant[name] for name in CLIPPING if name in variant}
        job = replace(self, task=task, study=self.study.model_copy(update=clipping), variants=())
        if not (tried := self.tried(values)):
            return job
        clock = replace(self.clock, steps_per_epoch=tried.steps_per_epoch)
        return replace(job, clock=clock, findings=tried.findings)
