"""The one branch that is in the framework's loop: its rates, averages, callbacks and scores."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from lrsearch.core.protocols import Snapshot
from lrsearch.core.records import Branch, Kind, Scores
from lrsearch.execution.frameworks.backup import Backup, load_where_it_fits
from lrsearch.execution.frameworks.loop_state import LoopParts, LoopState
from lrsearch.execution.frameworks.paused_loop import (
    Evaluation,
    FrameworkLoop,
    Listener,
    LoopSettings,
)
from lrsearch.execution.frameworks.row import Row
from lrsearch.execution.step_hook import StepHook, WeightAverage
from lrsearch.task import BranchState
from lrsearch.training.branches import setter_for
from lrsearch.training.framework_task import FrameworkTask
from lrsearch.training.job import Job
from lrsearch.training.nested import copied, is_equal, to_host
from lrsearch.training.optimizers import own_rates
from lrsearch.training.randomness import seed_globals
from lrsearch.training.state import (
    group_members,
    named_parameters,
    optimizers_in,
    running_statistics,
)

_SAMPLES_PER_WINDOW = 32
_CHECK_EVERY = 8
"""The losses are read after so many steps of the optimizer, since that makes a GPU wait."""
_HUGE = 1e12


class LiveBranch(Listener):
    """A framework's loop under the step hook. `start` it, and in any case `close` it.

    Attributes:
        row: The training scores of the branch that it holds.
        window: The steps over which it gathers mean weights.
    """

    branch: Branch

    def __init__(self, job: Job, backup: Backup) -> None:
        assert isinstance(job.task, FrameworkTask)
        self.job, self._task, self._backup = job, job.task, backup
        settings = LoopSettings.of(job.study, job.runtime)
        settings = replace(settings, clock=job.clock, pass_length=job.task.pass_length)
        self.loop: FrameworkLoop = job.task.framework.loop(settings)
        self.loop.listener = self
        self._setter, self._own_rates = setter_for(job.task, job), own_rates(job.task.optimizer)
        self._hook = StepHook(self._rates_for, self._before_step, self._after_step)
        self._averages = {"mean": WeightAverage(), "ema": WeightAverage()}
        self._gathered: tuple[int, int] | None = None
        self.window: tuple[int, int] | None = None
        self._unchanged: Snapshot | None = None
        self.row = Row()

    def start(self, branch: Branch, snapshot: Snapshot | None) -> None:
        """Call the framework's loop, and bring it to the snapshot or else to the task's state."""
        task, loop, saved = self._task, self.loop, (snapshot or {}).get("loop", {})
        initial = task.model.state_dict()
        step, place = (snapshot["step"], saved.get("place", {})) if snapshot else (0, None)
        loop.start(step, place, initial)
        parts = LoopParts(loop, copy.deepcopy(task.callbacks, {id(task.model): loop.model}))
        load_where_it_fits(named_parameters(parts), named_parameters(task))
        self._fit_optimizer(parts)
        self.state = LoopState(parts, {n: initial[n] for n in self.job.frozen}, self._backup)
        self._seen = BranchState(loop.model, loop.optimizer, task.loss and parts.loss)
        self._seen.callbacks = parts.callbacks
        if snapshot is None:
            self._load_initial_optimizer()
            loop.enter_pass()  # validation may count on what that sets up
        else:
            self._load(snapshot)
            if loop.place["is_in_pass"] and not self._has_ended(snapshot):
                loop.enter_pass()
                self._load(snapshot)
        self.become(branch)
        if snapshot is None:
            self.call_hooks("on_run_start")

    def become(self, branch: Branch) -> None:
        self.branch, self._seen.branch, self._seen.values = branch, branch.id, branch.values
        self._unchanged, self._searched = None, self._setter.rates(branch.values)
        self._setter.apply(self._seen, branch.values)

    def close(self) -> None:
        self.loop.close()

    def _fit_optimizer(self, parts: LoopParts) -> None:
        task, loop = self._task, self.loop
        if task.chooses_optimizer:
            own, theirs = named_parameters(parts), named_parameters(task)
            members = zip(
                task.optimizer.param_groups, group_members(task.optimizer, theirs), strict=True
            )
            groups = [group | {"params": [own[n] for n in names]} for group, names in members]
            kind: Any = type(task.optimizer)
            loop.use_optimizer(kind(groups))
        self._optimizers = optimizers_in(loop.optimizer)
        for scheduler in () if task.keeps_scheduler else loop.schedulers():
            is_absolute = isinstance(scheduler, LambdaLR)
            scheduler.step = self._reset_rates if is_absolute else lambda *_, **__: None

    def _reset_rates(self, *_: Any) -> None:
        """A `LambdaLR` overwrites what other code did to the rates, and so does this for it."""
        self._set_owners_rates(self._own_rates)

    def _set_owners_rates(self, rates: Sequence[float]) -> None:
        for group, rate in zip(self.loop.optimizer.param_groups, rates, strict=False):
            group["lr"] = rate

    def _load_initial_optimizer(self) -> None:
        task = self._task
        state = task.optimizer.state_dict()
        if task.keeps_scheduler:  # it has set the first step's rates and momenta
            state["param_groups"] = self.loop.optimizer.state_dict()["param_groups"]
        groups = group_members(task.optimizer, named_parameters(task))
        self.state.load_optimizer({"optimizer": state, "groups": groups})

    def _has_ended(self, snapshot: Snapshot) -> bool:
        """A run that has been made longer goes on from where its loop had ended."""
        return snapshot.get("loop", {}).get("ended_in") == self.job.clock.total

    def _load(self, snapshot: Snapshot) -> None:
        loop, saved = self.loop, snapshot.get("loop", {})
        self.state.load(snapshot)
        self.state.load_optimizer(snapshot)
        self._set_owners_rates(saved.get("owners_rates", self._own_rates))
        loop.randomness = saved.get("randomness", loop.randomness)
        self._hook.rates = saved.get("rates", ())
        self._gathered, self._seen.wants_stop = saved.get("window"), saved.get("wants_stop", False)
        for kind, (values, count) in saved.get("averages", {}).items():
            self._averages[kind] = WeightAverage(copied(values, str(loop.settings.device)), count)
        loop.seek()
        if self._has_ended(snapshot):
            loop.next_step = math.inf

    def snapshot(self) -> Snapshot:
        loop = self.loop
        own = {
            "place": loop.saved_place(),
            "randomness": loop.randomness,
            "ended_in": self.job.clock.total if loop.has_ended else None,
            "owners_rates": [float(group["lr"]) for group in loop.optimizer.param_groups],
            "rates": self._hook.rates,
            "window": self._gathered,
            "wants_stop": self._seen.wants_stop,
            "averages": {kind: (each.values, each.count) for kind, each in self._averages.items()},
        }
        saved = self._captured() | self.state.capture_optimizer()
        return saved | {"loop": to_host(own), "step": loop.step}

    def _captured(self) -> Snapshot:
        """The state as it is. Evaluations leave it so, and can share one copy."""
        self._unchanged = self._unchanged or self.state.capture()
        return self._unchanged

    def forget_mean(self) -> None:
        self._averages["mean"], self._gathered = WeightAverage(), None

    @property
    def rates(self) -> tuple[float, ...]:
        """Those of the last step."""
        return self._hook.rates

    @property
    def wants_stop(self) -> bool:
        """Whether one of lrsearch's own callbacks has asked for that."""
        return self._seen.wants_stop

    def advance(self, step: int) -> None:
        """Train up to this step. At the run's last one, the loop runs its end hooks too."""
        self._unchanged = None
        try:
            with self._hook.installed():
                self.loop.advance(math.inf if step >= self.job.clock.total else step)
        except (RuntimeError, ValueError, AssertionError):
            # Some losses and distributions raise on NaN rather than pass it on.
            if not self._has_exploded():
                raise
            self.row.has_diverged = True

    def check_loss(self) -> None:
        if self.row.has_bad_loss():
            self.row.has_diverged |= self._has_exploded()

    def _has_exploded(self) -> bool:
        return any(
            t.numel() and not t.detach().abs().max() < _HUGE for t in self._learned().values()
        )

    def _learned(self) -> dict[str, Tensor]:
        named = self.loop.model.named_parameters()
        return {name: p for name, p in named if p.requires_grad and p.is_floating_point()}

    def _rates_for(self, optimizer: Optimizer) -> list[float] | None:
        """Where the owner's code has halved its own rate, the searched one is halved too."""
        if optimizer not in self._optimizers:
            return None
        owners = [group["lr"] for group in optimizer.param_groups]
        factor = self.job.clock.factor(int(self.loop.next_step) - 1, self.branch.ramp)
        usual = self.branch.lr, next(filter(None, self._own_rates))
        pairs = [*zip(self._searched, self._own_rates, strict=True), *[usual] * len(owners)]
        return [
            factor * (searched * (float(rate) / own) if own else float(rate) * usual[0] / usual[1])
            for rate, (searched, own) in zip(owners, pairs, strict=False)
        ]

    def _before_step(self) -> None:
        self.loop.before_step()
        self.call_hooks("on_step_start")

    def _after_step(self) -> None:
        start, end, window = self.loop.step, self.loop.next_step, self.window
        if window and window[0] < end <= window[1]:
            if window != self._gathered:
                self.forget_mean()
            self._gathered, stride = window, max(1, (window[1] - window[0]) // _SAMPLES_PER_WINDOW)
            if (window[1] - start - 1) // stride * stride >= window[1] - end:
                self._averages["mean"].add(self._learned() | running_statistics(self.loop.model))
        if decay := self.job.study.ema:
            count = (ema := self._averages["ema"]).count
            share = 1 - min(decay, (1 + count) / (10 + count))
            ema.add(self._learned() | running_statistics(self.loop.model), share)
        self.call_hooks("on_step_end")
        if (self._hook.steps + 1) % _CHECK_EVERY == 0:
            self.check_loss()
            if self.row.has_diverged:
                self.loop.pause_soon()

    def batch_started(self, batch: Any, step: int) -> Any:
        seen, per_epoch = self._seen, self.job.clock.steps_per_epoch
        seen.batch, seen.step, seen.epoch = batch, step, step // per_epoch + 1
        if step % per_epoch == 0:
            self.call_hooks("on_epoch_start")
        self.call_hooks("on_batch_start")
        return seen.batch

    def batch_ended(self, loss: Any, weight: float) -> None:
        seen = self._seen
        if loss is not None:
            self.row.add("loss", loss, weight)
        seen.step, seen.output = seen.step + 1, {"loss": loss}
        self.call_hooks("on_batch_end")
        seen.batch, seen.output = None, {}

    def logged(self, name: str, value: Any, weight: float) -> None:
        self.row.add(name, value, weight)

    def call_hooks(self, event: str) -> None:
        for callback in self._seen.callbacks:
            getattr(callback, event)(self._seen)

    def between_steps(self, event: str, step: int, scores: Scores) -> None:
        """Call the hooks of an event that the search has, and the loop does not."""
        seen, self._unchanged = self._seen, None
        seen.step, seen.epoch, seen.scores = step, self.job.clock.epoch_of(step), scores
        with self.loop.entered():
            self.call_hooks(event)

    def average(self, kind: Kind) -> Mapping[str, Tensor]:
        """None of the weights for "raw", or where no step has been averaged yet."""
        is_stale = kind == "raw" or (kind == "mean" and self._gathered != self.window)
        return {} if is_stale else self._averages[kind].values

    def evaluate(
        self, evaluation: Evaluation, kind: Kind = "raw", weights: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Run an evaluation, and undo all that it changes. Returns the weights that it saw.

        A callback or the optimizer may put its own average in place, but not over `weights`.
        """
        loop, seen, before = self.loop, self._seen, self._captured()
        randomness, groups = loop.randomness, [dict(g) for g in loop.optimizer.param_groups]
        scored: dict[str, Any] = {}

        def before_batch(batch: Any) -> None:
            if not scored:
                loop.model.load_state_dict(weights or {}, strict=False)
                now = self.state.weights()
                scored.update(before["model"] if is_equal(now, before["model"]) else to_host(now))
            seen.batch = batch
            self.call_hooks("on_eval_batch_start")

        def after_batch(output: dict[str, Any]) -> None:
            seen.output = output
            self.call_hooks("on_eval_batch_end")

        evaluation.before_batch, evaluation.after_batch = before_batch, after_batch
        try:
            seen.split = evaluation.split
            loop.model.load_state_dict(self.average(kind), strict=False)
            self._setter.restore_loss(seen)
            with loop.entered():
                # The run's own seed, since accelerate shuffles evaluation data by it.
                seed_globals(loop.settings.seed, loop.settings.device)
                loop.evaluate(evaluation)
        except (RuntimeError, ValueError, AssertionError):
            if not self._has_exploded():
                raise
            self.row.has_diverged = True
        finally:
            loop.randomness, seen.split, seen.batch, seen.output = randomness, "train", None, {}
            for group, settings in zip(loop.optimizer.param_groups, groups, strict=False):
                group.update(settings)
            self.state.load(before)
        return scored
