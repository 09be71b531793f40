"""An envelope's function takes a progress. One that was written for steps is refused."""

import math
from pathlib import Path

import pytest

from lrsearch import InputError
from lrsearch.config.envelope_settings import EnvelopeSettings
from lrsearch.engine.jobs import build_envelope


def table_of(function):
    settings = EnvelopeSettings.model_validate({"function": function})
    return build_envelope(settings, 10, 50, 0.1, Path.cwd()).table


@pytest.mark.parametrize(
    "function",
    [
        lambda step: min(1, step / 100),
        lambda step: (1 + math.cos(math.pi * step / 500)) / 2,
        lambda step: min(step**-0.5, step / 1000),
        lambda epoch: 0.1 ** (epoch // 3),
        lambda epoch: 0.95**epoch,
        lambda epoch: 1 - epoch / 10,
        lambda epoch: [1, 0.1][epoch],
    ],
)
def test_a_function_of_steps_or_epochs_is_refused(function):
    with pytest.raises(InputError, match=r"envelope.*progress.*LambdaLR"):
        table_of(function)


@pytest.mark.parametrize(
    "function",
    [
        lambda progress: 1 - progress,
        lambda progress: 0.5,
        lambda progress: 1 + progress,
        lambda progress: math.sqrt(1 - progress),
        lambda progress: math.exp(-progress),
        lambda progress: min(1, 10 * progress),
        lambda progress: 1 - min(progress, 1) / 10,
    ],
)
def test_a_function_of_progress_is_sampled(function):
    assert table_of(function) == tuple(function(step / 500) for step in range(500))
