"""A round that was saved in the middle is resumed by playing it again.

Requests that are on record are answered from the record, so the controller comes to the same
decisions with no state of its own to save. The branches that were live go on from their snapshots.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from lrsearch.core.protocols import Snapshot
from lrsearch.core.records import Branch, EvalResult, TrainRequest
from lrsearch.store import layout
from lrsearch.store.reader import StoredRun

Exchange = tuple[TrainRequest, tuple[EvalResult, ...] | None]
"""A request and its results, which are missing if it was cut short."""


class OutdatedError(Exception):
    """The controller no longer plays the round as it did when the round was saved."""


@dataclass(frozen=True)
class SavedRound:
    """What the folder holds of the open round. For a new round, that is nothing."""

    branches: Mapping[int, Branch] = field(default_factory=dict)
    exchanges: Sequence[Exchange] = ()
    snapshots: Mapping[int, Snapshot] = field(default_factory=dict)
    seconds: float = 0.0

    @classmethod
    def of(cls, stored: StoredRun) -> Self:
        if (record := stored.open_round) is None:
            return cls()
        snapshots = {
            id: stored.checkpoint(layout.snapshot_name(id, step, record.serial))
            for id, step in record.live.items()
        }
        branches = {outcome.branch.id: outcome.branch for outcome in record.round.outcomes}
        return cls(branches, record.legs, snapshots, record.round.seconds)

    def check(self, branches: Sequence[Branch]) -> None:
        if any(self.branches.get(branch.id, branch) != branch for branch in branches):
            raise OutdatedError

    def results(self, number: int, request: TrainRequest) -> tuple[EvalResult, ...] | None:
        """The recorded answer to the round's request of that number, if there is one."""
        if number >= len(self.exchanges):
            return None
        recorded, results = self.exchanges[number]
        if recorded != request:
            raise OutdatedError
        return results


def saved_parents(stored: StoredRun) -> dict[int, Snapshot]:
    """The survivors of the last committed round, or the branch that an extension goes on from."""
    if not stored.commits or (last := stored.commits[-1].round).phase == "probe":
        return {}
    parents = last.survivors
    if (extension := stored.info.extension) and extension.rounds == last.index:
        last = stored.rounds[extension.after - 1]
        parents = last.survivors[:1]
    return {id: stored.checkpoint(layout.snapshot_name(id, last.end)) for id in parents}
