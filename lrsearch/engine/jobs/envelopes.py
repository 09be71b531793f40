"""From a study's envelope to the plain one that runners and stored schedules use."""

import inspect
import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from lrsearch.config import imports
from lrsearch.config.envelope_settings import EnvelopeSettings
from lrsearch.core.envelope import Envelope
from lrsearch.core.errors import StudyError

_KEY = ("search", "envelope")
_MOST_SAMPLES = 100_000
_FLAT = 4
"""A function that varies this many times more beyond 1 than before it was written for steps."""
_PROGRESS = (
    "An envelope's function takes the share of the run that is done; if yours does, have it use "
    "min(progress, 1). Give a function of the step or epoch as a scheduler, in a LambdaLR"
)


def build_envelope(
    settings: EnvelopeSettings,
    epochs: int,
    steps_per_epoch: int,
    rate: float = 1.0,
    base: Path = Path(),
) -> Envelope:
    total = epochs * steps_per_epoch
    settings = settings.over(total)
    assert settings.name != "auto"
    if settings.name == "function":
        function = imports.resolve(settings.function, base, _KEY)
        count = min(total, _MOST_SAMPLES)
        table = _table([_factor(function, index / count) for index in range(count)], settings)
        for unit, length in (("step", total), ("epoch", epochs)):
            if _spread_over(function, length) > _FLAT * (max(table.table) - min(table.table)):
                message = f"hardly changes over a progress from 0 to 1, but does over the {unit}s"
                raise StudyError.at(_KEY, f"{message} of the run. {_PROGRESS}")
        return table
    if settings.name == "scheduler":
        factory = imports.resolve(settings.scheduler, base, _KEY)
        factors = _scheduled(factory, epochs if settings.interval == "epoch" else total, rate)
        return _table(factors[:: math.ceil(len(factors) / _MOST_SAMPLES)], settings)
    shared = settings.model_dump(include={"warmup", "final", "power", "cycles", "factor", "decay"})
    milestones = tuple(epoch / epochs for epoch in settings.milestones)
    return Envelope(settings.name, milestones=milestones, **shared)


def _factor(function: Callable[[float], Any], progress: float) -> Any:
    try:
        return function(progress)
    except (ArithmeticError, TypeError) as error:  # it divides by the step, or indexes with it
        message = f"fails at a progress of {progress:.3g} ({error}). {_PROGRESS}"
        raise StudyError.at(_KEY, message) from error


def _spread_over(function: Callable[[float], Any], length: int) -> float:
    """How much the function varies over 0, 1... `length`; 0 unless it gives factors up to 1."""
    try:
        factors = [float(function(at)) for at in range(0, length, math.ceil(length / 1000))]
    except Exception:  # it is not meant for these
        return 0
    return max(factors) - min(factors) if all(0 <= each <= 1 for each in factors) else 0


def _scheduled(factory: Callable[..., Any], count: int, rate: float) -> list[float]:
    """What a scheduler does to the rate of a stand-in optimizer."""
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=rate, momentum=0.9)
    required = [p for p in inspect.signature(factory).parameters.values() if p.default is p.empty]
    scheduler = factory(optimizer, count) if len(required) > 1 else factory(optimizer)
    if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
        raise StudyError.at(
            _KEY, "must be a fixed shape; to lower the rate on a plateau, use greedy"
        )
    factors = [optimizer.param_groups[0]["lr"] / rate]
    with warnings.catch_warnings(action="ignore"):  # that the stand-in itself is never stepped
        for _ in range(count - 1):
            scheduler.step()
            factors.append(optimizer.param_groups[0]["lr"] / rate)
    return factors


def _table(factors: list[Any], settings: EnvelopeSettings) -> Envelope:
    for index, factor in enumerate(factors):
        if factor is None or not 0 <= factor < math.inf:
            where = f"{index / len(factors):.0%} of the run"
            raise StudyError.at(_KEY, f"gives the factor {factor} at {where}; it must be 0 or more")
    return Envelope("table", settings.warmup, table=tuple(map(float, factors)))
