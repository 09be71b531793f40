"""A module's hooks, called in the order of Lightning's own loops."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lrsearch.adapters.lightning.columns import score_name
from lrsearch.adapters.lightning.library import defines
from lrsearch.adapters.lightning.loaders import Numbered
from lrsearch.adapters.lightning.logs import Logs
from lrsearch.adapters.lightning.stand_in import Plan, StandInTrainer, attach
from lrsearch.core.errors import InputError
from lrsearch.task import BranchState
from lrsearch.training.nested import sample_count
from lrsearch.training.state import ExtraState

_TRAINERS_STATE = ("current_epoch", "global_step", "should_stop", "callback_metrics")


@dataclass
class Progress:
    """Attributes:
    batches: Those that have been started, in all epochs.
    held: Those whose gradients are accumulated now.
    is_skipping: Whether `on_train_batch_start` has ended the epoch early.
    is_validated: Whether the epoch has had the one validation that Lightning would give it.
    """

    batches: int = 0
    held: int = 0
    is_in_epoch: bool = False
    is_skipping: bool = False
    is_validated: bool = False


class Loop(StandInTrainer):
    """One module's way through `Trainer.fit`. Its caller owns the data and the optimizer's step."""

    def __init__(self, module: Any, plan: Plan, device: torch.device) -> None:
        super().__init__(module, plan, device)
        self.progress, self.train_logs, self.eval_logs = (
            Progress(),
            self.new_logs(),
            self.new_logs(),
        )
        self.is_in_batch, self._evaluated = False, 0
        self._outputs: Any = None
        self._takes_index = {
            name: _takes_index(getattr(module, name))
            for name in ("training_step", "validation_step", "test_step")
            if defines(module, name)
        }
        self.enter("train", self.train_logs)

    def start_epoch(self) -> None:
        progress = self.progress
        progress.is_in_epoch, progress.is_skipping, progress.is_validated = True, False, False
        self.current_epoch = int(progress.batches // self.num_training_batches)
        self.train_logs.entries = {}
        self.call("on_train_epoch_start")

    def start_batch(self, batch: Any) -> Any:
        """Returns the batch as the transfer hooks leave it."""
        progress, fit_loop = self.progress, self.fit_loop
        if not progress.is_in_epoch:
            self.start_epoch()
        fit_loop.total_batch_idx, progress.batches = progress.batches, progress.batches + 1
        fit_loop.batch_idx = int(fit_loop.total_batch_idx % self.num_training_batches)
        self.is_last_batch, self.is_in_batch = self.is_at_pass_end, not progress.is_skipping
        if self.is_in_batch:
            self.train_logs.start_batch(batch := self.transferred(batch, 0))
            progress.is_skipping = self.call("on_train_batch_start", batch, self._index) == -1
            self.is_in_batch = not progress.is_skipping
        return batch

    @property
    def is_at_pass_end(self) -> bool:
        return self.progress.batches % self.num_training_batches == 0

    @property
    def _index(self) -> int:
        return max(0, self.fit_loop.batch_idx)

    def training_step(self, batch: Any) -> dict[str, Any]:
        """The step's output for the runner. Its weight is 0 if the step has skipped the batch."""
        rows, outputs = sample_count(batch), self._step("training_step", batch, self._index)
        self._outputs = {"loss": outputs} if isinstance(outputs, Tensor) else outputs
        if outputs is None:
            return self.no_output()
        if not isinstance(self._outputs, Mapping) or self._outputs.get("loss") is None:
            raise InputError("training_step should return a loss, a dict with 'loss', or None.")
        return {"loss": self._outputs["loss"], "weight": rows} | _for_metrics(outputs)

    def no_output(self) -> dict[str, Any]:
        return {"loss": torch.zeros((), device=self.strategy.root_device), "weight": 0}

    def backward(self, scale: Callable[[Tensor], Tensor]) -> Tensor | None:
        """Each batch counts for 1/`accumulate_grad_batches`, even in a short last group."""
        if self.progress.held == 1:
            optimizer = self.optimizers[0]
            self.call("on_before_zero_grad", optimizer)
            self.call("optimizer_zero_grad", self.current_epoch, self._index, optimizer)
        if self._outputs is None:
            return None
        loss = self._outputs["loss"] / self.accumulate_grad_batches
        self._outputs = {**self._outputs, "loss": loss.detach().clone()}
        self.call("on_before_backward", scaled := scale(loss))
        self.call("backward", scaled)
        self.call("on_after_backward")
        return self._outputs["loss"]

    def finish_gradients(self) -> None:
        self.call("on_before_optimizer_step", optimizer := self.optimizers[0])
        self.call(
            "configure_gradient_clipping",
            optimizer,
            gradient_clip_val=self.gradient_clip_val,
            gradient_clip_algorithm=self.gradient_clip_algorithm,
        )

    def optimizer_step(self, closure: Callable[[], Any]) -> None:
        """The module's `optimizer.step(closure)` arrives at `self.strategy.optimizer_step`."""
        wrapper = self.model.optimizers()
        self.call("optimizer_step", self.current_epoch, self._index, wrapper, closure)
        self.global_step, self.progress.held = self.global_step + 1, 0

    def end_batch(self, batch: Any) -> None:
        self.callback_metrics |= self.train_logs.step_values()
        self.call("on_train_batch_end", self._outputs or {}, batch, self._index)
        self.callback_metrics |= self.train_logs.step_values()
        self.train_logs.start_batch(None)
        self.is_in_batch, self._outputs = False, None

    def end_epoch(self) -> None:
        self._reduce_around("on_train_epoch_end", self.train_logs)
        self.train_logs.reset_metrics()
        self.current_epoch, self.progress.is_in_epoch = self.current_epoch + 1, False
        self.progress.held = 0

    def start_evaluation(self, split: str, is_first: bool) -> None:
        """Test data without a `test_step`, and training data, go through `validation_step`.

        A validation that `is_first`, before any training, is what Lightning calls a sanity check.
        """
        is_test = split == "test" and defines(self.model, "test_step")
        self.eval_logs, self._evaluated = self.new_logs(), 0
        self.enter(
            "test" if is_test else "sanity_check" if is_first else "validate", self.eval_logs
        )
        self.call(f"on_{self._stage}_start")
        self.call(f"on_{self._stage}_epoch_start")

    @property
    def _stage(self) -> str:
        return "test" if self.testing else "validation"

    def evaluation_step(self, batch: Any) -> dict[str, Any]:
        """The output for the runner: the batch's loss, where one is logged or returned."""
        batch, *place = batch if isinstance(batch, Numbered) else (batch, self._evaluated)
        self._evaluated, loader = self._evaluated + 1, place[1] if len(place) > 1 else None
        self.eval_logs.start_batch(batch := self.transferred(batch, loader or 0), loader)
        output = {"weight": sample_count(batch)}
        self.call(f"on_{self._stage}_batch_start", batch, *place)
        outputs = self._step(f"{self._stage}_step", batch, *place)
        self.call(f"on_{self._stage}_batch_end", outputs, batch, *place)
        loss = None if loader else _loss_of(outputs, self.eval_logs.of_batch)
        self.eval_logs.start_batch(None)
        return output | _for_metrics(outputs) | ({} if loss is None else {"loss": loss})

    def end_evaluation(self) -> dict[str, Tensor]:
        """The logged scores, under their own names."""
        self._reduce_around(f"on_{self._stage}_epoch_end", logs := self.eval_logs)
        scores = logs.reduced() | logs.epoch_values()
        self.call(f"on_{self._stage}_end")
        logs.reset_metrics()
        self.leave_evaluation()
        return scores

    def leave_evaluation(self) -> None:
        self.enter("train", self.train_logs)

    def _reduce_around(self, hook: str, logs: Logs) -> None:
        """The hook sees the epoch's values in `callback_metrics`, and may log more."""
        logs.compute_metrics()
        self.callback_metrics |= logs.epoch_values()
        self.call(hook)
        logs.compute_metrics()
        self.callback_metrics |= logs.epoch_values()

    def transferred(self, batch: Any, loader: int) -> Any:
        """The batch is on the device already. A datamodule's hook wins over the module's."""
        batch = self.precision_plugin.convert_input(batch)
        for hook, arguments in (
            ("on_before_batch_transfer", (loader,)),
            ("transfer_batch_to_device", (self.strategy.root_device, loader)),
            ("on_after_batch_transfer", (loader,)),
        ):
            if owner := next((o for o in (self.datamodule, self.model) if defines(o, hook)), None):
                batch = getattr(owner, hook)(batch, *arguments)
        return batch

    def _step(self, name: str, batch: Any, index: int, *loader: int) -> Any:
        with self.precision_plugin.forward_context():
            return self.call(name, batch, *[index] * self._takes_index[name], *loader)

    def state_dict(self) -> dict[str, Any]:
        """It refers to live values, so the caller copies it."""
        own = {name: getattr(self, name) for name in _TRAINERS_STATE}
        return own | {"progress": vars(self.progress), "logs": self.train_logs.entries}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update({name: state[name] for name in _TRAINERS_STATE})
        self.progress, self.train_logs.entries = Progress(**state["progress"]), state["logs"]
        self.is_in_batch, self._outputs = False, None


def training_step(plan: Plan, module: Any, batch: Any) -> dict[str, Any]:
    """The task's `step`. Trials and BatchNorm's statistics call it outside of the loop."""
    with _loop_of(module, plan) as loop:
        if loop.is_in_batch:
            return loop.training_step(batch)
        loop.leave_evaluation()
        counters = loop.global_step, loop.current_epoch
        if batches := loop.progress.batches:  # they may be past the end of the module's own tables
            loop.global_step = max(0, loop.global_step - 1)
            loop.current_epoch = int((batches - 1) // loop.num_training_batches)
        try:
            return loop.training_step(loop.transferred(batch, 0))
        finally:
            loop.global_step, loop.current_epoch = counters


def evaluation_step(plan: Plan, module: Any, batch: Any) -> dict[str, Any]:
    """The task's `eval_step`. Trials call it for a single batch."""
    with _loop_of(module, plan) as loop:
        if not loop.evaluating:
            loop.start_evaluation("valid", is_first=not loop.progress.batches)
        return loop.evaluation_step(batch)


@contextmanager
def _loop_of(module: Any, plan: Plan) -> Iterator[Loop]:
    """The module's loop, in its first epoch at least. One that has none gets one for a while."""
    if isinstance(loop := vars(getattr(module, "_orig_mod", module))["_trainer"], Loop):
        if not (loop.progress.batches or loop.progress.is_in_epoch or loop.evaluating):
            loop.start_epoch()
        yield loop
        return
    optimizer = torch.optim.SGD(module.parameters())
    extra = ExtraState(BranchState(module, optimizer, None), module.device)
    before = extra.capture()
    attach(module, loop := Loop(module, plan, module.device))
    try:
        loop.use(optimizer, len(plan.schedulers))
        loop.start_epoch()
        yield loop
    finally:
        attach(module, None)
        extra.restore_attributes(before)  # such as a list of the batches' outputs


def _takes_index(step: Callable[..., Any]) -> bool:
    """Lightning lets a step leave out `batch_idx`."""
    parameters = inspect.signature(step).parameters.values()
    return len(parameters) > 1 or any(each.kind is each.VAR_POSITIONAL for each in parameters)


def _for_metrics(outputs: Any) -> dict[str, Any]:
    names = ("predictions", "targets") if isinstance(outputs, Mapping) else ()
    return {name: outputs[name] for name in names if name in outputs}


def _loss_of(outputs: Any, logged: Mapping[str, Tensor]) -> Tensor | None:
    """A validation batch's loss: as it was logged, or else as the step returned it."""
    named = {score_name(name, "test"): value for name, value in logged.items()}
    if found := [named[name] for name in ("loss", "loss_dataloader_idx_0") if name in named]:
        return found[0]
    if isinstance(outputs, Mapping):
        losses = (v for name, v in outputs.items() if score_name(str(name), "test") == "loss")
        outputs = next(losses, None)
    if not (isinstance(outputs, Tensor) and not outputs.dim() and outputs.is_floating_point()):
        return None
    return None if any(value == outputs for value in named.values()) else outputs
