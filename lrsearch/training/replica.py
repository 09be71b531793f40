"""One live copy of the task, which holds one branch at a time."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.optim import Optimizer

from lrsearch.core.protocols import Export, Snapshot
from lrsearch.core.records import Branch, Kind
from lrsearch.task import BranchState, Callback, Task
from lrsearch.training.job import Job
from lrsearch.training.metrics.meter import Meter
from lrsearch.training.nested import cloned, copied, map_tensors, to_host
from lrsearch.training.optimizers.hyperparameters import HyperparameterSetter
from lrsearch.training.state import attributes as states
from lrsearch.training.state.averages import MovingAverage, WindowMean
from lrsearch.training.state.optimizer_state import group_members, optimizers_in
from lrsearch.training.state.sharing import SharedParameters, SharedWeights
from lrsearch.training.state.structure import Structure
from lrsearch.training.step.compiling import compiled
from lrsearch.training.step.forward import Forward
from lrsearch.training.step.rates import GroupRates
from lrsearch.training.step.updater import Updater

_HUGE = 1e12
"""Weights beyond this make activations overflow."""
_BETWEEN_STEPS = ("on_run_start", "on_round_start", "on_epoch_end", "on_round_end")


class Replica:
    """A model, optimizer, loss and callbacks. A fork loads a snapshot into them in place."""

    branch: Branch
    accumulate: int

    def __init__(self, task: Task, job: Job, setter: HyperparameterSetter) -> None:
        self._task, self._job, self.setter = task, job, setter
        self.state = BranchState(task.model, task.optimizer, task.loss, task.callbacks)
        self._in_eval = states.modules_in_eval(task)
        states.start_training(task, self._in_eval)
        self._parameters = states.named_parameters(task)
        self._structure = Structure(task)
        self.shared = SharedParameters(task.model, SharedWeights(task.model, ()))
        self.extra = states.ExtraState(task, job.runtime.device)
        self.forward = Forward(task, job)
        self.updater = Updater(task.optimizer, self._parameters, job)
        self.rates = GroupRates(task.optimizer, setter.own_value("lr"), job.warn)
        self.net: Any = compiled(task.model, job) if job.study.compile else task.model
        self.meter = Meter(job.train_metrics, task.postprocess, job, is_training=True)
        self.valid_meter = Meter(job.valid_metrics, task.postprocess, job, is_training=False)
        self._floats = {
            name: p
            for name, p in self._parameters.items()
            if p.is_floating_point()
            and (p.requires_grad or not name.startswith(states.LOSS_PREFIX))
        }
        self.mean, self.ema = WindowMean(), MovingAverage(task.model)
        self._follow_sharing()
        self._hooks = {
            event: [getattr(each, event) for each in task.callbacks if _overrides(each, event)]
            for event in vars(Callback)
            if event.startswith("on_")
        }
        self.born, self.diverged = 0, False

    def share(self, weights: SharedWeights) -> None:
        self.shared = SharedParameters(self._task.model, weights)
        self._follow_sharing()

    def _follow_sharing(self) -> None:
        """Shared parameters are in no snapshot, backup or average."""
        shared = self.shared.in_use
        self._learned = {name: p for name, p in self._parameters.items() if name not in shared}
        for average in (self.mean, self.ema):
            average.track({name: p for name, p in self._floats.items() if name not in shared})

    def _copy_unfrozen(self) -> None:
        if self.shared.copy_unfrozen():
            self._follow_sharing()

    def call_hooks(self, event: str) -> None:
        for hook in self._hooks[event]:
            hook(self.state)
        if event == "on_run_start":
            self._structure.accept_hooks()
        if self._hooks[event] and event in _BETWEEN_STEPS:  # a hook may have left it in eval mode
            self._note_modes()
            states.start_training(self._task, self._in_eval)

    def train_step(self, batch: Any, window: tuple[int, int] | None) -> None:
        """One batch: forward, backward and, once enough are accumulated, the optimizer's step.

        The weights count towards their mean if the step lies in the `window`.
        """
        state, job, updater = self.state, self._job, self.updater
        epochs_done, in_epoch = divmod(state.step, job.clock.steps_per_epoch)
        state.batch, state.epoch = batch, epochs_done + 1
        self.rates.write(job.clock.factor(state.step, self.branch.ramp))
        if not in_epoch:
            self.call_hooks("on_epoch_start")
        self.call_hooks("on_batch_start")
        untouched = cloned(state.batch) if job.needs.closure else None
        state.output = output = self.train_forward(state.batch)
        updater.backward(output["loss"], output["weight"], self.accumulate)
        state.step += 1
        if updater.held >= self.accumulate or in_epoch + 1 == job.clock.steps_per_epoch:
            updater.prepare()
            self.call_hooks("on_step_start")
            self._copy_unfrozen()
            updater.step(output["loss"], lambda: self.train_forward(cloned(untouched))["loss"])
            if job.study.ema:
                self.ema.observe(job.study.ema)
            self.call_hooks("on_step_end")
        self.mean.observe(state.step, window)
        if updater.is_scaled:  # a batch that overflowed was skipped: it did not diverge
            output = output | {"weight": output["weight"] * output["loss"].detach().isfinite()}
        self.meter.add(output, self.forward.sums, state.step - 1)
        self.call_hooks("on_batch_end")
        state.batch, state.output = None, {}

    def eval_step(self, batch: Any, split: str) -> Any:
        """Add a batch to the `valid_meter`, and give its loss if it has one."""
        state = self.state
        state.batch, state.split = batch, split
        self.call_hooks("on_eval_batch_start")
        state.output = output = self.eval_forward(state.batch)
        self.valid_meter.add(output, self.forward.sums)
        self.call_hooks("on_eval_batch_end")
        return output.get("loss")

    def train_forward(self, batch: Any) -> dict[str, Any]:
        with self._job.runtime.autocast():
            return self.forward.train(self.net, batch)

    def eval_forward(self, batch: Any) -> dict[str, Any]:
        """In full precision, so that the scores are those of the model that is returned."""
        job = self._job
        with (
            job.runtime.autocast() if job.needs.autocast_in_validation else nullcontext(),
            torch.set_grad_enabled(job.needs.gradients_in_validation),
        ):
            return self.forward.evaluate(self.state.model, batch)

    def statistics_forward(self, batch: Any) -> None:
        """Run a training batch for the sake of BatchNorm's statistics."""
        if not self._task.eval_step:
            self.eval_forward(batch)
            return
        # `eval_step` need not take training batches, and `step` need not work in eval mode.
        states.start_training(self._task, self._in_eval)
        with self._job.runtime.autocast(), torch.enable_grad():
            self.forward.train(self.state.model, batch)
        states.set_mode(self._task, training=False)

    def check_loss(self) -> None:
        """Find out whether the branch has diverged. This waits for the device."""
        loss, meter = self.meter.mean("loss"), self.meter
        if meter.undefined and not self.has_exploded():
            meter.undefined.clear()  # the mean over a batch without labels is NaN, and harmless
            loss = meter.mean("loss")
        if loss is not None:
            self.diverged |= not math.isfinite(loss)
        elif "loss" in meter.sums:  # no batch had a loss
            self.diverged |= self.updater.is_scaled or self.has_exploded()

    def has_exploded(self) -> bool:
        return any(p.numel() and not p.detach().abs().max() < _HUGE for p in self._learned.values())

    @contextmanager
    def eval_weights(self, kind: Kind) -> Iterator[None]:
        """Switch to eval mode and the raw, mean or EMA weights. On exit, restore all exactly."""
        self._structure.check(self.state)
        self._note_modes()
        self._copy_unfrozen()
        parameters = list(self._learned.values())
        values, extra = to_host(parameters), copied(self.extra.capture())
        gradients = [parameter.grad for parameter in parameters]
        try:
            for parameter in parameters:
                parameter.grad = None
            getattr(self.state.optimizer, "eval", lambda: None)()  # Schedule-Free's moves weights
            if kind != "raw":
                (self.mean if kind == "mean" else self.ema).write()
            states.set_mode(self._task, training=False)
            self.setter.restore_loss(self.state)
            yield
        finally:
            self._resume_training()
            for parameter, value, gradient in zip(parameters, values, gradients, strict=True):
                parameter.detach().copy_(value)
                parameter.grad = gradient
            self.extra.restore_buffers(extra)
            self.extra.restore_attributes(extra)
            self.state.batch, self.state.output, self.state.split = None, {}, "train"

    def export(self) -> Export:
        """The model and optimizer as they are now, in the layout that users expect."""
        optimizer = self.state.optimizer
        exported = self.extra.changes_since(self._job.task) | {
            "model": self._model_state(),
            "optimizer": optimizer.state_dict(),
            "groups": group_members(optimizer, self._parameters),
        }
        return map_tensors(lambda t: t if t.is_sparse else t.contiguous(), to_host(exported))

    def snapshot(self) -> Snapshot:
        self._structure.check(self.state)
        self._note_modes()
        self._copy_unfrozen()
        state = self.state
        progress = {"branch": state.branch, "step": state.step, "born": self.born}
        return to_host(
            progress
            | self.updater.state_dict()
            | {
                "rates": self.rates.state_dict(),
                "diverged": self.diverged,
                "wants_stop": state.wants_stop,
                "scores": dict(state.scores),
                "model": self._model_state(),
                "loss": states.loss_state(self._task),
                "state": self.extra.capture(whole=True),
                "in_eval": self._in_eval,
                "requires_grad": [p.requires_grad for p in self._learned.values()],
                "ema": self.ema.named(),
                "ema_count": self.ema.count,
                "mean": (self.mean.named(), self.mean.count, self.mean.window),
                "meter": self.meter.state_dict(),
                **states.callback_states(state.callbacks, self._job.runtime.device),
            }
        )

    def load(self, snapshot: Snapshot) -> None:
        state = self.state
        self.shared.reset(snapshot["model"])
        self._follow_sharing()
        self.extra.load_weights(snapshot, strict=False)
        left_out = self._job.frozen - snapshot["model"].keys()
        saved = [parameter for name, parameter in self._parameters.items() if name not in left_out]
        for parameter, flag in zip(saved, snapshot["requires_grad"], strict=False):
            parameter.requires_grad_(flag)
        self.updater.load_state_dict(snapshot)
        self.extra.restore_attributes(snapshot["state"])
        self.rates.load_state_dict(snapshot["rates"])
        self._in_eval = snapshot["in_eval"]
        self.ema.load(snapshot["ema"], snapshot["ema_count"])
        named, count, self.mean.window = snapshot["mean"]
        self.mean.load(named, count)
        self.meter.load_state_dict(snapshot["meter"])
        states.load_callbacks(state.callbacks, snapshot, self._job.runtime.device)
        state.step, state.scores = snapshot["step"], snapshot["scores"]
        state.epoch, state.wants_stop = self._job.clock.epoch_of(state.step), snapshot["wants_stop"]
        self.born, self.diverged = snapshot["born"], snapshot["diverged"]

    def release(self) -> None:
        """Free all that the next `load` will replace, so that the two never exist at once."""
        self.mean.load(None, 0)
        self.ema.load(None, 0)
        for parameter in self._parameters.values():
            parameter.grad = None
        optimizer = self.state.optimizer
        loads = getattr(optimizer.load_state_dict, "__func__", None)
        if loads is Optimizer.load_state_dict and len(optimizers_in(optimizer)) == 1:
            optimizer.state.clear()

    def load_branch(self, branch: Branch, snapshot: Snapshot) -> None:
        """Continue a branch from its own snapshot, or start it from its parent's.

        Its values are applied last, or the optimizer's saved settings would overwrite them.
        """
        self.load(snapshot)
        self.start(branch, is_new=snapshot["branch"] != branch.id)

    def start(self, branch: Branch, is_new: bool = True) -> None:
        """Train as this branch from here on."""
        self.branch, self.state.branch, self.state.values = branch, branch.id, branch.values
        self.accumulate = branch.values.get("accumulate", self._job.study.accumulate)
        self.rates.use(branch.lr, self.setter.rates(branch.values))
        if is_new:
            self.rates.write(self._job.clock.factor(self.state.step, branch.ramp))
        self._resume_training()
        if is_new:
            self.born, self.meter.bad_steps = self.state.step, []
            self.meter.reset()
            self.call_hooks("on_round_start")

    def _resume_training(self) -> None:
        getattr(self.state.optimizer, "train", lambda: None)()
        states.start_training(self._task, self._in_eval)
        self.setter.apply(self.state, dict(self.state.values))
        if self._job.applies:  # these may swap a layer, and do so again wherever a branch is loaded
            self._structure.accept_layers()

    def _note_modes(self) -> None:
        if self._task.model.training:
            self._in_eval = states.modules_in_eval(self._task)

    def _model_state(self) -> dict[str, Any]:
        entries = self._task.model.state_dict(keep_vars=True)
        return {name: value for name, value in entries.items() if name not in self.shared.in_use}


def _overrides(callback: Callback, event: str) -> bool:
    return getattr(type(callback), event) is not getattr(Callback, event)
