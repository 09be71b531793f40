"""All the trials of a task that the runner will train, in their order."""

import math
import time
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from lrsearch.core.errors import InputError
from lrsearch.core.records import Choice, Columns, direction_of
from lrsearch.task import Task
from lrsearch.training.branches.bad_data import check_batch
from lrsearch.training.branches.evaluation import evaluate, evaluation_mode
from lrsearch.training.branches.scratch import scratch_replica
from lrsearch.training.checks import inspection
from lrsearch.training.checks.fast_paths import choose_options
from lrsearch.training.checks.footprint import explaining_a_lack_of_memory
from lrsearch.training.checks.frozen import frozen_parameters
from lrsearch.training.checks.rehearsal import self_check, undoing_trials
from lrsearch.training.data import BatchSource
from lrsearch.training.device import RuntimeOptions, configured, wait_for
from lrsearch.training.job import Job, Needs
from lrsearch.training.metrics import Meter, MetricInput, build_metrics, for_metrics
from lrsearch.training.nested import cloned
from lrsearch.training.step.forward import components


def try_on_the_runner(
    trial: Job,
    original: Task,
    source: BatchSource,
    batches: Mapping[str, Any],
    device: Choice,
    kept: Mapping[str, Choice],
    base: Path,
    width: int,
    trains: bool,
) -> tuple[Job, dict[str, Choice], Columns]:
    """Refuse a task that a search would not train as its own loop does, and learn how to run it.

    Each trial runs with what the ones before it have found. Returns the complete job, the reasons
    for its runtime options, and its scores. The caller's `original` is left as it was.
    """
    training, validation = batches["training"], batches["validation"]
    inspection.materialize(trial, validation)
    with explaining_a_lack_of_memory(trial, source), undoing_trials(original) as rollback:
        if trains:
            trial = replace(trial, needs=Needs(closure=inspection.needs_closure(trial, training)))
            check_batch(trial, training, "train", 0)
        choices = choose_options(trial, training, device, width, kept)
        trial = replace(trial, runtime=RuntimeOptions.of(choices))
        with configured(trial.runtime, trial.study.deterministic):
            if trains:
                inspection.check_target_is_not_an_input(trial, training)
                self_check(original, trial, training, rollback)
            trial, columns = _with_metrics(trial, source, batches, base)
            if trains:
                check_batch(trial, validation, "valid", 0)
            return replace(trial, frozen=frozen_parameters(trial, source)), choices, columns


def runners_steps(job: Job, source: BatchSource, count: int) -> tuple[float, list[float]]:
    """Train a throwaway replica. Returns its mean loss, and the seconds of each step."""
    with explaining_a_lack_of_memory(job, source):
        replica, seconds = scratch_replica(job), []
        for step in range(count):
            began = time.perf_counter()
            replica.train_step(cloned(source.training(step)), None)
            wait_for(job.runtime.device)
            seconds.append(time.perf_counter() - began)
    loss = replica.meter.mean("loss")
    return math.nan if loss is None else loss, seconds


def _with_metrics(
    job: Job, source: BatchSource, batches: Mapping[str, Any], base: Path
) -> tuple[Job, Columns]:
    study, task = job.study, job.task
    job, output, call = inspection.first_output(job, batches["validation"])
    outputs = {"train": output, "valid": output}
    if task.eval_step:
        outputs["train"] = inspection.first_training_output(job, batches["training"])
    sample = None
    if pair := for_metrics(output, task.postprocess):
        ignored = task.ignore_index
        # Leaving targets out makes a GPU wait, and the labels of built-in data are all there.
        if ignored is None and (task.data_digest is None or getattr(pair[1], "ndim", 0) > 1):
            ignored = getattr(task.loss, "ignore_index", call.ignore_index if call else None)
        loss = call.function if call and not task.postprocess else None
        are_logits = cache(partial(inspection.gives_logits, job, batches["validation"]))
        targets = partial(inspection.all_targets, job, source)
        sample = MetricInput(*pair, ignored, loss, are_logits, targets)
    valid = task.metrics if study.metrics is None else study.metrics
    train = next(m for m in (study.train_metrics, task.train_metrics, valid) if m is not None)
    job = replace(
        job,
        valid_metrics=build_metrics(valid, sample, base, ("metrics",)),
        train_metrics=build_metrics(train, sample, base, ("train_metrics",)),
    )
    columns = _columns(job, outputs)
    wanted = {study.monitor, *study.keep_best_of} - {"valid_loss"}
    if any(columns.keys().isdisjoint({name, f"valid_{name}"}) for name in wanted):
        # One batch need not show every score: AUC needs both classes, for example.
        with evaluation_mode([replica := scratch_replica(job)], "raw", job, source):
            [(scores, _)] = evaluate([replica], source.validation(), "valid", job)
        columns = {**_columns(job, outputs | {"valid": output | scores}), **columns}
    return job, columns


def _columns(job: Job, outputs: Mapping[str, Mapping[str, Any]]) -> Columns:
    """The history's score columns, going by the output for one "train" and one "valid" batch.

    A column has a direction if it is a loss, or if its metric or the task declares one.
    """
    task, columns = job.task, dict[str, Any](train_loss="min")
    for prefix, metrics in (("train", job.train_metrics), ("valid", job.valid_metrics)):
        output = outputs[prefix]
        step = task.step if prefix == "train" else task.eval_step or task.step
        for name in components(output):
            columns[f"{prefix}_{name}"] = direction_of(name) if step else "min"
        for name, metric in metrics.items():
            meter = Meter({name: metric}, task.postprocess, job, is_training=False)
            meter.is_lenient = True
            with warnings.catch_warnings(action="ignore"):  # one batch may lack some classes
                meter.add_predictions(output)
                found = meter.read() or [name]
            columns |= {f"{prefix}_{part}": direction_of(metric=metric) for part in found}
    for name, way in task.directions.items():
        if way not in ("min", "max"):
            raise InputError(f"The task's directions[{name!r}] should be 'min' or 'max': {way!r}.")
        columns |= dict.fromkeys(columns.keys() & {name, f"train_{name}", f"valid_{name}"}, way)
    return columns
