"""Fixed shapes that multiply the searched rate."""

import math
from dataclasses import dataclass
from typing import Literal

Shape = Literal["constant", "linear", "cosine", "polynomial", "step", "wsd", "table"]


@dataclass(frozen=True)
class Envelope:
    """A factor for each step of a run: a linear warm-up, then a shape. All lengths are shares.

    A user's function or scheduler is sampled into `table`, so that stored schedules hold no code.
    """

    shape: Shape = "constant"
    warmup: float = 0.0
    final: float = 0.0
    power: float = 1.0
    cycles: int = 1
    milestones: tuple[float, ...] = ()
    factor: float = 0.1
    decay: float = 0.2
    table: tuple[float, ...] = ()

    @property
    def is_flat(self) -> bool:
        """Whether the run's length has no bearing on any step's factor."""
        return self.shape == "constant" and not self.warmup

    def at(self, step: int, total: int) -> float:
        """The factor for training step `step` (from 0) of `total`."""
        step = min(step, total - 1)
        warm = round(self.warmup * total)
        warming = min(1.0, (step + 1) / warm) if warm else 1.0
        return warming * self._level(step, total, max(0, step - warm) / max(1, total - warm))

    def _level(self, step: int, total: int, progress: float) -> float:
        match self.shape:
            case "constant":
                return 1.0
            case "table":
                return self.table[step * len(self.table) // total]
            case "step":
                return self.factor ** sum(step >= round(m * total) for m in self.milestones)
            case "cosine":
                left = (1 + math.cos(math.pi * (progress * self.cycles % 1))) / 2
            case "wsd":
                left = min(1.0, (1 - step / total) / self.decay)
            case "linear":
                left = 1 - progress
            case "polynomial":
                left = (1 - progress) ** self.power
        return self.final + (1 - self.final) * left


@dataclass(frozen=True)
class Ramp:
    """A straight line that replaces the envelope for one branch: a warm-up or a decay.

    It is level before `start` and after `end`. One that `is_envelope` is no line: it stands for the
    envelope as it was laid out over `end` steps, before the run was made longer.
    """

    start: int
    end: int
    first: float
    last: float
    is_envelope: bool = False

    @classmethod
    def envelope_over(cls, steps: int) -> "Ramp":
        return cls(0, steps, 1.0, 1.0, is_envelope=True)

    def at(self, step: int) -> float:
        share = min(1.0, max(0, step - self.start) / max(1, self.end - self.start))
        return self.first + (self.last - self.first) * share


@dataclass(frozen=True)
class Clock:
    """A run's length and envelope. A step is one training batch."""

    epochs: int
    steps_per_epoch: int
    envelope: Envelope = Envelope()

    @property
    def total(self) -> int:
        return self.epochs * self.steps_per_epoch

    def epoch_of(self, step: int) -> int:
        """The epoch (from 1) that was under way, or just ending, after `step` steps."""
        return max(1, math.ceil(step / self.steps_per_epoch))

    def factor(self, step: int, ramp: Ramp | None = None) -> float:
        if ramp and not ramp.is_envelope:
            return ramp.at(step)
        return self.envelope.at(step, ramp.end if ramp else self.total)

    def is_undecayed(self, step: int, ramp: Ramp | None, level: float = 1.0) -> bool:
        """Whether the factor at this step is still above half of `level`."""
        return self.factor(step, ramp) > level / 2
