"""From a study to a job. This is where the runner or the task's framework is chosen to train."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch

from lrsearch.config import imports
from lrsearch.config.source import StudySource
from lrsearch.core.envelope import Clock, Envelope
from lrsearch.core.records import Values
from lrsearch.engine.jobs.envelopes import build_envelope
from lrsearch.engine.jobs.framework_job import FrameworkJob, loops_growth, try_loop
from lrsearch.engine.jobs.maker import TaskMaker
from lrsearch.engine.jobs.runner_job import RunnerJob
from lrsearch.engine.jobs.tried_job import OpenJob
from lrsearch.engine.origin import Inherited
from lrsearch.task import PreparedTask, Task
from lrsearch.training.checks import try_on_the_runner, working_device
from lrsearch.training.data import BatchSource, growth
from lrsearch.training.device import RuntimeOptions, choose_device, configured, device_for
from lrsearch.training.framework_task import FrameworkTask
from lrsearch.training.job import Job
from lrsearch.training.nested import cloned, copied_to
from lrsearch.training.optimizers import own_rates
from lrsearch.training.randomness import preserved_device_randomness, preserved_randomness


@contextmanager
def open_job(
    source: StudySource,
    arguments: Values,
    inherited: Inherited = Inherited(),  # noqa: B008 (it is frozen)
    maker: TaskMaker | None = None,
    *,
    envelope: Envelope | None = None,
    width: int = 1,
    trains: bool = True,
) -> Iterator[OpenJob]:
    """Build and try the task, and set torch's flags for it until the block ends.

    Args:
        arguments: The values of one variant, where a search has several.
        maker: One that all variants share, so that the data is read once.
        envelope: In place of the study's own.
        width: About how many branches will train at once.
        trains: False skips the trials of training, for a job that only evaluates.
    """
    study, base, earlier = source.validate(), source.base, inherited.task
    with imports.scope(), preserved_randomness(), ExitStack() as stack:
        wanted = study.devices[0] if study.devices else study.device
        choice = choose_device(wanted)
        maker = maker or TaskMaker.of(study, base, earlier.fold if earlier else None, earlier)
        maker, original = _made(maker, source, arguments)
        study, choice = maker.study, device_for(original.model, choice, wanted)
        stack.enter_context(preserved_device_randomness(torch.device(choice.value)))
        task = maker.copy_of(original)
        task.model.cpu()  # it is only copied from, so it takes no room on the device

        loop = try_loop(study, task, choice, wanted) if isinstance(task, FrameworkTask) else None
        if loop:
            task = loop.task
        elif wanted == "auto":
            choice = working_device(study, original, task, choice)
        device = torch.device("cpu" if loop else choice.value)  # a loop's samples stay on the host
        batch_source = BatchSource(task, study.seed, device, study.valid_steps)
        stack.callback(batch_source.close)
        batches = {
            "training": batch_source.opening(1)[0],
            "validation": cloned(batch_source.first_validation()),
        }

        counted = study.steps_per_epoch or (loop.task.pass_length if loop else None)
        counted = counted or batch_source.count_training(study.epochs or 2)
        steps = counted
        if earlier and inherited.goes_on:  # the first variant's arguments name no optimizer yet
            steps = earlier.steps_per_epoch_of(earlier.start | arguments)
        rate = next(rate for rate in own_rates(task.optimizer) if rate)
        epochs = study.epochs or math.ceil(study.search.budget_epochs or 1)
        own = build_envelope(study.search.envelope, epochs, steps, rate, base)
        applies = {
            name: imports.resolve(dimension.apply, base, ("search", "space", name, "apply"))
            for name, dimension in study.search.dimensions.items()
            if dimension.apply
        }
        trial = Job(
            study=study,
            task=task,
            clock=Clock(epochs, steps, envelope or own),
            runtime=RuntimeOptions(device),
            variant=maker.variants(task, arguments),
            arguments=arguments,
            applies=applies,
        )
        if loop:
            job, choices, columns = loop.completed(trial, base)
        else:
            job, choices, columns = try_on_the_runner(
                trial,
                original,
                batch_source,
                batches,
                choice,
                inherited.choices,
                base,
                width,
                trains,
            )
        del original  # a factory's model would stay in memory for the whole run
        stack.enter_context(configured(job.runtime, study.deterministic))
        batches = copied_to(batches, torch.device("cpu"))
        kind = FrameworkJob if loop else RunnerJob
        yield kind(job, batch_source, choices, columns, batches, maker, counted)


def _made(maker: TaskMaker, source: StudySource, arguments: Values) -> tuple[TaskMaker, Task]:
    """The task, and its maker under the study as the task's own settings complete it."""
    task, seed = maker.original(arguments), maker.study.seed
    settings = task.settings if isinstance(task, PreparedTask) else {}
    maker = replace(maker, study=source.with_defaults(settings).validate())
    # A stored study names the task's seed, so this is how every later call will make the task.
    return maker, task if maker.study.seed == seed else maker.original(arguments)


def pass_growth(maker: TaskMaker, arguments: Values) -> float:
    """How many times as long a pass over all the data is as one over the training data."""
    with imports.scope(), preserved_randomness():
        task = maker.original(arguments)
        return loops_growth(task) if isinstance(task, FrameworkTask) else growth(task)
