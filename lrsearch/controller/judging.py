"""Who is ahead, and how much of a lead is chance.

Every figure here is a difference of validation scores, so adding a constant to the loss changes
none of them, and multiplying the loss scales them all alike.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

from lrsearch.controller.space import Candidate
from lrsearch.core.records import Branch, EvalResult, Kind, Objective, Outcome, Scores

FEWEST_BATCHES = 3
"""Fewer validation batches say nothing about the noise."""
_POOLS = 16
"""A record keeps the losses by batch as the means of so many pools, so that it stays small."""


@dataclass(frozen=True)
class Standing:
    """A branch at a point where it is compared.

    `score` is the monitored value, and `columns` holds all others, such as "valid_loss".
    """

    branch: Branch
    score: float
    columns: Scores
    batch_losses: tuple[float, ...] = ()
    step: int = 0

    @classmethod
    def of(
        cls, branch: Branch, result: EvalResult, objective: Objective, kind: Kind
    ) -> Self | None:
        if result.fault or (score := objective.value(result, kind)) is None:
            return None
        losses = result.batch_losses.get(kind, ())
        return cls(branch, score, result.columns(kind), losses, result.step)

    @property
    def loss(self) -> float:
        """The validation loss, or 0 for a task that has none."""
        return self.columns.get("valid_loss", 0.0)


@dataclass
class Board:
    """The open round, from step `start` to `end` of a run of `total`: all that a stage goes by.

    `starts` are the starting weights of each variant, and `rungs` holds who was validated at each.
    """

    objective: Objective
    start: int
    end: int
    total: int
    starts: list[Standing]
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    rungs: dict[int, list[Standing]] = field(default_factory=dict)
    finishers: dict[int, Standing] = field(default_factory=dict)

    @property
    def spent(self) -> int:
        return sum(outcome.steps for outcome in self.outcomes.values())

    @property
    def tried(self) -> list[Branch]:
        return [outcome.branch for outcome in self.outcomes.values()]

    def has_tried(self, candidate: Candidate) -> bool:
        return any((b.parent, b.values) == (candidate.parent, candidate.values) for b in self.tried)

    def badness(self, standing: Standing) -> float:
        return self.objective.badness(standing.score)

    def by_score(self, standing: Standing) -> tuple[float, float, float, str]:
        """A key to sort by. Exact ties fall to the loss, then the values: never to the order."""
        branch = standing.branch
        moved = abs(math.log(branch.gamma))
        return self.badness(standing), standing.loss, moved, repr(branch.values)

    def order(
        self, standings: Sequence[Standing], is_tied: Callable[[Standing, Standing], bool]
    ) -> list[Standing]:
        """The best first, except that a higher rate goes before a leader that it `is_tied` with."""
        waiting, ordered = sorted(standings, key=self.by_score), []
        while waiting:
            leader, *others = waiting
            tied = [leader, *(other for other in others if is_tied(leader, other))]
            ordered.append(max(tied, key=lambda standing: standing.branch.lr))
            waiting.remove(ordered[-1])
        return ordered


def standard_error(values: Sequence[float]) -> float | None:
    """That of their mean. None if there are too few values to tell."""
    if len(values) < FEWEST_BATCHES or not all(map(math.isfinite, values)):
        return None
    return statistics.stdev(values) / math.sqrt(len(values))


def pooled(losses: Sequence[float]) -> tuple[float, ...]:
    count = min(len(losses), _POOLS) if all(map(math.isfinite, losses)) else 0
    return tuple(float(f"{statistics.fmean(losses[first::count]):.9g}") for first in range(count))


def paired_gap(one: Standing, other: Standing) -> tuple[float | None, float | None]:
    """How much higher the loss of `other` is, batch for batch, and that gap's standard error."""
    pairs = zip(pooled(one.batch_losses), pooled(other.batch_losses), strict=False)
    gaps = [b - a for a, b in pairs]
    error = standard_error(gaps)
    return (None, None) if error is None else (statistics.fmean(gaps), error)


def paired_noise(one: Standing, other: Standing) -> float:
    return paired_gap(one, other)[1] or 0.0


def training_gain(before: Standing, after: Standing) -> float:
    """How far the training loss fell; 0 if that is not known."""
    is_known = "train_loss" in before.columns and "train_loss" in after.columns
    return before.columns["train_loss"] - after.columns["train_loss"] if is_known else 0.0
