"""How to bring a branch back after its state was lost."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from lrsearch.core.protocols import Executor, Snapshot
from lrsearch.core.records import Branch, Leg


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

    def trained(self, leg: Leg, step: int) -> None:
        self.unscored = replace(leg, branches=(self.branch.id,), until=step)

    def was_scored(self, leg: Leg) -> None:
        self.scored.append(replace(leg, branches=(self.branch.id,)))
        self.unscored = None


def retrace(executor: Executor, trails: Sequence[Trail]) -> None:
    """Put branches on an executor, and take each to where it was."""
    for trail in trails:
        executor.place([trail.branch], trail.origin)
        for leg in trail.scored:
            _finish(executor, leg)
            executor.score(leg)
        if trail.unscored:
            _finish(executor, trail.unscored)


def _finish(executor: Executor, leg: Leg, limit: int = 64) -> None:
    while not all(position.done for position in executor.train(leg, limit).values()):
        pass
