"""The arguments that a model is called with, at several batch sizes, for tracing it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

import torch
from torch import nn

from lrsearch.api.opened import OpenedRun
from lrsearch.core.errors import InputError
from lrsearch.engine.jobs import open_stored
from lrsearch.execution.frameworks import Evaluation
from lrsearch.task import Task
from lrsearch.training.framework_task import FrameworkTask
from lrsearch.training.nested import resized, to_host
from lrsearch.training.step import Forward
from lrsearch.zoo.serving.program import Arguments

_BATCHES = 8
"""So many are looked at, to see whether they differ in another size, such as a text's length."""
_EXAMPLE = "Give lrsearch.export a batch of the model's inputs, as example=."


class _Enough(BaseException):
    """Stops the code that has called the model. No handler of that code catches it."""


def calls_like(example: Any) -> list[Arguments]:
    """Calls made of a tensor, a tuple of arguments or a dict of keywords, or a list of those."""

    def arguments(each: Any) -> Arguments:
        if hasattr(each, "keys"):
            return (), dict(each)
        return each if isinstance(each, tuple) else (each,), {}

    return _at_several_sizes(list(map(arguments, example if type(example) is list else [example])))


def calls_in_validation(run: OpenedRun, weights: str, task: Task | None) -> list[Arguments]:
    """What the task's own code gives the model, found by running it on the first batches."""
    if task is None:
        raise InputError(f"The run's data is not at hand, without trust=True (--trust). {_EXAMPLE}")
    if isinstance(task, FrameworkTask):
        calls = _at_several_sizes(_calls_by_the_framework(task))
    else:
        calls = _calls_by_the_step(run, weights, task)
    if not calls:
        raise InputError(f"Validation never calls the model itself, only its parts. {_EXAMPLE}")
    return calls


def _calls_by_the_step(run: OpenedRun, weights: str, task: Task) -> list[Arguments]:
    """The batches are resized before the step, which may put their samples on another axis."""
    calls: list[Arguments] = []

    def note(call: Arguments) -> None:
        calls.append(call)
        raise _Enough

    source = run.source_to_rerun().with_keywords({"checkpoint": None, "device": "cpu"})
    with open_stored(run.stored, source, weights) as opened, torch.no_grad():
        step = task.eval_step or task.step or Forward(task, opened.job).predict
        batches = [each for _, each in islice(opened.batch_source.validation(), _BATCHES)]
        for batch in _at_several_sizes(batches):
            with _watching(task.model, note):
                step(task.model.cpu(), batch)
    return calls


def _calls_by_the_framework(task: FrameworkTask) -> list[Arguments]:
    calls: list[Arguments] = []
    evaluation = Evaluation(wanted=lambda index: index < _BATCHES, is_untrained=True)

    def note(call: Arguments) -> None:
        if len(calls) <= len(evaluation.outputs):  # it is the first call of its batch
            calls.append(call)
        if len(calls) == _BATCHES:
            raise _Enough

    with task.framework.started() as loop, _watching(loop.model, note), loop.entered():
        loop.evaluate(evaluation)
    return calls


def _at_several_sizes(batches: list[Any]) -> list[Any]:
    sized = [(first, size) for first in batches[:1] for size in (3, 1)]
    return [resized(to_host(each), size) for each, size in sized + [(each, 2) for each in batches]]


@contextmanager
def _watching(model: nn.Module, note: Callable[[Arguments], None]) -> Iterator[None]:
    """Pass each call of the model to `note`, which can end the block by raising `_Enough`."""

    def hook(_: nn.Module, args: Any, kwargs: Any) -> None:
        note(to_host((args, kwargs)))

    with model.register_forward_pre_hook(hook, with_kwargs=True, prepend=True), suppress(_Enough):
        yield
