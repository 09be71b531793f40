"""Random numbers that depend only on the study's seed and the step.

Each batch is loaded, and each step taken, under a seed derived from the study's seed and the step.
So siblings see the same shuffles and dropout masks, validation has no effect on training, and a
snapshot needs no generator state to resume in the middle of an epoch.
"""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

_CPU = torch.device("cpu")
_LOADER_PARTS = ("dataset", "datasets", "transform", "transforms", "sampler", "batch_sampler")
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def seed_globals(seed: int, device: torch.device | None = None) -> None:
    """Seed torch, NumPy and `random`. (`torch.manual_seed` is too slow to call at every step.)"""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    if device is None or device == _CPU:
        return
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


@contextmanager
def seeded_for_construction(seed: int, on_gpus: bool) -> Iterator[None]:
    """Seed the CPU, and for the time being each GPU, since a task may be made on any of them."""
    seed_globals(seed)
    gpus = []
    if on_gpus and torch.cuda.is_initialized():
        gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    elif on_gpus and torch.backends.mps.is_available():
        gpus = [torch.device("mps")]
    with ExitStack() as stack:
        for gpu in gpus:
            stack.enter_context(preserved_device_randomness(gpu))
            seed_globals(seed, gpu)
        yield


def own_generators(holder: Any, depth: int = 4) -> list[Any]:
    """The generators that a loader, sampler or data set keeps for itself."""
    found = []
    for name, value in getattr(holder, "__dict__", {}).items():
        if isinstance(value, GENERATORS):
            found.append(value)
        elif (name in _LOADER_PARTS or isinstance(value, DataLoader)) and depth:
            for inner in value[:100] if isinstance(value, list | tuple) else [value]:
                found += own_generators(inner, depth - 1)
    return found


def seed_generators(generators: list[Any], seed: int) -> None:
    for offset, generator in enumerate(generators, start=1):
        own = (seed + offset) % 2**32
        if isinstance(generator, torch.Generator):
            generator.manual_seed(own)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(own).state
        else:
            generator.seed(own)


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.SystemRandom):
        return None
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif not isinstance(generator, random.Random):
        generator.set_state(state)
    elif state is not None:
        generator.setstate(state)


@contextmanager
def preserved_randomness() -> Iterator[None]:
    """Leave the caller's generators on the CPU as they were."""
    state = global_state()
    try:
        yield
    finally:
        set_global_state(state)


def global_state() -> tuple[Any, ...]:
    """That of the generators which `seed_globals` seeds on the CPU."""
    return torch.get_rng_state(), np.random.get_state(), random.getstate()


def set_global_state(state: tuple[Any, ...]) -> None:
    torch.set_rng_state(state[0])
    np.random.set_state(state[1])
    random.setstate(state[2])


@contextmanager
def preserved_device_randomness(device: torch.device) -> Iterator[None]:
    if device.type == "cpu":
        yield
        return
    backend = getattr(torch, device.type)
    state = backend.get_rng_state(device)
    try:
        yield
    finally:
        with suppress(torch.AcceleratorError):  # a dead device must not hide the report of it
            backend.set_rng_state(state, device)
