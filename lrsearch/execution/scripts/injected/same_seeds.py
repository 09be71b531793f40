"""Making every trial draw the same random numbers, whether or not the script seeds itself."""

from __future__ import annotations

import itertools
import os
import sys
import zlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .link import SETTINGS
from .patching import after_import, wrap

_MOST_SEEDS = 100
given: list[int] = []
"""The first seeds that the script has set in this process."""


def process_name() -> str:
    """The same in each launch, and different for ranks and workers."""
    processes = sys.modules.get("multiprocessing.process")
    name = processes.current_process().name if processes else "MainProcess"
    return f"{os.path.basename(sys.argv[0])} {os.environ.get('RANK', '')} {name}"


def install() -> None:
    after_import("random", _seed_python)
    after_import("numpy.random", _seed_numpy)
    after_import("torch", lambda torch: torch.manual_seed(_seed()))
    for target in ("random:seed", "numpy.random:seed", "numpy.random:default_rng"):
        wrap(target, _as_in_the_first_launch)
    wrap("torch:manual_seed", _as_in_the_first_launch)
    wrap("torch:seed", lambda _: sys.modules["torch"].initial_seed())


def _seed() -> int:
    return zlib.crc32(f"{SETTINGS['seed']} {process_name()}".encode())


def _seed_python(random: ModuleType) -> None:
    seed, forks = random.seed, itertools.count(1)
    seed(_seed())
    if hasattr(os, "register_at_fork"):  # Python gives a fork a seed from the system
        os.register_at_fork(
            before=forks.__next__, after_in_child=lambda: seed(_seed() + next(forks))
        )


def _seed_numpy(random: ModuleType) -> None:
    from random import Random

    random.seed(_seed())
    random.bit_generator.randbits = Random(_seed()).getrandbits  # what `default_rng()` draws on


def _as_in_the_first_launch(set_seed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Some scripts take their seed from the clock, so trials repeat the first launch's seeds."""
    if not (args and type(args[0]) is int) or len(given) == _MOST_SEEDS:
        return set_seed(*args, **kwargs)
    first = SETTINGS["seeds"].get(process_name(), ())
    given.append(first[len(given)] if len(given) < len(first) else args[0])
    return set_seed(given[-1], *args[1:], **kwargs)
