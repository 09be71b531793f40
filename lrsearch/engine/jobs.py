"""From a study to a job: the task, built and tried, with all that a runner needs."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from lrsearch.config import imports
from lrsearch.config.source import StudySource
from lrsearch.config.study import Study
from lrsearch.core.envelope import Clock, Envelope
from lrsearch.core.records import Choice, RunInfo, Values
from lrsearch.engine.envelopes import build_envelope
from lrsearch.engine.framework_jobs import try_loop, with_scores
from lrsearch.engine.objectives import Columns, find_columns
from lrsearch.engine.tasks import TaskMaker
from lrsearch.task import PreparedTask, Task
from lrsearch.training.branches import check_batch, evaluate, evaluation_mode, scratch_replica
from lrsearch.training.checks import (
    all_targets,
    check_target_is_not_an_input,
    explaining_a_lack_of_memory,
    first_output,
    first_training_output,
    frozen_parameters,
    gives_logits,
    materialize,
    needs_closure,
    self_check,
    tune,
    undoing_trials,
    working_device,
)
from lrsearch.training.data import BatchSource, length_of
from lrsearch.training.device import RuntimeOptions, choose_device, configured, device_for
from lrsearch.training.framework_task import FrameworkTask
from lrsearch.training.job import Job
from lrsearch.training.metrics import Sample, build_metrics, for_metrics
from lrsearch.training.nested import cloned, copied_to
from lrsearch.training.optimizers import own_rates
from lrsearch.training.randomness import preserved_device_randomness, preserved_randomness


@dataclass(frozen=True)
class OpenJob:
    """A job with its batches. `choices` explain its runtime options; `columns` are its scores."""

    job: Job
    batch_source: BatchSource
    choices: dict[str, Choice]
    columns: Columns
    first_batches: Mapping[str, Any]
    maker: TaskMaker


@contextmanager
def open_job(
    source: StudySource,
    arguments: Values,
    *,
    fold: int | None = None,
    earlier: RunInfo | None = None,
    envelope: Envelope | None = None,
    width: int = 1,
    trains: bool = True,
    maker: TaskMaker | None = None,
) -> Iterator[OpenJob]:
    """Build the task, and set torch's flags for it until the block ends.

    Args:
        arguments: The values of one variant, where a search has several.
        earlier: The run that this one continues, whose runtime choices and table reading it keeps.
        envelope: In place of the study's own.
        width: About how many branches will train at once.
        trains: False skips the check before training, for a job that only evaluates.
        maker: One that has made another variant already, and so has read the data.
    """
    study, base = source.validate(), source.base
    with imports.scope(), preserved_randomness(), ExitStack() as stack:
        wanted = study.devices[0] if study.devices else study.device
        choice = choose_device(wanted)
        maker = maker or TaskMaker.of(study, base, fold, earlier)
        maker, original = _made(maker, source, arguments)
        study = maker.study
        choice = device_for(original.model, choice, wanted)
        stack.enter_context(preserved_device_randomness(torch.device(choice.value)))
        task = maker.copy_of(original)
        task.model.cpu()  # it is only copied from, so it takes no room on the device
        tried = None
        if isinstance(task, FrameworkTask):
            tried = try_loop(study, task, choice, wanted)
            task, choice = tried.task, tried.choices["device"]
        elif wanted == "auto" and choice.value != "cpu":
            with undoing_trials(original):
                choice = working_device(study, task, choice)
        device = torch.device("cpu" if tried else choice.value)  # a loop's samples stay on the host

        batch_source = stack.enter_context(
            closing(BatchSource(task, study.seed, device, study.valid_steps))
        )
        batches = {
            "training": batch_source.opening(1)[0],
            "validation": cloned(batch_source.first_validation()),
        }
        steps = study.steps_per_epoch or (tried and tried.task.pass_length)
        if not steps:
            steps = batch_source.count_training(study.epochs or 2)
            # A stored run whose epochs have the length that its loader claims keeps that length.
            if earlier and length_of(task.train_loader) == earlier.steps_per_epoch_of(arguments):
                steps = earlier.steps_per_epoch_of(arguments)
        rate = next(rate for rate in own_rates(task.optimizer) if rate)
        epochs = study.epochs or math.ceil(study.search.budget_epochs or 1)
        own = build_envelope(study.search.envelope, epochs, steps, rate, base)
        clock = Clock(epochs, steps, envelope or own)

        variant = maker.variants(task, arguments)
        job = Job(
            study,
            task,
            clock,
            RuntimeOptions(device),
            variant,
            arguments,
            applies=_applies(study, base),
        )
        if tried:
            job = replace(job, runtime=RuntimeOptions.of(tried.choices), frozen=tried.frozen)
            stack.enter_context(configured(job.runtime, study.deterministic))
            job, columns = with_scores(job, tried.evaluation, base)
            yield OpenJob(job, batch_source, tried.choices, columns, batches, maker)
            return
        materialize(job, batches["validation"])
        with explaining_a_lack_of_memory(job, batch_source), undoing_trials(original) as rollback:
            if trains:
                job.findings.needs_closure = needs_closure(job, batches["training"])
                check_batch(job, batches["training"], "train", 0)
            kept = earlier.choices if earlier else {}
            job, choices = tune(job, batch_source, choice, width, kept)
            stack.enter_context(configured(job.runtime, study.deterministic))
            if trains:
                check_target_is_not_an_input(job, batches["training"])
                self_check(original, job, batches["training"], rollback)
            job, columns = _with_metrics(job, batch_source, batches, base)
            if trains:
                check_batch(job, batches["validation"], "valid", 0)
            frozen = frozen_parameters(job, batch_source)
        batches = copied_to(batches, torch.device("cpu"))
        del original, rollback  # a factory's model would stay in memory for the whole run
        yield OpenJob(replace(job, frozen=frozen), batch_source, choices, columns, batches, maker)


def _made(maker: TaskMaker, source: StudySource, arguments: Values) -> tuple[TaskMaker, Task]:
    """The task, and its maker under the study as the task's own settings complete it."""
    task, seed = maker.original(arguments), maker.study.seed
    settings = task.settings if isinstance(task, PreparedTask) else {}
    maker = replace(maker, study=source.with_defaults(settings).validate())
    # A stored study names the task's seed, so this is how every later call will make the task.
    return maker, task if maker.study.seed == seed else maker.original(arguments)


def _applies(study: Study, base: Path) -> dict[str, Any]:
    return {
        name: imports.resolve(dimension.apply, base, ("search", "space", name, "apply"))
        for name, dimension in study.search.dimensions.items()
        if dimension.apply
    }


def _with_metrics(
    job: Job, batch_source: BatchSource, batches: Mapping[str, Any], base: Path
) -> tuple[Job, Columns]:
    study, task = job.study, job.task
    output, call = first_output(job, batches["validation"])
    outputs = {"train": output, "valid": output}
    if task.eval_step:
        outputs["train"] = first_training_output(job, batches["training"])
    sample = None
    if pair := for_metrics(output, task.postprocess):
        ignored = task.ignore_index
        # Leaving targets out makes a GPU wait, and the labels of built-in data are all there.
        if ignored is None and (task.data_digest is None or getattr(pair[1], "ndim", 0) > 1):
            ignored = getattr(task.loss, "ignore_index", call.ignore_index if call else None)
        loss = call.function if call and not task.postprocess else None
        are_logits = cache(partial(gives_logits, job, batches["validation"]))
        targets = partial(all_targets, job, batch_source)
        sample = Sample(*pair, ignored, loss, are_logits, targets)
    valid = task.metrics if study.metrics is None else study.metrics
    train = next(m for m in (study.train_metrics, task.train_metrics, valid) if m is not None)
    job = replace(
        job,
        valid_metrics=build_metrics(valid, sample, base, ("metrics",)),
        train_metrics=build_metrics(train, sample, base, ("train_metrics",)),
    )
    columns = find_columns(job, outputs)
    wanted = {study.monitor, *study.keep_best_of} - {"valid_loss"}
    if any(columns.keys().isdisjoint({name, f"valid_{name}"}) for name in wanted):
        # One batch need not show every score: AUC needs both classes, for example.
        with evaluation_mode([replica := scratch_replica(job)], "raw", job, batch_source):
            [(scores, _)] = evaluate([replica], batch_source.validation(), "valid", job)
        columns = {**find_columns(job, outputs | {"valid": output | scores}), **columns}
    return job, columns
