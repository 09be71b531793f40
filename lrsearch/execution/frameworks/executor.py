"""Branches that take turns in a framework's loop, on one device in this process."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from lrsearch.core.protocols import Export, Position, Snapshot
from lrsearch.core.records import Branch, EvalResult, Kind, Scores, TrainRequest, Values, variant_of
from lrsearch.core.stopwatch import BOOKKEEPING
from lrsearch.execution.frameworks.live_branch import LiveBranch
from lrsearch.execution.frameworks.scores import Evaluation, Row, scores_of
from lrsearch.training.data import StepScale
from lrsearch.training.framework_task import FrameworkTask
from lrsearch.training.job import Job
from lrsearch.training.nested import copied, to_host
from lrsearch.training.state import LoopBackup, with_changes


@dataclass
class _Entry:
    """A branch, in its variant's own steps.

    Attributes:
        key: Branches with different keys need different calls of the loop.
        saved: Its state. It is empty at the start of the run, and None if only the loop has it.
        step: Where it counts as being. Its loop stands at the last whole update.
        measured: A request that it has been validated for, and the result.
        scored: The weights that this validation saw, by kind.
    """

    branch: Branch
    scale: StepScale
    key: str
    saved: Snapshot | None
    step: int = 0
    row: Row = field(default_factory=Row)
    is_new: bool = True
    scores: Scores = field(default_factory=dict)
    measured: tuple[TrainRequest, EvalResult] | None = None
    scored: dict[Kind, dict[str, Any]] = field(default_factory=dict)

    def position(self, until: int) -> Position:
        is_done = self.row.has_diverged or self.step >= self.scale.own_step(until)
        return Position(
            self.scale.run_step(self.step, until), self.row.means().get("loss"), is_done
        )

    def shares_state_with(self, other: "_Entry") -> bool:
        """As a parent and its children do, until one of them trains."""
        if self.saved is None or other.saved is None:
            return self is other
        return self.key == other.key and self.saved.get("model") is other.saved.get("model")


class FrameworkExecutor:
    """One loop is live at a time, and the other branches wait as snapshots on the host.

    Changing branches calls the loop anew. So a branch finishes its request, and is validated,
    before the next one has its turn. The caller's objects are restored by `close`.
    """

    def __init__(self, job: Job) -> None:
        self._job, self._entries = job, dict[int, _Entry]()
        self._jobs: dict[str, Job] = {}
        self._set_ups: dict[str, dict[str, Any]] = {}
        self._lent: tuple[Any, LoopBackup] | None = None
        self._live: LiveBranch | None = None
        self._holder: _Entry | None = None

    def place(self, branches: Sequence[Branch], snapshot: Snapshot | None) -> None:
        for branch in branches:
            values, scale = branch.values, StepScale.of(self._job, branch.values)
            key = repr([variant_of(values, self._job.root_keys), values.get("accumulate")])
            entry = _Entry(scale.branch(branch), scale, key, snapshot or {})
            if snapshot:
                entry.step, entry.scores = snapshot["step"], snapshot["scores"]
                entry.is_new = snapshot["branch"] != branch.id
                entry.row = Row() if entry.is_new else Row(**copied(snapshot["row"]))
            self._entries[branch.id] = entry

    def train(self, request: TrainRequest, limit: int) -> dict[int, Position]:
        entries = self._live_first(request.branches)
        if entry := next((each for each in entries if not each.position(request.until).done), None):
            own, live = entry.scale.request(request), self._activated(entry, will_change=True)
            entry.step, entry.measured, entry.scored = min(own.until, entry.step + limit), None, {}
            live.window = own.window
            live.advance(entry.step)
            if entry.step == own.until:
                self._measure(entry, own)
        return {id: self._entries[id].position(request.until) for id in request.branches}

    def score(self, request: TrainRequest) -> list[EvalResult]:
        results = {e.branch.id: self._score(e, request) for e in self._live_first(request.branches)}
        return [results[id] for id in request.branches]

    def _score(self, entry: _Entry, request: TrainRequest) -> EvalResult:
        result = replace(
            self._measure(entry, entry.scale.request(request)),
            step=entry.position(request.until).step,
            partial=request.partial,
            closes=request.closes,
            window=request.window if "mean" in request.kinds else None,
        )
        if not request.closes or result.fault:
            return result
        entry.row.sums, entry.row.bad_losses = {}, 0
        entry.scores, entry.measured = result.columns("raw"), None
        if result.step % self._job.clock.steps_per_epoch:
            return result
        self._call_hooks(entry, "on_epoch_end")
        return replace(result, wants_stop=entry.row.wants_stop)

    def _measure(self, entry: _Entry, request: TrainRequest) -> EvalResult:
        """Validate a branch, unless that was done for this request as its turn ended."""
        request = replace(request, branches=(), closes=True)
        if entry.measured and entry.measured[0] == request:
            return entry.measured[1]
        row, evaluations = entry.row, {}
        # A row that is shorter than an update has the loss of the row before.
        train = {"loss": entry.scores["train_loss"]} if "train_loss" in entry.scores else {}
        result = EvalResult(entry.branch.id, entry.step, train=train | row.means())
        if not row.has_diverged:
            live = self._activated(entry)
            live.window = request.window
            row.wants_stop |= live.loop.has_ended and entry.step < live.job.clock.total
            train = result.train | live.loop.epoch_scores()
            result = replace(result, train=train, rates=live.hook.rates)
            if not live.has_diverged():
                evaluations = self._validate(entry, live, request)
        if row.has_diverged:
            result = replace(result, fault="diverged")
        else:
            valid = {kind: scores_of(each, live.job) for kind, each in evaluations.items()}
            losses = {kind: each.batch_losses for kind, each in evaluations.items()}
            result = replace(result, valid=valid, batch_losses=losses)
        entry.measured = request, result
        return result

    def _validate(
        self, entry: _Entry, live: LiveBranch, request: TrainRequest
    ) -> dict[Kind, Evaluation]:
        job, task, evaluations = live.job, live.job.task, dict[Kind, Evaluation]()
        assert isinstance(task, FrameworkTask)
        for kind in request.kinds:
            if "raw" in entry.scored.keys() & evaluations and not live.average(kind):
                evaluations[kind], entry.scored[kind] = evaluations["raw"], entry.scored["raw"]
                continue
            evaluation = evaluations[kind] = Evaluation(needs_outputs=bool(job.valid_metrics))
            evaluation.is_untrained = not live.loop.step
            # Only the first variant has a subset, and all must be scored on the same data.
            if request.partial and task.valid_subset and not job.arguments:
                evaluation.wanted = task.valid_subset.__contains__
            if not job.study.search.all_data:
                with job.stopwatch.on("validation"):
                    entry.scored[kind] = live.evaluate(evaluation, kind)
        return evaluations

    def snapshot(self, branch: int) -> Snapshot:
        entry = self._entries[branch]
        entry.row.means()
        own = {"step": entry.step, "branch": branch, "scores": entry.scores}
        return self._saved(entry) | to_host(own | {"row": asdict(entry.row)})

    def finalize(self, branch: int) -> Snapshot:
        self._call_hooks(self._entries[branch], "on_round_end")
        snapshot = self.snapshot(branch)
        averages = snapshot["loop"]["averages"] | {"mean": (None, 0)}  # no later round needs it
        return snapshot | {"loop": snapshot["loop"] | {"averages": averages, "window": None}}

    def export(self, branch: int, kind: Kind) -> Export:
        entry = self._entries[branch]
        saved = self._saved(entry)
        groups = zip(saved["optimizer"]["param_groups"], saved["loop"]["rates"], strict=False)
        rated = [group | {"lr": rate} for group, rate in groups]
        if entry.key not in self._set_ups:
            self._activated(entry)
        return {
            "model": entry.scored.get(kind) or _weights_in(saved, kind),
            "optimizer": saved["optimizer"] | ({"param_groups": rated} if rated else {}),
            "groups": saved["groups"],
            "loss": saved["loss"],
            "state": with_changes(self._set_ups[entry.key], saved["state"]),
        }

    def evaluate(self, values: Values, weights: Export, split: str) -> Scores:
        return scores_of(self.evaluation(values, weights, split), self._job)

    def evaluation(self, values: Values, weights: Export, split: str) -> Evaluation:
        """What `evaluate` goes by, batch by batch."""
        self.place([Branch(-1, None, values)], None)
        (entry := self._entries.pop(-1)).is_new = False
        live = self._activated(entry, will_change=True)
        live.state.load({key: weights.get(key) for key in ("model", "loss", "state")})
        live.become(live.branch)
        learned = {name: weights["model"][name] for name in live.state.weights()}
        evaluation = Evaluation(split, needs_outputs=bool(live.job.valid_metrics))
        live.evaluate(evaluation, weights=learned)
        return evaluation

    def drop(self, branches: Sequence[int]) -> None:
        for id in branches:
            self._entries.pop(id, None)

    def release_if_idle(self) -> None:
        if not self._entries:
            self.close()

    def close(self) -> None:
        lent, self._lent = self._lent, None
        with ExitStack() as stack:
            if lent:
                stack.callback(lent[1].restore)
            self._stop_loop()

    def replica(self, branch: int) -> LiveBranch:
        """The live loop with this branch in it, for the caller to change."""
        return self._activated(self._entries[branch], will_change=True)

    def _call_hooks(self, entry: _Entry, event: str) -> None:
        if self._job.task.callbacks:
            live, step = self._activated(entry, will_change=True), entry.step
            epoch = live.job.clock.epoch_of(step)
            with live.loop.entered():
                live.call_hooks(event, step=step, epoch=epoch, scores=entry.scores)
            entry.row.wants_stop |= live.loop.seen.wants_stop

    def _live_first(self, branches: Sequence[int]) -> list[_Entry]:
        entries, holder = (self._entries[id] for id in branches), self._holder
        return sorted(entries, key=lambda entry: not (holder and holder.shares_state_with(entry)))

    def _saved(self, entry: _Entry) -> Snapshot:
        awaits_hooks = entry.is_new and self._job.task.callbacks
        if not entry.saved or "loop" not in entry.saved or awaits_hooks:
            entry.saved = self._activated(entry).snapshot()
        return entry.saved

    def _activated(self, entry: _Entry, will_change: bool = False) -> LiveBranch:
        """The live loop, with this branch in it."""
        if entry is not self._holder:
            with self._job.stopwatch.on(BOOKKEEPING):
                self._change_to(entry)
        assert self._live
        if entry.is_new:
            entry.is_new = False
            self._live.mean.load(None, 0)
            self._call_hooks(entry, "on_round_start")
        if will_change:
            entry.saved = None
        return self._live

    def _change_to(self, entry: _Entry) -> None:
        holder = self._holder
        if self._live and holder and holder.shares_state_with(entry):
            self._live.become(entry.branch)
        else:
            if holder and holder.saved is None and self._entries.get(holder.branch.id) is holder:
                self._saved(holder)
            backup = self._restored(job := self._job_of(entry))
            self._live = LiveBranch(job)
            assert entry.saved is not None
            self._live.start(entry.branch, entry.saved, backup)
            if entry.key not in self._set_ups:
                self._set_ups[entry.key] = self._live.state.set_up_since(job.task)
        self._holder, self._live.loop.row = entry, entry.row

    def _restored(self, job: Job) -> LoopBackup:
        """End the live loop, and make the job's objects ready for a new one."""
        assert isinstance(job.task, FrameworkTask)
        if self._lent and self._lent[0] is job.task.framework:
            self._stop_loop()
            self._lent[1].restore(is_quick=True)
        else:
            self.close()
            self._lent = job.task.framework, job.task.framework.backup()
        return self._lent[1]

    def _stop_loop(self) -> None:
        live, self._live, self._holder = self._live, None, None
        if live:
            live.loop.close()

    def _job_of(self, entry: _Entry) -> Job:
        """A variant's Trainer keeps its model on the device, so a GPU holds one at a time."""
        if entry.key not in self._jobs:
            if self._job.runtime.device.type != "cpu":
                self.close()
                self._jobs.clear()
            job = self._job.for_variant(values := entry.branch.values)
            accumulate = {"accumulate": values.get("accumulate", job.study.accumulate)}
            self._jobs[entry.key] = replace(job, study=job.study.model_copy(update=accumulate))
        return self._jobs[entry.key]


def _weights_in(saved: Snapshot, kind: Kind) -> dict[str, Any]:
    """Tied weights are one tensor under several names, and an average knows only one of them."""
    raw, (average, _) = saved["model"], saved["loop"]["averages"].get(kind, (None, 0))
    own = {id(raw[n]): value.to(raw[n].dtype) for n, value in (average or {}).items() if n in raw}
    return {name: own.get(id(value), value) for name, value in raw.items()}
