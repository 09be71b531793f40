"""Playing a round: the controller's requests, carried out on an executor and checkpointed."""

import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace

from lrsearch.controller import RoundState
from lrsearch.core.protocols import Drop, Executor, Fork, Observer, Position, Snapshot
from lrsearch.core.records import Branch, EvalResult, Round, Scores, TrainRequest
from lrsearch.engine.loop.checkpoints import CheckpointSelector
from lrsearch.engine.loop.saved_rounds import Exchange, OutdatedError, SavedRound, saved_parents
from lrsearch.engine.plan import RunPlan
from lrsearch.engine.ranks import rank_and_size
from lrsearch.engine.stopping import Stopper, StopRequested
from lrsearch.store.layout import OpenRound
from lrsearch.store.pace import size_of
from lrsearch.store.reader import StoredRun
from lrsearch.store.writer import RunWriter

_SLICE_SECONDS = 0.25
"""Training returns this often, to show progress and to notice a request to stop."""
_LONG_SECONDS = 5.0
_MID_EPOCH_SECONDS = 60.0
"""An epoch that takes longer than this gets checkpoints in its middle too."""
_MOST_SNAPSHOTS = 2
"""A checkpoint holds no more than these in host memory, however many branches there are."""


class RoundPlayer:
    """Plays a run's rounds in turn, going on from what the `stored` run holds."""

    _round: RoundState

    def __init__(
        self,
        plan: RunPlan,
        stored: StoredRun,
        executor: Executor,
        writer: RunWriter,
        observer: Observer,
        stopper: Stopper,
    ) -> None:
        self._plan, self._executor, self._writer = plan, executor, writer
        self._observer, self._stopper = observer, stopper
        self._selector = CheckpointSelector(plan, dict(stored.marks))
        self._committed_marks = stored.commits[-1].marks if stored.commits else {}
        self._parents, self._saved = saved_parents(stored), SavedRound.of(stored)
        self._exchanges: list[Exchange] = []
        self._live: set[int] = set()
        self._stopwatch = plan.setup.stopwatch
        self._slice_steps, self._epochs_rested = 1, 0
        self._has_scored, self._scoring_seconds = False, 0.0
        self._began = self._saved_at = self._shown_at = time.monotonic()

    def play(self, round: RoundState) -> Round:
        """The decided round. Its survivors are the parents of the next."""
        self._round, self._exchanges, self._saved_at = round, [], time.monotonic()
        self._began = self._saved_at - self._saved.seconds
        try:
            decided = self._answer_requests()
        except OutdatedError:
            self._selector.marks = dict(self._committed_marks)
            self._forget_round()
            raise
        survivors = decided.survivors if decided.phase == "train" else ()
        self._parents = {id: self._executor.finalize(id) for id in survivors}
        self._forget_round()
        return replace(decided, seconds=time.monotonic() - self._began)

    def commit(self, rounds: Sequence[Round]) -> None:
        """Store the last of `rounds`, which was just played, with the weights to keep."""
        selector = self._selector
        selector.settle(rounds)
        self._writer.commit(
            *(rounds[-1], self._parents, dict(selector.marks), selector.take_unsaved()),
            time_split=self._stopwatch.read(),
            may_wait=bool(self._plan.study.checkpoint_every),
        )

    def _answer_requests(self) -> Round:
        requests = self._round.play()
        try:
            request = next(requests)
            while True:
                results: Sequence[EvalResult] = ()
                match request:
                    case Fork(branches):
                        self._fork(branches)
                    case Drop(ids):
                        self._drop(ids)
                    case TrainRequest():
                        results = self._train_and_score(request)
                request = requests.send(results)
        except StopIteration as end:
            if not isinstance(end.value, Round):  # it came from the user's code
                raise
            return end.value

    def _forget_round(self) -> None:
        self._drop(list(self._live))
        self._saved = SavedRound()

    def _fork(self, branches: Sequence[Branch]) -> None:
        self._saved.check(branches)
        if self._live:  # they have finished; a request without a window frees their mean weights
            self._executor.train(TrainRequest(tuple(sorted(self._live)), 0), 1)
        self._live |= {branch.id for branch in branches}
        saved = self._saved.snapshots
        for parent in dict.fromkeys(branch.parent for branch in branches):
            children = [b for b in branches if b.parent == parent and b.id not in saved]
            self._executor.place(children, None if parent is None else self._parents[parent])
        for branch in (branch for branch in branches if branch.id in saved):
            self._executor.place([branch], saved[branch.id])

    def _drop(self, ids: Sequence[int]) -> None:
        self._executor.drop([id for id in ids if id in self._live])
        self._live -= set(ids)

    def _train_and_score(self, request: TrainRequest) -> Sequence[EvalResult]:
        results = self._saved.results(len(self._exchanges), request)
        if results is None:
            self._checkpoint_and_rest_if_due(request)
            results = self._score(request, self._train(request))
            self._selector.consider(self._round.so_far(), results, self._executor)
        self._exchanges.append((request, results))
        return results

    def _checkpoint_and_rest_if_due(self, request: TrainRequest) -> None:
        study, per_epoch = self._plan.study, self._plan.info.clock.steps_per_epoch
        follows_an_epoch = self._exchanges and self._exchanges[-1][0].closes
        if follows_an_epoch and self._is_checkpoint_due(study.checkpoint_every):
            self._checkpoint(request, {})
        if (epochs_done := (request.until - 1) // per_epoch) > self._epochs_rested:
            self._epochs_rested = epochs_done
            self._stopper.sleep(study.search.pause)

    def _is_checkpoint_due(self, after: float) -> bool:
        """Once so many seconds have passed and, unless `checkpoint_every` is 0, enough to pay."""
        if time.monotonic() - self._saved_at < after:
            return False
        size = len(self._live) * self._plan.setup.snapshot_bytes + size_of(self._selector.unsaved)
        return not self._plan.study.checkpoint_every or self._writer.can_afford(size)

    def _train(self, request: TrainRequest) -> Mapping[int, Position]:
        while True:
            began = time.monotonic()
            with self._stopwatch.on("training"):
                positions = self._executor.train(request, self._slice_steps)
            now, is_done = time.monotonic(), all(at.done for at in positions.values())
            if not is_done or now - began > _SLICE_SECONDS:
                factor = min(4.0, _SLICE_SECONDS / max(now - began, 1e-6))
                self._slice_steps = max(1, round(self._slice_steps * factor))
            if now - self._shown_at >= _SLICE_SECONDS / 2:
                self._shown_at = now
                self._observer.round_moved(self._round.so_far(), positions)
            # However short `max_time` is, each process must get the run a little further.
            is_further = self._has_scored or not is_done
            if self._stopper.signal or (self._stopper.reason and is_further):
                self._checkpoint(request, positions)
                raise StopRequested
            if is_done:
                return positions
            if self._is_checkpoint_due(max(_MID_EPOCH_SECONDS, self._plan.study.checkpoint_every)):
                self._checkpoint(request, positions)

    def _score(
        self, request: TrainRequest, positions: Mapping[int, Position]
    ) -> tuple[EvalResult, ...]:
        """Before a long validation, save the round, so that a signal need not wait for it."""
        expected = self._scoring_seconds or time.monotonic() - self._saved_at
        # Under torchrun the ranks must stay in step, so none may stop by itself.
        is_long = bool(request.kinds) and expected > _LONG_SECONDS and rank_and_size()[1] == 1
        if is_long := is_long and self._is_checkpoint_due(0):
            self._checkpoint(request, positions)
        began = time.monotonic()
        with (
            self._stopper.at_once() if is_long else nullcontext(),
            self._stopwatch.on("validation"),
        ):
            results = self._results(request)
        self._has_scored = True
        if request.kinds and not request.partial:
            self._scoring_seconds = time.monotonic() - began
        return results

    def _results(self, request: TrainRequest) -> tuple[EvalResult, ...]:
        """Data that is trained on is never validated, so no record can hold a score of it."""
        if not self._plan.study.search.all_data:
            return tuple(self._executor.score(request))
        results = self._executor.score(replace(request, kinds=()))
        unscored = {kind: Scores() for kind in request.kinds}
        return tuple(replace(each, valid=unscored, window=request.window) for each in results)

    def _checkpoint(self, request: TrainRequest, positions: Mapping[int, Position]) -> None:
        """Save the round as it stands before or during `request`. A failed branch starts over."""
        self._writer.flush()  # the last checkpoint's tensors are freed before these are taken
        so_far = self._round.so_far()
        failed = {id for id, position in positions.items() if position.has_failed}
        snapshots, live = dict[int, Snapshot](), dict[int, int]()
        for id in sorted(self._live - failed):
            if len(snapshots) == _MOST_SNAPSHOTS:
                self._writer.write_ahead(snapshots)
                snapshots.clear()
            snapshots[id] = self._executor.snapshot(id)
            live[id] = snapshots[id]["step"]
        outcomes = tuple(
            replace(o, steps=positions[o.branch.id].step - so_far.start)
            if o.branch.id in positions
            else o
            for o in so_far.outcomes
        )
        self._saved_at = time.monotonic()
        so_far = replace(so_far, outcomes=outcomes, seconds=self._saved_at - self._began)
        exchanges = (*self._exchanges, (request, None))
        record = OpenRound(so_far, exchanges, live, dict(self._selector.marks))
        record = replace(record, time_split=self._stopwatch.read())
        self._writer.checkpoint(record, snapshots, self._selector.take_unsaved())
