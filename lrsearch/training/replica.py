"""One live copy of the task, which holds one branch at a time."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lrsearch.core.errors import InputError
from lrsearch.core.protocols import Export, Snapshot
from lrsearch.core.records import Branch, Kind
from lrsearch.task import BranchState, Callback, Task
from lrsearch.training.averages import MovingAverage, WindowMean
from lrsearch.training.forward import Forward
from lrsearch.training.hyperparameters import HyperparameterSetter
from lrsearch.training.job import Job
from lrsearch.training.meter import Meter
from lrsearch.training.nested import cloned, is_plain, map_tensors, to_host
from lrsearch.training.updater import Updater

_HUGE = 1e12
"""Weights beyond this make activations overflow."""


class Replica:
    """A model, optimizer, loss and callbacks. A fork loads a snapshot into them in place."""

    branch: Branch

    def __init__(self, task: Task, job: Job, setter: HyperparameterSetter) -> None:
        self._job, self.setter = job, setter
        self.state = BranchState(task.model, task.optimizer, task.loss, task.callbacks)
        self.forward, self.updater = Forward(task), Updater(task.optimizer, job)
        self.net: Any = torch.compile(task.model) if job.study.compile else task.model
        self.meter = Meter(job.train_metrics, task.postprocess, job.runtime.device)
        self.valid_meter = Meter(job.valid_metrics, task.postprocess, job.runtime.device)
        self._learned = {n: p for n, p in task.model.named_parameters() if n not in job.frozen}
        floats = {name: p for name, p in self._learned.items() if p.is_floating_point()}
        buffers = {name: b for name, b in task.model.named_buffers() if b.is_floating_point()}
        self.mean, self.ema = WindowMean(floats), MovingAverage(floats | buffers)
        self._hooks = {
            event: [getattr(each, event) for each in task.callbacks if _overrides(each, event)]
            for event in vars(Callback)
            if event.startswith("on_")
        }
        self.rates: list[float] = []
        self.born, self.diverged = 0, False

    def call_hooks(self, event: str) -> None:
        for hook in self._hooks[event]:
            hook(self.state)

    def train_step(self, batch: Any, window: tuple[int, int] | None) -> None:
        """One batch: forward, backward and, once enough are accumulated, the optimizer's step."""
        state, job, updater = self.state, self._job, self.updater
        per_epoch = job.clock.steps_per_epoch
        state.batch, state.epoch = batch, state.step // per_epoch + 1
        updater.set_rates(self.rates, job.clock.factor(state.step, self.branch.ramp))
        if state.step % per_epoch == 0:
            self.call_hooks("on_epoch_start")
        self.call_hooks("on_batch_start")
        state.output = output = self.run_forward(self.net)
        if "loss" not in output:
            raise InputError(f"The step gave no 'loss' in training, only {list(output)}.")
        accumulate = self.branch.values.get("accumulate", job.study.accumulate)
        updater.backward(output["loss"], output["weight"], accumulate)
        state.step += 1
        if updater.held >= accumulate or state.step % per_epoch == 0:
            updater.prepare()
            self.call_hooks("on_step_start")
            updater.step(output["loss"], lambda: self.run_forward(self.net)["loss"])
            if job.study.ema:
                self.ema.observe(job.study.ema)
            self.call_hooks("on_step_end")
        self.mean.observe(state.step, window)
        if updater.scaler.is_enabled():  # a batch that overflowed was skipped: it did not diverge
            output = output | {"weight": output["weight"] * output["loss"].detach().isfinite()}
        self.meter.add(output, self.forward.sums)
        self.call_hooks("on_batch_end")
        state.batch, state.output = None, {}

    def run_forward(self, model: Any) -> dict[str, Any]:
        with self._job.runtime.autocast():
            return self.forward(model, self.state.batch)

    def check_loss(self) -> None:
        """Find out whether the branch has diverged. This waits for the device."""
        loss = self.meter.mean("loss")
        self.diverged |= not math.isfinite(loss) if loss is not None else "loss" in self.meter.sums

    def has_exploded(self) -> bool:
        return any(p.numel() and not p.detach().abs().max() < _HUGE for p in self._learned.values())

    def set_mode(self, training: bool) -> None:
        for module in self._modules().values():
            module.train(training)

    @contextmanager
    def eval_weights(self, kind: Kind, changes_buffers: bool = False) -> Iterator[None]:
        """Switch to eval mode and the raw, mean or EMA weights. On exit, restore all exactly."""
        model, optimizer = self.state.model, self.state.optimizer
        has_modes = hasattr(optimizer, "eval")  # Schedule-Free's `eval` changes the weights
        changed: list[Tensor] = []
        if kind != "raw" or has_modes or changes_buffers:
            changed = [t.detach() for t in (*self._learned.values(), *model.buffers())]
        backup = cloned(changed)
        self.set_mode(training=False)
        self.setter.restore_loss(self.state)
        try:
            getattr(optimizer, "eval", lambda: None)()
            if kind != "raw":
                (self.mean if kind == "mean" else self.ema).write()
            yield
        finally:
            self._resume_training()
            for tensor, saved in zip(changed, backup, strict=True):
                tensor.copy_(saved)
            self.state.batch, self.state.output, self.state.split = None, {}, "train"

    def export(self) -> Export:
        """The model and optimizer as they are now, in the layout that users expect."""
        exported = {"model": self._model_state(), "optimizer": self.state.optimizer.state_dict()}
        return map_tensors(lambda t: t if t.is_sparse else t.contiguous(), to_host(exported))

    def snapshot(self) -> Snapshot:
        state = self.state
        weights = self._model_state()
        loss = dict(state.loss.state_dict()) if isinstance(state.loss, nn.Module) else None
        progress = {"branch": state.branch, "step": state.step, "born": self.born}
        return to_host(
            progress
            | self.updater.state_dict()
            | {
                "diverged": self.diverged,
                "wants_stop": state.wants_stop,
                "scores": dict(state.scores),
                "model": weights,
                "buffers": {n: b for n, b in state.model.named_buffers() if n not in weights},
                "requires_grad": [p.requires_grad for p in self._learned.values()],
                "loss": loss,
                "ema": self.ema.named(),
                "ema_count": self.ema.count,
                "mean": (self.mean.named(), self.mean.count, self.mean.window),
                "meter": self.meter.state_dict(),
                "callbacks": [_plain_state(callback) for callback in state.callbacks],
            }
        )

    def load(self, snapshot: Snapshot) -> None:
        state = self.state
        state.model.load_state_dict(snapshot["model"], strict=False)
        for name, buffer in snapshot["buffers"].items():  # those that are not persistent
            _put_buffer(state.model, name, buffer, self._job.runtime.device)
        for parameter, flag in zip(self._learned.values(), snapshot["requires_grad"], strict=True):
            parameter.requires_grad_(flag)
        if isinstance(state.loss, nn.Module):
            state.loss.load_state_dict(snapshot["loss"])
        self.updater.load_state_dict(snapshot)
        self.ema.load(snapshot["ema"], snapshot["ema_count"])
        named, count, self.mean.window = snapshot["mean"]
        self.mean.load(named, count)
        self.meter.load_state_dict(snapshot["meter"])
        for callback, saved in zip(state.callbacks, snapshot["callbacks"], strict=True):
            on_device = map_tensors(lambda t: t.to(self._job.runtime.device), cloned(saved))
            callback.load_state_dict(on_device)
        state.step, state.scores = snapshot["step"], snapshot["scores"]
        state.epoch, state.wants_stop = self._job.clock.epoch_of(state.step), snapshot["wants_stop"]
        self.born, self.diverged = snapshot["born"], snapshot["diverged"]

    def load_branch(self, branch: Branch, snapshot: Snapshot) -> None:
        """Continue a branch from its own snapshot, or start it from its parent's.

        Its values are applied last, or the optimizer's saved settings would overwrite them.
        """
        self.load(snapshot)
        self.branch, self.state.branch, self.state.values = branch, branch.id, branch.values
        self.rates = self.setter.rates(branch.values)
        self._resume_training()
        if snapshot["branch"] != branch.id:
            self.born = self.state.step
            self.meter.reset()
            self.call_hooks("on_round_start")

    def _resume_training(self) -> None:
        getattr(self.state.optimizer, "train", lambda: None)()
        self.set_mode(training=True)
        self.setter.apply(self.state, dict(self.state.values))

    def _modules(self) -> dict[str, nn.Module]:
        parts = {"model": self.state.model, "loss": self.state.loss}
        return {name: part for name, part in parts.items() if isinstance(part, nn.Module)}

    def _model_state(self) -> dict[str, Any]:
        entries = self.state.model.state_dict(keep_vars=True)
        return {name: value for name, value in entries.items() if name not in self._job.frozen}


def _overrides(callback: Callback, event: str) -> bool:
    return getattr(type(callback), event) is not getattr(Callback, event)


def _plain_state(callback: Callback) -> Mapping[str, Any]:
    return {name: value for name, value in callback.state_dict().items() if is_plain(value)}


def _put_buffer(model: nn.Module, path: str, value: Tensor, device: torch.device) -> None:
    owner, _, name = path.rpartition(".")
    own = getattr(module := model.get_submodule(owner), name)
    if own is not None and own.shape == value.shape:
        own.copy_(value)
    else:  # a cache that grows with the inputs, such as rotary embeddings keep
        setattr(module, name, value.to(device, copy=True))
