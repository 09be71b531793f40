"""How to bring a branch back after its state was lost."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from lrsearch.core.protocols import Position, Snapshot
from lrsearch.core.records import Branch, TrainRequest


@dataclass
class ReplayLog:
    """A branch's last snapshot, and the requests that it has been trained and scored on since.

    Training depends only on the snapshot and the step, so repeating them gives the same bits.
    """

    branch: Branch
    snapshot: Snapshot | None
    scored: list[TrainRequest] = field(default_factory=list)
    unscored: TrainRequest | None = None

    def restart_from(self, snapshot: Snapshot) -> Snapshot:
        self.snapshot, self.scored, self.unscored = snapshot, [], None
        return snapshot

    def record_training(self, request: TrainRequest, position: Position) -> None:
        # A diverged branch is `done` early. Its replay must run on until it diverges again.
        until = request.until if position.done else position.step
        self.unscored = replace(request, branches=(self.branch.id,), until=until)

    def record_scoring(self, request: TrainRequest) -> None:
        self.scored.append(replace(request, branches=(self.branch.id,)))
        self.unscored = None

    def replay(self, call: Callable[..., Any], limit: int = 64) -> None:
        """Repeat the requests through `call(method, *arguments)`, `limit` steps at a time.

        The branch must have been placed from `snapshot` first.
        """
        for request in filter(None, (*self.scored, self.unscored)):
            while not call("train", request, limit)[self.branch.id].done:
                pass
            if request is not self.unscored:
                call("score", request)
