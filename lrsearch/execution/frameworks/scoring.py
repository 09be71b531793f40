"""From a framework's evaluation to the scores of the history."""

import math

from lrsearch.core.records import Scores
from lrsearch.execution.frameworks.paused_loop import Evaluation
from lrsearch.training.framework_task import FrameworkTask
from lrsearch.training.job import Job
from lrsearch.training.metrics import Meter
from lrsearch.training.step import ROWS


def evaluation_for(job: Job, split: str, is_partial: bool = False) -> Evaluation:
    assert isinstance(job.task, FrameworkTask)
    evaluation = Evaluation(split, needs_outputs=bool(job.valid_metrics))
    # Only the first variant has a subset, and all must be scored on the same data.
    if is_partial and not job.arguments and (subset := job.task.valid_subset):
        evaluation.wanted = subset.__contains__
    return evaluation


def scores_of(evaluation: Evaluation, job: Job) -> Scores:
    """The framework's own, the study's named metrics, and else the mean of the batches' losses."""
    meter = Meter(job.valid_metrics, None, job, is_training=False)
    for output in evaluation.outputs:
        meter.add(output | {ROWS: output["weight"]})
    scores = meter.read() | evaluation.scores
    return {name: value for name, value in scores.items() if math.isfinite(value)}


def batch_losses(evaluation: Evaluation) -> tuple[float, ...]:
    """A batch without labels has NaN for its loss, and tells no branch from another."""
    losses = (float(output["loss"]) for output in evaluation.outputs if "loss" in output)
    return tuple(0.0 if math.isnan(loss) else loss for loss in losses)
