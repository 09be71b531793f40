"""What a script's framework and schedulers know of its run, asked in a launch that is let go."""

from __future__ import annotations

import gc
import site
import sys
import sysconfig
import traceback
import warnings
from contextlib import suppress
from typing import Any

from torch.optim import Optimizer, lr_scheduler

_MOST_TICKS = 100_000
_NEGLIGIBLE = 1e-13
"""A rate that falls under this share of its peak, and not to zero, is one that decays for ever."""
_ENDLESS = (lr_scheduler.CosineAnnealingWarmRestarts, lr_scheduler.CyclicLR)
_schedulers: list[Any] = []


def framework_steps() -> int | None:
    """The steps of this launch, if a Trainer of Hugging Face or Lightning is taking this step."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        owner = frame.f_locals.get("self")
        classes = {f"{kind.__module__}.{kind.__name__}" for kind in type(owner).__mro__}
        if owner is not None and "transformers.trainer.Trainer" in classes:
            return owner.state.max_steps - owner.state.global_step
        if owner is not None and any("lightning" in c and c.endswith(".Trainer") for c in classes):
            steps = owner.estimated_stepping_batches - owner.global_step
            return int(steps) if 0 < steps < float("inf") else None
    return None


def ticks() -> int:
    """How often the script has stepped its scheduler, once `schedule` has found that."""
    return max((scheduler.last_epoch for scheduler in _schedulers), default=0)


def schedule(optimizers: list[Optimizer]) -> dict[str, Any] | None:
    """Each group's peak rate, and the scheduler's steps until its decay ends, if it ever does.

    The schedulers are stepped ahead to see that, and then put back.
    """
    found = [each for each in gc.get_objects() if issubclass(type(each), lr_scheduler.LRScheduler)]
    found = [each for each in found if not isinstance(each, lr_scheduler.ReduceLROnPlateau)]
    inner = {id(part) for each in found for part in getattr(each, "_schedulers", ())}
    outer = [each for each in found if id(each) not in inner]
    _schedulers[:] = [each for each in found if hasattr(each, "last_epoch")]
    if not outer:
        return None
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    states: list[Any] = [(state, dict(state)) for state in (*groups, *map(vars, found))]
    now, rows = ticks(), [[float(group["lr"]) for group in groups]]
    with warnings.catch_warnings(), suppress(Exception):  # some refuse to step past their end
        warnings.simplefilter("ignore")
        while len(rows) < _MOST_TICKS:
            for scheduler in outer:
                scheduler.step()
            rows.append([float(group["lr"]) for group in groups])
    for state, before in states:
        state.clear()
        state.update(before)
    rates = [max(row) for row in rows]
    end = _end_of_decay(rates)
    peaks = iter([max(row[index] for row in rows[:end]) for index in range(len(groups))])
    if any(isinstance(each, _ENDLESS) for each in found):
        end = None
    elif end and isinstance(outer[0], lr_scheduler.OneCycleLR):
        end += 1  # its lowest rate is that of its last step, and not the one after
    return {
        "peaks": [[next(peaks) for _ in optimizer.param_groups] for optimizer in optimizers],
        "decays": min(rates[rates.index(max(rates)) :]) < max(rates) / 2,
        "ticks": now,
        "ticks_left": end,
    }


def _end_of_decay(rates: list[float]) -> int | None:
    """Where the rate has fallen smoothly, and falls no further. A stair says nothing of the end."""
    peak, falls = 0.0, 0
    for index, rate in enumerate(rates[:-1]):
        peak, following = max(peak, rate), rates[index + 1]
        if 0 < following < _NEGLIGIBLE * peak:
            return None
        if following >= rate and falls > 2:
            return index
        falls = falls + 1 if following < rate else 0
    return len(rates) - 1 if falls > 2 and len(rates) < _MOST_TICKS else None


def source_files() -> list[str]:
    """The imported files that are not of an installed library."""
    installed = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    ours = ("_lrsearch", "sitecustomize")
    modules = (module for name, module in list(sys.modules.items()) if not name.startswith(ours))
    files = (getattr(module, "__dict__", {}).get("__file__") for module in modules)
    return sorted({f for f in files if isinstance(f, str) and not f.startswith(installed)})
