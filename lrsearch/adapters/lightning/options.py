"""The settings of a Lightning `Trainer`, as plain values, and the length of the run they give."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

import torch

_ENGINE_PRECISION = {"bf16-mixed": "bf16", "16-mixed": "fp16"}
_DEFAULT_EPOCHS = 1000
"""What Lightning takes for a Trainer that has neither `max_epochs` nor `max_steps`."""


@dataclass(frozen=True)
class Options:
    """Each has the name and the default of an attribute of the Trainer."""

    max_epochs: int | None = None
    max_steps: int = -1
    min_epochs: int | None = None
    min_steps: int | None = None
    accumulate_grad_batches: int = 1
    gradient_clip_val: float | None = None
    gradient_clip_algorithm: Any = None
    precision: str = "32-true"
    limit_train_batches: float = 1.0
    limit_val_batches: float = 1.0
    limit_test_batches: float = 1.0
    limit_predict_batches: float = 1.0
    check_val_every_n_epoch: int | None = 1
    val_check_interval: float | None = 1.0
    num_sanity_val_steps: float = 2
    log_every_n_steps: int = 50
    default_root_dir: str = field(default_factory=lambda: str(Path.cwd()))

    @classmethod
    def of(cls, trainer: Any) -> Self:
        if trainer is None:
            return cls()
        return cls(**{each.name: getattr(trainer, each.name) for each in fields(cls)})

    def total_batches(self, per_pass: int | None) -> int | None:
        """How many batches `Trainer.fit` would train on, if that can be told."""
        limits = []
        if per_pass and (self.max_epochs or 0) > 0:
            limits.append(per_pass * (self.max_epochs or 0))
        if per_pass and self.max_steps > 0:
            accumulate = self.accumulate_grad_batches
            passes, rest = divmod(self.max_steps, math.ceil(per_pass / accumulate))
            limits.append(passes * per_pass + rest * accumulate)
        return min(limits, default=None)


def study_settings(options: Options, per_pass: int | None, has_trainer: bool) -> dict[str, Any]:
    """The study's keys that say what the Trainer says."""
    settings: dict[str, Any] = {}
    if (seed := os.environ.get("PL_GLOBAL_SEED", "")).isdigit():  # `seed_everything` sets it
        settings["seed"] = int(seed)
    if not has_trainer:
        return settings
    settings["accumulate"] = options.accumulate_grad_batches
    settings["validate_every"] = options.check_val_every_n_epoch or 1
    settings["precision"] = _ENGINE_PRECISION.get(options.precision, "fp32")
    settings["deterministic"] = torch.are_deterministic_algorithms_enabled()
    if (options.gradient_clip_val or 0) > 0:
        key = "clip_value" if options.gradient_clip_algorithm == "value" else "clip_norm"
        settings[key] = options.gradient_clip_val
    if not (per_pass and (total := options.total_batches(per_pass))):
        epochs = options.max_epochs or 0
        return settings | ({"epochs": epochs} if epochs > 0 else {})
    if total % per_pass == 0:
        return settings | {"epochs": total // per_pass}
    # A study's epochs are equally long, so `max_steps` is split into parts that are near a pass.
    small = [n for n in range(1, math.isqrt(total) + 1) if total % n == 0]
    lengths = [n for n in (*small, *(total // n for n in small)) if n > 1 or total == 1]
    length = min(lengths, key=lambda n: abs(math.log(n / per_pass)))
    return settings | {"epochs": total // length, "steps_per_epoch": length}


@dataclass(frozen=True)
class Length:
    """A run's length, under the Trainer's names. Lightning's epoch has `num_training_batches`."""

    max_epochs: int
    max_steps: int
    num_training_batches: float
    estimated_stepping_batches: int
    accumulate_grad_batches: int

    @property
    def updates_per_epoch(self) -> float:
        updates = self.num_training_batches / self.accumulate_grad_batches
        return math.ceil(updates) if math.isfinite(updates) else updates

    @classmethod
    def of(cls, options: Options, per_pass: int | None, study: Mapping[str, Any]) -> Self:
        """`study` may have `epochs`, `steps_per_epoch` and `accumulate`, which win."""
        accumulate = study.get("accumulate") or options.accumulate_grad_batches
        own_total, steps = options.total_batches(per_pass), study.get("steps_per_epoch") or per_pass
        if not (steps and (per_epoch := (options.max_steps > 0 and per_pass) or steps)):
            epochs = study.get("epochs") or options.max_epochs or _DEFAULT_EPOCHS
            return cls(epochs, options.max_steps, math.inf, options.max_steps, accumulate)
        total = study["epochs"] * steps if study.get("epochs") else own_total
        passes, rest = divmod(total or _DEFAULT_EPOCHS * steps, per_epoch)
        updates = passes * math.ceil(per_epoch / accumulate) + math.ceil(rest / accumulate)
        if own_total and total == own_total and accumulate == options.accumulate_grad_batches:
            return cls(options.max_epochs or -1, options.max_steps, per_epoch, updates, accumulate)
        max_steps = updates if options.max_steps > 0 else -1
        return cls(passes + bool(rest), max_steps, per_epoch, updates, accumulate)
