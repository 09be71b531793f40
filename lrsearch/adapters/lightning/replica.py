"""A replica that takes its steps, and scores its passes, through the module's own hooks."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lrsearch.adapters.lightning import edits
from lrsearch.adapters.lightning.columns import score_name
from lrsearch.adapters.lightning.library import defines
from lrsearch.adapters.lightning.loop import Loop
from lrsearch.adapters.lightning.options import Length
from lrsearch.adapters.lightning.rates import ModuleRates
from lrsearch.adapters.lightning.stand_in import Plan, attach
from lrsearch.core.protocols import Export, Snapshot
from lrsearch.core.records import Kind, Scores
from lrsearch.task import Task
from lrsearch.training import state as states
from lrsearch.training.hyperparameters import HyperparameterSetter
from lrsearch.training.job import Job
from lrsearch.training.nested import cloned, copied, to_host
from lrsearch.training.replica import Replica

_PASS_HOOKS = tuple(
    f"on_validation_{moment}" for moment in ("start", "epoch_start", "epoch_end", "end")
)


def plan_for(plan: Plan, job: Job) -> Plan:
    """The plan with the study's length and clipping, which the module may ask for."""
    study, clock = job.study, job.clock
    # Trials under a budget have a clock of one epoch, and modules divide by `max_epochs - 1`.
    run = {"epochs": study.epochs or max(2, clock.epochs), "steps_per_epoch": clock.steps_per_epoch}
    length = Length.of(plan.options, plan.per_pass, run | {"accumulate": study.accumulate})
    options, limit = plan.options, study.clip_norm or study.clip_value
    how = "norm" if study.clip_norm else "value"
    if limit and how != (options.gradient_clip_algorithm or "norm"):
        options = replace(options, gradient_clip_algorithm=how)
    return replace(plan, length=length, options=replace(options, gradient_clip_val=limit))


class LightningReplica(Replica):
    """The search validates more often than Lightning would, and undoes what that changes.

    Only the validation at the end of an epoch lasts, since Lightning has that one too.
    `on_train_epoch_end` comes after it. The weights that are kept for their scores do not have
    what that hook changes, or they would score differently.
    """

    def __init__(self, task: Task, job: Job, setter: HyperparameterSetter, plan: Plan) -> None:
        super().__init__(task, job, setter)
        module, device = task.model, job.runtime.device
        self.loop = loop = Loop(module, plan_for(plan, job), device)
        loop.use(task.optimizer, len(plan.schedulers))
        loop.strategy.optimizer_step = self._step_optimizer
        attach(module, loop)
        self._plan = plan
        self._place_tensors()
        self._module_rates = ModuleRates(task.optimizer, plan.sets_rates)
        self._keeps_gradients = defines(module, "optimizer_zero_grad")
        self._has_pass_hooks = any(defines(module, hook) for hook in _PASS_HOOKS)
        self._has_finished_validation = False
        self._back_to_validation: edits.Values | None = None
        has_several_loaders = len(plan.num_val_batches) > 1
        self._reads_scores = self._has_pass_hooks or defines(module, "on_train_epoch_end")
        job.findings.needs_whole_validation = self._reads_scores or has_several_loaders
        if plan.options.precision.endswith("-mixed"):  # as `Trainer.validate` would
            job.findings.validation_needs_autocast = True

    def _learn(self) -> dict[str, Any]:
        loop, state, outputs = self.loop, self.state, []

        @torch.enable_grad()
        def closure() -> Tensor | None:
            with self._job.runtime.autocast():
                outputs.append(self.forward.train(self.net, state.batch))
            return loop.backward(self.updater.scaler.scale)

        self._back_to_validation = None
        if self.accumulate != loop.length.accumulate_grad_batches:  # it is searched
            loop.length = replace(loop.length, accumulate_grad_batches=self.accumulate)
        with self._module_rates.shown():
            state.batch, state.step = loop.start_batch(state.batch), state.step + 1
            self._copy_unfrozen()
            if loop.is_in_batch:
                loop.progress.held += 1
                if loop.progress.held >= self.accumulate or loop.is_last_batch:
                    loop.optimizer_step(closure)
                else:
                    closure()
                loop.end_batch(state.batch)
            if loop.is_last_batch and state.step % self._job.clock.steps_per_epoch:
                loop.end_epoch()  # under `max_steps`, where no validation follows
        self.updater.held = loop.progress.held or int(self._keeps_gradients)
        if not self.updater.held:
            self.updater.clear()
        self._note_stop()
        state.output = outputs[0] if outputs else loop.no_output()
        return state.output

    def _step_optimizer(self, optimizer: Any, closure: Callable[[], Any], **keywords: Any) -> Any:
        """Where Lightning's wrapper of the optimizer sends `step`."""
        updater, study, losses = self.updater, self._job.study, []

        def compute() -> Any:
            losses.append(closure())
            if has_gradients():
                updater.unscale()
            self.loop.finish_gradients()
            if study.clip_norm and study.clip_value:  # a Trainer has only one of them
                torch.nn.utils.clip_grad_value_(self._learned.values(), study.clip_value)
            return losses[-1]

        def has_gradients() -> bool:
            return any(p.grad is not None for p in self._learned.values())

        needs_closure = self._job.findings.needs_closure
        if not needs_closure:
            compute()
        with self._module_rates.hidden():
            self._before_step()
            if needs_closure or has_gradients():
                with self._module_rates.applied():
                    updater.move(compute if needs_closure else None, **keywords)
            self._after_step()
        updater.recomputed += max(0, len(losses) - 1)
        return losses[0] if losses else None

    def call_hooks(self, event: str) -> None:
        loop = self.loop
        if (
            event == "on_epoch_end"
            and loop.progress.is_in_epoch
            and (loop.is_at_pass_end or self.state.step == self._job.clock.total)
        ):
            self._end_epoch()
        super().call_hooks(event)

    def _end_epoch(self) -> None:
        module = self.state.model
        may_edit = defines(module, "on_train_epoch_end")
        before = edits.read_values(self._learned, self.extra) if may_edit else None
        with self._module_rates.shown():
            self.loop.end_epoch()
        self._note_stop()
        if before:
            after = edits.read_values(self._learned, self.extra)
            self._back_to_validation = edits.to_undo(before, after, module)

    def _note_stop(self) -> None:
        loop = self.loop
        is_long_enough = loop.current_epoch >= (loop.options.min_epochs or 0)
        if (
            loop.should_stop
            and is_long_enough
            and loop.global_step >= (loop.options.min_steps or 0)
        ):
            self.state.stop()

    def logged_scores(self) -> Scores:
        return _as_scores(self.loop.train_logs.reduced(), "train")

    def start_evaluation(self, split: str) -> None:
        super().start_evaluation(split)
        hook = "on_test_model_eval" if split == "test" else "on_validation_model_eval"
        with self._module_rates.shown():
            if defines(self.state.model, hook):  # it decides which modules leave training mode
                self._restore_modes()
                self.loop.call(hook)
            is_first = not self.state.step and self.branch.id >= 0  # others hold loaded weights
            if is_first and not self.loop.options.num_sanity_val_steps:
                self.loop.start_epoch()  # the module may count on having been through that
            self.loop.start_evaluation(split, is_first)
        self._has_finished_validation = False

    def finish_evaluation(self) -> Scores:
        split = "test" if self.loop.testing else "valid"
        with self._module_rates.shown():
            logged = self.loop.end_evaluation()
        self._has_finished_validation = split == "valid"
        scores = super().finish_evaluation()
        if any(score_name(name, split) == "loss" for name in logged):
            scores.pop("loss", None)  # even if the logged one is NaN, and so left out
        return scores | _as_scores(logged, split)

    @contextmanager
    def eval_weights(self, kind: Kind) -> Iterator[None]:
        may_last, lasting = kind == "raw" and self._is_validation_due(), None
        position, self._has_finished_validation = copied(self._loop_state()), False
        try:
            with super().eval_weights(kind):
                if undo := self._back_to_validation:
                    self._write(undo if kind == "raw" else undo | {"weights": {}})
                watched = self._learned if self._has_pass_hooks else {}
                before = edits.read_values(watched, self.extra) if may_last else None
                yield
                if before and self._has_finished_validation:
                    lasting = edits.differing(edits.read_values(watched, self.extra), before)
        finally:
            self.loop.leave_evaluation()
            if lasting is None:
                self._load_loop_state(position)
        if lasting is not None:
            self._keep_validation(lasting)

    def _write(self, values: edits.Values) -> None:
        edits.write_values(values, self._parameters, self.extra)

    def awaits_validation(self) -> bool:
        is_validating = not self._job.study.search.all_data
        return self._reads_scores and is_validating and self._is_validation_due()

    def _is_validation_due(self) -> bool:
        loop, study = self.loop, self._job.study
        is_open = loop.progress.is_in_epoch and not loop.progress.is_validated
        is_turn = (loop.current_epoch + 1) % study.validate_every == 0
        return is_open and is_turn and loop.is_at_pass_end and not study.precise_bn

    def _keep_validation(self, changed: edits.Values) -> None:
        self._write(changed)
        self.loop.progress.is_validated = True
        self.loop.call("on_validation_model_zero_grad")
        if defines(self.state.model, "on_validation_model_train"):
            states.set_mode(self._task, training=False)
            self.loop.call("on_validation_model_train")

    def _note_modes(self) -> None:
        """Lightning leaves each module's mode alone, even if the outermost one is in eval mode."""
        modules = states.named_modules(self._task)
        self._in_eval = [name for name, module in modules.items() if not module.training]

    def _restore_modes(self) -> None:
        """Lightning does not call `train`, so a module's own version of that has no say."""
        in_eval = set(self._in_eval)
        for name, module in states.named_modules(self._task).items():
            module.training = name not in in_eval

    def _resume_training(self) -> None:
        super()._resume_training()
        self._restore_modes()

    def _loop_state(self) -> dict[str, Any]:
        flags = [parameter.requires_grad for parameter in self._parameters.values()]
        own = {"factors": self._module_rates.factors, "requires_grad": flags}
        return self.loop.state_dict() | own

    def _load_loop_state(self, state: Mapping[str, Any]) -> None:
        self.loop.load_state_dict(state)
        self._module_rates.factors = state["factors"]
        for parameter, flag in zip(self._parameters.values(), state["requires_grad"], strict=True):
            parameter.requires_grad_(flag)

    def snapshot(self) -> Snapshot:
        return super().snapshot() | to_host(
            {
                "lightning": self._loop_state(),
                "back_to_validation": self._back_to_validation,
                "run_length": self._job.clock.total,
            }
        )

    def load(self, snapshot: Snapshot) -> None:
        super().load(snapshot)
        self._load_loop_state(copied(snapshot["lightning"], str(self._job.runtime.device)))
        self._back_to_validation = snapshot["back_to_validation"]
        if self._plan.from_length and snapshot["run_length"] != self._job.clock.total:
            # The run has been extended. Lightning too would set the module up again to go on.
            fresh = vars(self._job.task.model)
            vars(self.state.model).update({n: cloned(fresh[n]) for n in self._plan.from_length})
            self._place_tensors()

    def _place_tensors(self) -> None:
        own = vars(self.state.model)
        own.update({name: own[name].to(self._job.runtime.device) for name in self._plan.placed})

    def export(self) -> Export:
        self.loop.train_logs.reset_metrics()
        attach(self.state.model, None)  # so that the returned model gets no trace of the loop
        try:
            return super().export()
        finally:
            attach(self.state.model, self.loop)


def _as_scores(logged: Mapping[str, Tensor], split: str) -> Scores:
    """By the history's names. With several loaders, "loss" is the first one's."""
    scores: dict[str, float] = {}
    # Of "acc" and "val_acc", the one that names the split keeps the short name.
    for name in sorted(logged, key=lambda name: score_name(name, split) == name):
        short = score_name(name, split)
        scores[f"{short}_" if short in scores else short] = float(logged[name])
    if "loss_dataloader_idx_0" in scores:
        scores.setdefault("loss", scores["loss_dataloader_idx_0"])
    return {name: value for name, value in scores.items() if math.isfinite(value)}
