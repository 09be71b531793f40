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


class _Called(BaseException):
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
        raise InputError(
            f"The run's data is not at hand. Pass trust=True (--trust). Or: {_EXAMPLE}"
        )
    calls: list[Arguments] = []
    if isinstance(task, FrameworkTask):
        for number in range(_BATCHES):
            with task.framework.started() as loop, _first_call(loop.model, calls), loop.entered():
                loop.evaluate(Evaluation(wanted=number.__eq__, is_untrained=True))
        calls = _at_several_sizes(calls)
    else:
        source = run.source_to_rerun().with_keywords({"checkpoint": None, "device": "cpu"})
        with open_stored(run.stored, source, weights) as opened:
            batches = [each for _, each in islice(opened.batch_source.validation(), _BATCHES)]
            step: Callable[..., Any] = (
                task.eval_step or task.step or Forward(task, opened.job).predict
            )
            for batch in _at_several_sizes(batches):
                with _first_call(task.model, calls), torch.no_grad():
                    step(task.model.cpu(), batch)
    if not calls:
        raise InputError(f"Validation never calls the model itself, only its parts. {_EXAMPLE}")
    return calls


def _at_several_sizes(batches: list[Any]) -> list[Any]:
    sized = [(first, size) for first in batches[:1] for size in (3, 1)]
    return [resized(to_host(each), size) for each, size in sized + [(each, 2) for each in batches]]


@contextmanager
def _first_call(model: nn.Module, calls: list[Arguments]) -> Iterator[None]:
    """Add the model's first call to `calls`, and leave the block there."""

    def note(_: nn.Module, args: Any, kwargs: Any) -> None:
        calls.append(to_host((args, kwargs)))
        raise _Called

    with model.register_forward_pre_hook(note, with_kwargs=True, prepend=True), suppress(_Called):
        yield
