"""How to bring a branch back after its state was lost."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from lrsearch.core.protocols import Position, Snapshot
from lrsearch.core.records import Branch, EvalResult, TrainRequest


@dataclass
class ReplayLog:
    """A branch's last snapshot, the legs it was scored on since, and the leg that it is in.

    Training is a function of the snapshot and the step, so going over them again ends in the same
    bits.
    """

    branch: Branch
    origin: Snapshot | None
    scored: list[TrainRequest] = field(default_factory=list)
    unscored: TrainRequest | None = None

    def restart_from(self, snapshot: Snapshot) -> None:
        self.origin, self.scored, self.unscored = snapshot, [], None

    def trained(self, request: TrainRequest, position: Position) -> None:
        # A branch that diverged has to be let past its last step, to be found out again.
        until = request.until if position.done else position.step
        self.unscored = replace(request, branches=(self.branch.id,), until=until)

    def was_scored(self, request: TrainRequest) -> None:
        self.scored.append(replace(request, branches=(self.branch.id,)))
        self.unscored = None


class Ground(Protocol):
    """The part of an executor that a trail is retraced on."""

    def place(self, branches: Sequence[Branch], snapshot: Snapshot | None) -> None: ...

    def train(self, request: TrainRequest, limit: int) -> dict[int, Position]: ...

    def score(self, request: TrainRequest) -> list[EvalResult]: ...


def retrace(ground: Ground, trails: Sequence[ReplayLog], limit: int = 64) -> None:
    """Put branches on an executor, and take each to where it was, `limit` steps to a call."""
    for trail in trails:
        ground.place([trail.branch], trail.origin)
        for request in trail.scored:
            _finish(ground, request, limit)
            ground.score(request)
        if trail.unscored:
            _finish(ground, trail.unscored, limit)


def _finish(ground: Ground, request: TrainRequest, limit: int) -> None:
    while not all(position.done for position in ground.train(request, limit).values()):
        pass
