"""What the controller asks for, where branches run, and who watches."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar, runtime_checkable

from lrsearch.core.records import (
    Branch,
    EvalResult,
    Kind,
    Round,
    RunInfo,
    Scores,
    TrainRequest,
    Values,
)
from lrsearch.core.stopwatch import Stopwatch

Snapshot = dict[str, Any]
"""All that training depends on, as host tensors and plain values. Never changed once taken."""

Export = dict[str, Any]
"""The `state_dict` of a "model" (without frozen parameters) and of its "optimizer", on the host.

It may also hold the optimizer's "groups", and what training changed of the "loss" and of the
modules' other "state".
"""


@dataclass(frozen=True)
class Fork:
    """Start branches from their parents, which survived the round before."""

    branches: tuple[Branch, ...]


@dataclass(frozen=True)
class Drop:
    """Forget branches that are out of the round."""

    branches: tuple[int, ...]


T = TypeVar("T")
Requests = Generator[Fork | TrainRequest | Drop, Sequence[EvalResult], T]
"""A round, or a part of one. A `TrainRequest` is answered with a result for each branch."""


@dataclass(frozen=True)
class Position:
    """How far a branch has come in a request. It is `done` at the end, or once it cannot go on.

    One that `has_failed` went down with its workers, and has no state left to save.
    """

    step: int
    loss: float | None
    done: bool
    has_failed: bool = False


class Executor(Protocol):
    """A place where branches live. `tests/execution/test_contract.py` states what it owes."""

    def place(self, branches: Sequence[Branch], snapshot: Snapshot | None) -> None:
        """Start branches from a snapshot (None: the initial state), replacing any of their ids."""

    def train(self, request: TrainRequest, limit: int) -> dict[int, Position]:
        """Train at most `limit` of the request's batches, so that the caller keeps control."""

    def score(self, request: TrainRequest) -> list[EvalResult]:
        """Validate a request's branches, once they are all `done`."""

    def snapshot(self, branch: int) -> Snapshot:
        """A copy of the branch's state."""

    def finalize(self, branch: int) -> Snapshot:
        """Call a survivor's `on_round_end` callbacks, and take its snapshot."""

    def export(self, branch: int, kind: Kind) -> Export:
        """The weights that `score` validates as `kind`."""

    def evaluate(self, values: Values, weights: Export, split: str) -> Scores:
        """Score any weights on the "train", "valid" or "test" data. No live branch is changed."""

    def drop(self, branches: Sequence[int]) -> None:
        """Forget branches."""

    def close(self) -> None:
        """End whatever the executor started."""


@dataclass(frozen=True)
class RunStart:
    """A run that starts or resumes: `rounds` are those already committed.

    `study` is the resolved study. `sample` is one training batch, on the host.
    """

    folder: Path
    info: RunInfo
    study: Mapping[str, Any]
    rounds: Sequence[Round]
    sample: Any = None
    stopwatch: Stopwatch | None = None


class Observer:
    """Watches a run and has no say in it. Override the events you need."""

    def run_started(self, opening: RunStart) -> None:
        """Before the first step of this process."""

    def round_moved(self, so_far: Round, positions: Mapping[int, Position]) -> None:
        """A few times a second: the open round, and the branches in training right now."""

    def round_ended(self, round: Round) -> None:
        """A round was decided. Its record may still be on its way to disk."""

    def folder_changed(self) -> None:
        """The run folder holds a new commit and stays still until this returns.

        This one event comes from the thread that writes the folder.
        """

    def run_ended(self, summary: Mapping[str, Any]) -> None:
        """Last, however the run ended: see the summary's `status` and `reason`."""


@runtime_checkable
class SeekableLoader(Protocol):
    """A loader that does its own seeding, so the runner can enter a pass in the middle for free."""

    def __len__(self) -> int:
        """The number of batches in a pass."""

    def iterate(self, seed: int, start: int, device: Any) -> Iterator[Any]:
        """The batches of the pass that `seed` fixes, from batch `start`, drawing on no global RNG.

        They may be on the host or already on `device`.
        """
