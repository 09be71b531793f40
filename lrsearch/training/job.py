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


@dataclass(frozen=True)
class Needs:
    """What a task cannot run without, as its trials have shown.

    With a `closure`, the optimizer's `step` takes a function that computes the loss again.
    """

    closure: bool = False
    gradients_in_validation: bool = False
    autocast_in_validation: bool = False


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
    needs: Needs
    model_calls: dict[Any, Any]
    model_bytes: int


@dataclass(frozen=True)
class Job:
    """A task with all that training it takes.

    Attributes:
        task: In its initial state, and never changed.
        variant: Makes the task for other values at the root.
        arguments: Those that `task` was made for.
        variants: Those that were tried. Any other gets the loaders of `task`.
        frozen: The parameters that never change, which branches share and snapshots leave out.
        applies: Users' functions for their own dimensions, by name.
        model_calls: How the model takes each shape of batch. Replicas share it, so that none has to
            try out a wrong call in the middle of training.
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
    needs: Needs = Needs()
    model_calls: dict[Any, Any] = field(default_factory=dict)
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    _warnings: set[str] = field(default_factory=set)

    def warn(self, message: str) -> None:
        """Say something once, however many replicas notice it."""
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning("%s", message)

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
        return replace(job, clock=clock, needs=tried.needs, model_calls=tried.model_calls)
