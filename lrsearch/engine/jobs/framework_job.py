"""The job of a task that a framework trains. Its own loop is tried, in place of the runner's."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, Self, cast

import torch

from lrsearch.config.study import Study
from lrsearch.core.errors import InputError, StudyError
from lrsearch.core.records import Choice, Columns, direction_of
from lrsearch.engine.jobs.tried_job import OpenJob
from lrsearch.execution.frameworks import (
    Evaluation,
    FrameworkExecutor,
    FrameworkLoop,
    LoopSettings,
    LoopValueTrials,
    loops_first_step,
    scores_of,
    try_steps,
)
from lrsearch.training.data import length_of, representative_batches
from lrsearch.training.device import RuntimeOptions, threads_for
from lrsearch.training.framework_task import FrameworkTask
from lrsearch.training.job import Job
from lrsearch.training.metrics import MetricInput, build_metrics, for_metrics
from lrsearch.training.nested import copied_to, size_in_bytes

_SAMPLE_BATCHES, _SAMPLE_BYTES = 200, 8 * 2**20
"""So much of the start of the data is kept, by which a resume notices other data."""
_UNUSED = {
    "step": "the framework's own training step runs",
    "eval_step": "the framework's own evaluation runs",
    "precise_bn": "only the framework's own loop runs training batches",
}


@dataclass(frozen=True)
class _Samples:
    """The first batches of some data, as a loader that may have the length of all of it."""

    batches: list[Any]
    length: int

    @classmethod
    def of(cls, batches: Iterable[Any], length: int = 0) -> Self:
        kept, size = [], 0
        for batch in islice(batches, _SAMPLE_BATCHES):
            kept.append(copied_to(batch, torch.device("cpu")))
            if (size := size + size_in_bytes(batch)) > _SAMPLE_BYTES:
                break
        return cls(kept, length or len(kept))

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches)

    def iterate(self, seed: int, start: int, device: Any) -> Iterator[Any]:
        return iter(self.batches[start:])


@dataclass(frozen=True)
class TriedLoop:
    """The task with samples of its data, and a first evaluation of its starting weights."""

    task: FrameworkTask
    choices: dict[str, Choice]
    evaluation: Evaluation

    @property
    def frozen(self) -> frozenset[str]:
        """The parameters without gradients, each with what a quantizer stores beside it."""
        model = self.task.model
        named = model.named_parameters(remove_duplicate=False)
        fixed = {name for name, parameter in named if not parameter.requires_grad}
        stems = tuple(f"{name}." for name in fixed)
        return frozenset(key for key in model.state_dict() if key in fixed or key.startswith(stems))

    def completed(self, trial: Job, base: Path) -> tuple[Job, dict[str, Choice], Columns]:
        """The complete job, the reasons for its runtime options, and its scores."""
        first, named = self.evaluation, trial.study.metrics or ()
        pair = for_metrics(first.outputs[0], None) if first.outputs else None
        metrics = build_metrics(named, pair and MetricInput(*pair), base, ("metrics",))
        runtime = RuntimeOptions.of(self.choices)
        job = replace(trial, runtime=runtime, frozen=self.frozen, valid_metrics=metrics)
        columns = dict[str, Any](train_loss="min")
        for name in [*scores_of(first, job), *first.scores, *metrics]:
            way = direction_of(name, metrics.get(name)) or first.directions.get(name)
            columns[f"valid_{name}"] = way
        return job, self.choices, columns


class FrameworkJob(OpenJob):
    takes_other_loaders = stores_a_large_base = False

    def runner(self) -> FrameworkExecutor:
        return FrameworkExecutor(self.job)

    def try_steps(self, count: int) -> tuple[float, list[float]]:
        trial = try_steps(self.job, count)
        return trial.loss, trial.seconds

    def first_step(self) -> dict[str, float]:
        return loops_first_step(self.job)

    def value_trials(self) -> AbstractContextManager[LoopValueTrials]:
        return nullcontext(LoopValueTrials(self.job, (), None))

    def can_score_a_part(self) -> bool:
        return cast(FrameworkTask, self.job.task).valid_subset is not None


def try_loop(study: Study, task: FrameworkTask, found: Choice, wanted: str) -> TriedLoop:
    """`found` is the device for the one that is `wanted`, which the Trainer's own may overrule."""
    for key, reason in _UNUSED.items():
        if getattr(study, key):
            raise StudyError.at((key,), f"does not go with this task: {reason}")
    framework = task.framework
    if wanted == "auto" and framework.has_device:
        found = Choice(str(framework.settings.device), "the Trainer's")
    choices = _choices(study, found)
    settings = LoopSettings.of(study, RuntimeOptions.of(choices))
    with framework.started(settings) as loop:
        task = replace(task, pass_length=loop.pass_length())
        if not (study.steps_per_epoch or task.pass_length):
            raise InputError("The training data has no length or end: set steps_per_epoch.")
        loop.enter_pass()
        evaluation = _first_evaluation(loop, needs_outputs=bool(study.metrics))
        with loop.entered():
            train, valid = loop.loaders()
            count = sum(length_of(each) or 0 for each in valid)
            samples = _Samples.of(train), _Samples.of(chain(*valid), count)
            task = replace(task, train_loader=samples[0], valid_loader=samples[1])
            if framework.can_score_a_part and len(valid) == 1:
                task = replace(task, valid_subset=_subset(valid[0], count, study))
    return TriedLoop(task, choices, evaluation)


def _choices(study: Study, device: Choice) -> dict[str, Choice]:
    own = Choice(False, "the framework runs its own loop")
    is_auto = study.precision == "auto"
    uses_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return {
        "device": device,
        "precision": Choice("fp32" if is_auto else study.precision, "as the Trainer has it"),
        **dict.fromkeys(("channels_last", "fused", "stack"), own),
        "tf32": Choice(uses_tf32 if study.tf32 == "auto" else study.tf32, "as set"),
        "threads": threads_for(study),
    }


def _first_evaluation(loop: FrameworkLoop, needs_outputs: bool) -> Evaluation:
    """It shows which scores there are, on one batch where that is enough."""
    evaluation = Evaluation(wanted=lambda index: not index, needs_outputs=needs_outputs)
    with loop.entered():
        try:
            loop.evaluate(evaluation)
        except InputError:
            raise
        except Exception:  # a hook may count on training having come first, unless it is told
            loop.evaluate(evaluation := replace(evaluation, is_untrained=True, outputs=[]))
    return evaluation


def _subset(loader: Iterable[Any], count: int, study: Study) -> frozenset[int] | None:
    count = min(count, study.valid_steps or count)
    found = representative_batches(islice(loader, count), count, study.search.rung_data)
    return frozenset(found) if found else None


def loops_growth(task: FrameworkTask) -> float:
    """How many times as long a pass over all the data is as one over the training data."""
    with task.framework.started(replace(task.framework.settings, all_data=True)) as loop:
        return (loop.pass_length() or 1) / (task.pass_length or 1)
