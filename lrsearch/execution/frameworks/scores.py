"""What a framework's loop measures in training and in evaluation, as scores for the history."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from lrsearch.core.records import Scores
from lrsearch.training.job import Job
from lrsearch.training.metrics import Meter
from lrsearch.training.step import ROWS


@dataclass
class Row:
    """The weighted means of a branch's training since its last row of the history.

    Adding to them makes no device wait. A loss that is not finite is only counted, since that of a
    batch without labels is harmless.
    """

    sums: dict[str, tuple[float, float]] = field(default_factory=dict)
    bad_losses: int = 0
    has_diverged: bool = False
    wants_stop: bool = False
    unread: list[tuple[str, Any, float]] = field(default_factory=list)

    def add(self, name: str, value: Any, weight: float) -> None:
        self.unread.append((name, value, weight))

    def means(self) -> Scores:
        for name, value, weight in self.unread:
            if math.isfinite(number := float(value)):
                total, count = self.sums.get(name, (0.0, 0.0))
                self.sums[name] = total + number * weight, count + weight
            else:
                self.bad_losses += name == "loss"
        self.unread = []
        return {name: total / count for name, (total, count) in self.sums.items() if count}


@dataclass
class Evaluation:
    """What to evaluate on. The loop fills in the rest, batch by batch.

    Attributes:
        wanted: Whether to run the batch with this index. A loop that needs all of them ignores it.
        needs_outputs: Whether the outputs should have "predictions" and "targets".
        is_untrained: Whether to tell the framework's hooks that no training has come before.
        before_batch: Called with each batch, and `after_batch` with its output.
        outputs: For each batch its "weight" in rows, and its "loss" if it has one.
        directions: Which way a score improves, where the framework knows.
    """

    split: str = "valid"
    wanted: Callable[[int], bool] = lambda index: True
    needs_outputs: bool = False
    is_untrained: bool = False
    before_batch: Callable[[Any], None] = lambda batch: None
    after_batch: Callable[[dict[str, Any]], None] = lambda output: None
    outputs: list[dict[str, Any]] = field(default_factory=list)
    scores: Scores = field(default_factory=dict)
    directions: dict[str, str] = field(default_factory=dict)

    def add(self, output: dict[str, Any]) -> None:
        self.outputs.append(output)
        self.after_batch(output)

    @property
    def batch_losses(self) -> tuple[float, ...]:
        """A batch without labels has NaN for its loss, and tells no branch from another."""
        losses = (float(output["loss"]) for output in self.outputs if "loss" in output)
        return tuple(0.0 if math.isnan(loss) else loss for loss in losses)


def scores_of(evaluation: Evaluation, job: Job) -> Scores:
    """The framework's own, the study's named metrics, and else the mean of the batches' losses."""
    meter = Meter(job.valid_metrics, None, job, is_training=False)
    for output in evaluation.outputs:
        meter.add(output | {ROWS: output["weight"]})
    scores = meter.read() | evaluation.scores
    return {name: value for name, value in scores.items() if math.isfinite(value)}
