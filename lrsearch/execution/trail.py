"""How to bring a branch back after its state was lost."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from lrsearch.core.protocols import Position, Snapshot
from lrsearch.core.records import Branch, Leg, Reading


@dataclass
class Trail:
    """A branch's last snapshot, the legs it was scored on since, and the leg that it is in.

    Training is a function of the snapshot and the step, so going over them again ends in the same
    bits.
    """

    branch: Branch
    origin: Snapshot | None
    scored: list[Leg] = field(default_factory=list)
    unscored: Leg | None = None

    def restart_from(self, snapshot: Snapshot) -> None:
        self.origin, self.scored, self.unscored = snapshot, [], None

    def trained(self, leg: Leg, position: Position) -> None:
        # A branch that diverged has to be let past its last step, to be found out again.
        until = leg.until if position.done else position.step
        self.unscored = replace(leg, branches=(self.branch.id,), until=until)

    def was_scored(self, leg: Leg) -> None:
        self.scored.append(replace(leg, branches=(self.branch.id,)))
        self.unscored = None


class Ground(Protocol):
    """The part of an executor that a trail is retraced on."""

    def place(self, branches: Sequence[Branch], snapshot: Snapshot | None) -> None: ...

    def train(self, leg: Leg, limit: int) -> dict[int, Position]: ...

    def score(self, leg: Leg) -> list[Reading]: ...


def retrace(ground: Ground, trails: Sequence[Trail], limit: int = 64) -> None:
    """Put branches on an executor, and take each to where it was, `limit` steps to a call."""
    for trail in trails:
        ground.place([trail.branch], trail.origin)
        for leg in trail.scored:
            _finish(ground, leg, limit)
            ground.score(leg)
        if trail.unscored:
            _finish(ground, trail.unscored, limit)


def _finish(ground: Ground, leg: Leg, limit: int) -> None:
    while not all(position.done for position in ground.train(leg, limit).values()):
        pass
