"""One round's training: the controller's orders, carried out on an executor and checkpointed.

A round that was checkpointed is resumed by playing it again. The legs on record are answered from
the record, so the controller comes to the same decisions with no state of its own to save, and the
branches that were live go on from their snapshots.
"""

import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

from lrsearch.controller.round_state import Plan
from lrsearch.core.protocols import Executor, Observer, Position, Snapshot
from lrsearch.core.records import Branch, EvalResult, Round, TrainRequest
from lrsearch.engine.checkpoints import CheckpointSelector
from lrsearch.engine.preparation import Prepared
from lrsearch.engine.ranks import rank_and_size
from lrsearch.engine.stopping import Stopper, StopRequested
from lrsearch.store.layout import OpenRound
from lrsearch.store.writer import RunWriter

_SLICE_SECONDS = 0.25
"""Training returns this often, to show progress and to notice a request to stop."""
_LONG_SECONDS = 5.0


class OutdatedError(Exception):
    """The controller no longer plays the round as its checkpoint did."""


@dataclass(frozen=True)
class Resumption:
    record: OpenRound
    snapshots: Mapping[int, Snapshot]


@dataclass
class Crew:
    """What lasts from round to round. `slice` is how many steps take about `_SLICE_SECONDS`."""

    run: Prepared
    executor: Executor
    writer: RunWriter
    keeper: CheckpointSelector
    observer: Observer
    stopper: Stopper
    slice: int = 1
    rested: int = 0
    has_scored: bool = False
    scoring_seconds: float = 0.0
    shown: float = field(default_factory=time.monotonic)


class Driver:
    """The controller's `Track` for one round."""

    def __init__(
        self, crew: Crew, plan: Plan, parents: Mapping[int, Snapshot], resumed: Resumption | None
    ) -> None:
        self._crew, self._parents, self._resumed = crew, parents, resumed
        self._race = crew.run.controller.race(plan, self)
        self._legs: list[tuple[TrainRequest, tuple[EvalResult, ...] | None]] = []
        self._live: set[int] = set()
        self._saved = time.monotonic()
        self._began = self._saved - (resumed.record.round.seconds if resumed else 0)

    def play(self) -> tuple[Round, dict[int, Snapshot]]:
        """The decided round, and its survivors' snapshots."""
        crew = self._crew
        round = crew.run.controller.play(self._race)
        survivors = round.survivors if round.phase == "train" else ()
        snapshots = {id: crew.executor.finalize(id) for id in survivors}
        self.abandon()
        return replace(round, seconds=time.monotonic() - self._began), snapshots

    def abandon(self) -> None:
        self.drop(list(self._live))

    def fork(self, branches: Sequence[Branch]) -> None:
        own = self._resumed.snapshots if self._resumed else {}
        recorded = (
            {o.branch.id: o.branch for o in self._resumed.record.round.outcomes}
            if self._resumed
            else {}
        )
        if any(recorded.get(branch.id, branch) != branch for branch in branches):
            raise OutdatedError
        self._live |= {branch.id for branch in branches}
        for parent in dict.fromkeys(branch.parent for branch in branches):
            children = [b for b in branches if b.parent == parent and b.id not in own]
            self._crew.executor.place(children, None if parent is None else self._parents[parent])
        for branch in (branch for branch in branches if branch.id in own):
            self._crew.executor.place([branch], own[branch.id])

    def drop(self, branches: Sequence[int]) -> None:
        self._crew.executor.drop([id for id in branches if id in self._live])
        self._live -= set(branches)

    def advance(self, request: TrainRequest) -> list[EvalResult]:
        crew, readings = self._crew, self._recorded(request)
        if readings is None:
            self._between_legs(request)
            readings = self._score(request, self._train(request))
            crew.keeper.note(self._race.so_far(), readings, crew.executor)
        self._legs.append((request, readings))
        return list(readings)

    def _recorded(self, request: TrainRequest) -> tuple[EvalResult, ...] | None:
        legs = self._resumed.record.legs if self._resumed else ()
        if len(self._legs) >= len(legs):
            return None
        recorded, readings = legs[len(self._legs)]
        if recorded != request:
            raise OutdatedError
        return readings

    def _between_legs(self, request: TrainRequest) -> None:
        crew, study = self._crew, self._crew.run.study
        per_epoch = crew.run.info.clock.steps_per_epoch
        follows_an_epoch = self._legs and self._legs[-1][0].closes
        if follows_an_epoch and time.monotonic() - self._saved >= study.checkpoint_every:
            self._checkpoint(request, {})
        if (epochs_done := (request.until - 1) // per_epoch) > crew.rested:
            crew.rested = epochs_done
            crew.stopper.sleep(study.search.pause)

    def _train(self, request: TrainRequest) -> Mapping[int, Position]:
        crew = self._crew
        while True:
            began = time.monotonic()
            positions = crew.executor.train(request, crew.slice)
            now, is_done = time.monotonic(), all(at.done for at in positions.values())
            if not is_done or now - began > _SLICE_SECONDS:
                factor = min(4.0, _SLICE_SECONDS / max(now - began, 1e-6))
                crew.slice = max(1, round(crew.slice * factor))
            if now - crew.shown >= _SLICE_SECONDS / 2:
                crew.shown = now
                crew.observer.round_moved(self._race.so_far(), positions)
            # However short `max_time` is, each process must get the run a little further.
            is_further = crew.has_scored or not is_done
            if crew.stopper.signal or (crew.stopper.reason and is_further):
                self._checkpoint(request, positions)
                raise StopRequested
            if is_done:
                return positions

    def _score(
        self, request: TrainRequest, positions: Mapping[int, Position]
    ) -> tuple[EvalResult, ...]:
        """Validation cannot be saved halfway, so one that may be long is saved before it starts."""
        crew = self._crew
        expected = crew.scoring_seconds or time.monotonic() - self._saved
        # Ranks must stay in step, so they cannot be cut short.
        is_long = request.kinds and expected > _LONG_SECONDS and rank_and_size()[1] == 1
        if is_long:
            self._checkpoint(request, positions)
        began = time.monotonic()
        with crew.stopper.at_once() if is_long else nullcontext():
            readings = tuple(crew.executor.score(request))
        crew.has_scored = True
        if request.kinds and not request.partial:
            crew.scoring_seconds = time.monotonic() - began
        return readings

    def _checkpoint(self, request: TrainRequest, positions: Mapping[int, Position]) -> None:
        """Save the round as it stands before or during `request`. A failed branch starts over."""
        crew, so_far = self._crew, self._race.so_far()
        failed = {id for id, position in positions.items() if position.has_failed}
        snapshots = {id: crew.executor.snapshot(id) for id in sorted(self._live - failed)}
        outcomes = tuple(
            replace(o, steps=positions[o.branch.id].step - so_far.start)
            if o.branch.id in positions
            else o
            for o in so_far.outcomes
        )
        self._saved = time.monotonic()
        so_far = replace(so_far, outcomes=outcomes, seconds=self._saved - self._began)
        live = {id: snapshot["step"] for id, snapshot in snapshots.items()}
        record = OpenRound(so_far, (*self._legs, (request, None)), live, dict(crew.keeper.marks))
        crew.writer.checkpoint(record, snapshots, crew.keeper.hand_over())
