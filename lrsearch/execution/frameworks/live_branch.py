"""The one branch that is in the framework's loop: its rates, averages, snapshots and scores."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from lrsearch.core.protocols import Snapshot
from lrsearch.core.records import Branch, Kind
from lrsearch.execution.frameworks.loop import FrameworkLoop, LoopSettings
from lrsearch.execution.frameworks.scores import Evaluation
from lrsearch.execution.step_hook import StepHook
from lrsearch.task import BranchState
from lrsearch.training.branches import setter_for
from lrsearch.training.framework_task import FrameworkTask
from lrsearch.training.job import Job
from lrsearch.training.nested import is_equal, to_host
from lrsearch.training.optimizers import own_rates
from lrsearch.training.randomness import seed_globals
from lrsearch.training.state import (
    LoopBackup,
    LoopState,
    MovingAverage,
    WindowMean,
    load_where_it_fits,
    named_parameters,
    optimizers_in,
    restore_optimizer,
    saved_optimizer,
)

_CHECK_EVERY = 8
"""The losses are read after so many updates, since that makes a GPU wait."""
_HUGE = 1e12


class LiveBranch:
    """A framework's loop under the step hook. `start` it, and in any case close its `loop`.

    Attributes:
        window: The steps over which it gathers mean weights.
    """

    branch: Branch

    def __init__(self, job: Job) -> None:
        assert isinstance(job.task, FrameworkTask)
        self.job, self._task = job, job.task
        settings = LoopSettings.of(job.study, job.runtime)
        settings = replace(settings, clock=job.clock, pass_length=job.task.pass_length)
        self.loop: FrameworkLoop = job.task.framework.loop_kind(job.task.framework, settings)
        self._setter, self._own_rates = setter_for(job.task, job), own_rates(job.task.optimizer)
        self.hook = StepHook(self._rates_for, self._before_update, self._after_update)
        self.window: tuple[int, int] | None = None
        self._captured: Snapshot | None = None
        self._tracked: dict[str, Tensor] = {}
        self._before_pass: dict[str, Any] | None = None

    def start(self, branch: Branch, snapshot: Snapshot, backup: LoopBackup) -> None:
        """Call the framework's loop, and bring it to the snapshot. An empty one is the task's."""
        task, loop, initial = self._task, self.loop, self._task.model.state_dict()
        if snapshot:
            loop.start(snapshot["step"], snapshot.get("loop", {}).get("place", {}), initial)
        else:
            loop.start(weights=initial)
        load_where_it_fits(named_parameters(loop), named_parameters(task))  # late layers, the loss
        self._take_over_the_optimizer()
        loop.callbacks = copy.deepcopy(task.callbacks, {id(task.model): loop.model})
        loop.seen = BranchState(loop.model, loop.optimizer, task.loss and loop.loss, loop.callbacks)
        frozen = {name: initial[name] for name in self.job.frozen}
        self.state = LoopState(loop, loop.settings.device, frozen, backup)
        self.mean, self._ema = WindowMean(loop.model), MovingAverage(loop.model)
        loop.before_pass = self._note_the_pass
        if snapshot:
            self._load(snapshot)
            if loop.place["is_in_pass"] and not loop.has_ended:
                self._enter_the_pass_again(snapshot)
            self.become(branch)
        else:
            saved = saved_optimizer(task)
            if task.keeps_scheduler:  # it has set the first step's rates and momenta
                saved["optimizer"]["param_groups"] = loop.optimizer.state_dict()["param_groups"]
            restore_optimizer(loop, saved)
            loop.enter_pass()  # validation may count on what that sets up
            self.become(branch)
            loop.call_hooks("on_run_start")

    def _note_the_pass(self) -> None:
        groups = len(self.loop.optimizer.param_groups)
        self._before_pass = {"attributes": self.state.attributes(), "groups": groups}

    def _enter_the_pass_again(self, snapshot: Snapshot) -> None:
        """Its start hooks may do what no snapshot holds, such as change the data.

        So they run again, on the attributes and groups that they found the first time.
        """
        if before := snapshot.get("loop", {}).get("before_pass"):
            self.state.put_back(before["attributes"])
            del self.loop.optimizer.param_groups[before["groups"] :]
        self.loop.enter_pass()
        self._load(snapshot)

    def become(self, branch: Branch) -> None:
        """Train as this branch from here on."""
        seen = self.loop.seen
        self.branch, seen.branch, seen.values = branch, branch.id, branch.values
        self._captured, self._searched = None, self._setter.rates(branch.values)
        self._setter.apply(seen, branch.values)

    def _take_over_the_optimizer(self) -> None:
        """Put in the optimizer that the search has chosen, and stop the schedulers."""
        task, loop = self._task, self.loop
        if task.chooses_optimizer:
            own, kind = named_parameters(loop), type(task.optimizer)
            pairs = zip(task.optimizer.param_groups, saved_optimizer(task)["groups"], strict=True)
            groups = [group | {"params": [own[name] for name in names]} for group, names in pairs]
            loop.use_optimizer(kind(groups))  # type: ignore[call-arg]
        self._optimizers = optimizers_in(loop.optimizer)
        for scheduler in () if task.keeps_scheduler else loop.schedulers():
            # A `LambdaLR` overwrites what other code did to the rates, and so does its stand-in.
            rates = self._own_rates if isinstance(scheduler, LambdaLR) else ()
            scheduler.step = lambda *_, rates=rates, **__: self._set_owners_rates(rates)

    def _set_owners_rates(self, rates: Sequence[float]) -> None:
        for group, rate in zip(self.loop.optimizer.param_groups, rates, strict=False):
            group["lr"] = rate

    def _load(self, snapshot: Snapshot) -> None:
        loop = self.loop
        self.state.load(snapshot)
        restore_optimizer(loop, snapshot)
        self._set_owners_rates(self._own_rates)
        if saved := snapshot.get("loop"):
            self._set_owners_rates(saved["owners_rates"])
            loop.randomness, loop.seen.wants_stop = saved["randomness"], saved["wants_stop"]
            self.hook.rates, self.mean.window = saved["rates"], saved["window"]
            self._track_weights()
            self.mean.load(*saved["averages"]["mean"])
            self._ema.load(*saved["averages"]["ema"])
        loop.seek()
        if saved and saved["ended_in"] == self.job.clock.total:  # else the run was made longer
            loop.next_step = math.inf

    def snapshot(self) -> Snapshot:
        loop, averages = self.loop, {"mean": self.mean, "ema": self._ema}
        own = {
            "place": loop.saved_place() | {"accumulate": loop.settings.accumulate},
            "before_pass": self._before_pass if loop.place["is_in_pass"] else None,
            "randomness": loop.randomness,
            "ended_in": self.job.clock.total if loop.has_ended else None,
            "owners_rates": [float(group["lr"]) for group in loop.optimizer.param_groups],
            "rates": self.hook.rates,
            "window": self.mean.window,
            "wants_stop": loop.seen.wants_stop,
            "averages": {kind: (each.named(), each.count) for kind, each in averages.items()},
        }
        return self._capture() | to_host(saved_optimizer(loop) | {"loop": own, "step": loop.step})

    def _capture(self) -> Snapshot:
        """All but the optimizer and the loop. Evaluations leave it as it is, and share one copy."""
        self._captured = self._captured or self.state.snapshot()
        return self._captured

    def advance(self, step: int) -> None:
        """Train up to this step. At the run's last one, the loop runs its end hooks too."""
        self._captured = None
        with self._noticing_divergence(), self.hook.installed():
            self.loop.advance(math.inf if step >= self.job.clock.total else step)

    def call_hooks(self, event: str, **shown: Any) -> None:
        """Call lrsearch's callbacks for an event that the search has, and the loop does not."""
        self._captured = None
        self.loop.call_hooks(event, **shown)

    def _rates_for(self, optimizer: Optimizer) -> list[float] | None:
        """Where the owner's code has halved its own rate, the searched one is halved too."""
        if optimizer not in self._optimizers:
            return None
        factor = self.job.clock.factor(int(self.loop.next_step) - 1, self.branch.ramp)
        pairs = dict(enumerate(zip(self._searched, self._own_rates, strict=True)))
        usual = self.branch.lr, next(filter(None, self._own_rates))
        rates = []
        for index, group in enumerate(optimizer.param_groups):
            # A group that was added later, or started at a rate of 0, goes by the first one.
            searched, own = pairs[index] if index in pairs and pairs[index][1] else usual
            rates.append(factor * (searched * (float(group["lr"]) / own)))
        return rates

    def _before_update(self) -> None:
        if (limit := self.job.study.clip_value) and not self.loop.clips_by_value:
            nn.utils.clip_grad_value_(self.loop.model.parameters(), limit)
        self.loop.call_hooks("on_step_start")

    def _after_update(self) -> None:
        loop = self.loop
        steps = range(int(loop.next_step), loop.step, -1)
        if due := next((step for step in steps if self.mean.is_due(step, self.window)), None):
            self._track_weights()
            self.mean.observe(due, self.window)
        if decay := self.job.study.ema:
            self._track_weights()
            self._ema.observe(decay)
        loop.call_hooks("on_step_end")
        if (self.hook.steps + 1) % _CHECK_EVERY == 0 and self.has_diverged():
            loop.pause_soon()

    def _track_weights(self) -> None:
        """Have the averages follow the weights that train by now."""
        if (learned := self._learned()).keys() != self._tracked.keys():
            self._tracked = learned
            self.mean.track(learned)
            self._ema.track(learned)

    def _learned(self) -> dict[str, Tensor]:
        named = self.loop.model.named_parameters()
        return {name: p for name, p in named if p.requires_grad and p.is_floating_point()}

    def has_diverged(self) -> bool:
        """This waits for the device."""
        row = self.loop.row
        row.means()
        if row.bad_losses:
            row.has_diverged |= self._has_exploded()
        return row.has_diverged

    def _has_exploded(self) -> bool:
        weights = (each.detach() for each in self._learned().values())
        return any(each.numel() and not each.abs().max() < _HUGE for each in weights)

    @contextmanager
    def _noticing_divergence(self) -> Iterator[None]:
        """Some losses and distributions raise on NaN rather than pass it on."""
        try:
            yield
        except (RuntimeError, ValueError, AssertionError):
            if not self._has_exploded():
                raise
            self.loop.row.has_diverged = True

    def average(self, kind: Kind) -> WindowMean | MovingAverage | None:
        """None where the weights of this kind are the raw ones, as before the first update."""
        if kind == "mean" and self.mean.count and self.mean.window == self.window:
            return self.mean
        return self._ema if kind == "ema" and self._ema.count else None

    def evaluate(
        self, evaluation: Evaluation, kind: Kind = "raw", weights: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Run an evaluation, and undo all that it changes. Returns the weights that it saw.

        A callback or the optimizer may put its own average in place, but not over `weights`.
        """
        loop, before, scored = self.loop, self._capture(), dict[str, Any]()
        randomness, groups = loop.randomness, [dict(g) for g in loop.optimizer.param_groups]

        def before_batch(batch: Any) -> None:
            if not scored:
                loop.model.load_state_dict(weights or {}, strict=False)
                now = self.state.weights()
                scored.update(before["model"] if is_equal(now, before["model"]) else to_host(now))
            loop.call_hooks("on_eval_batch_start", batch=batch, split=evaluation.split)

        evaluation.before_batch = before_batch
        evaluation.after_batch = lambda output: loop.call_hooks("on_eval_batch_end", output=output)
        try:
            if average := self.average(kind):
                average.write()
            self._setter.restore_loss(loop.seen)
            with self._noticing_divergence(), loop.entered():
                # The run's own seed, since accelerate shuffles evaluation data by it.
                seed_globals(loop.settings.seed, loop.settings.device)
                loop.evaluate(evaluation)
        finally:
            loop.randomness = randomness
            loop.seen.split, loop.seen.batch, loop.seen.output = "train", None, {}
            for group, settings in zip(loop.optimizer.param_groups, groups, strict=False):
                group.update(settings)
            self.state.load(before)
        return scored
