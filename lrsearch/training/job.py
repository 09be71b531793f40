"""All that a runner needs, in one piece that can be sent to another process."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from lrsearch.config.study import Study
from lrsearch.core.envelope import Clock
from lrsearch.core.records import Values
from lrsearch.task import PreparedTask
from lrsearch.training.hyperparameters import Apply
from lrsearch.training.runtime import RuntimeOptions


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
