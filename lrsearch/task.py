"""The user's objects: what is trained, and the callbacks that go with it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer


@dataclass(frozen=True)
class Task:
    """A model with all that it takes to train it. lrsearch trains copies, never these objects.

    Args:
        optimizer: Or "auto", to have the search choose among AdamW, SGD and Muon.
        loss: `loss(predictions, targets)`, giving a batch's mean loss or a mapping with "loss"
            and named components. None when `step` is given.
        train_loader: Anything that can be iterated more than once; so are the other loaders.
        test_loader: Evaluated once, with the best weights, when the search has finished.
        step: `step(model, batch)`, giving a loss, or a mapping with "loss" and optionally
            "predictions", "targets", "weight" and named components.
        eval_step: Like `step`, for validation and test data. By default `step` serves there too.
        metrics: Names, torchmetrics metrics or functions; a list, or a mapping by name.
        train_metrics: The metrics of training, where they differ from those of validation.
        postprocess: `postprocess(predictions, targets)`, giving the pair that metrics see.
        pretrained: Whether the model starts from trained weights, which the search then treats
            more gently.
        directions: "min" or "max" for scores by name, such as `{"dice": "max"}`. Losses and
            torchmetrics' metrics need no entry.
        class_to_index: Found on the training data set if it has a `class_to_idx`.
    """

    model: nn.Module
    optimizer: Optimizer
    loss: Callable[..., Any] | None
    train_loader: Iterable[Any]
    valid_loader: Iterable[Any]
    _: KW_ONLY
    test_loader: Iterable[Any] | None = None
    step: Callable[[Any, Any], Any] | None = None
    eval_step: Callable[[Any, Any], Any] | None = None
    metrics: Any = ()
    train_metrics: Any = None
    postprocess: Callable[[Any, Any], tuple[Any, Any]] | None = None
    callbacks: Sequence[Callback] = ()
    pretrained: bool = False
    directions: Mapping[str, Literal["min", "max"]] = field(default_factory=dict)
    class_to_index: Mapping[str, int] | None = None


@dataclass(frozen=True)
class Scheduler:
    """A user's own scheduler. A search sets it aside, and `verify` trains with it.

    Args:
        description: What the user is told that it is, such as "your StepLR, after each epoch".
        make: `make(optimizer, updates)` gives the scheduler, for a run of so many optimizer steps.
        monitor: The history column whose value its `step` takes, if it watches for a plateau.
    """

    description: str
    make: Callable[[Optimizer, int], Any]
    interval: Literal["step", "epoch"] = "step"
    monitor: str | None = None


@dataclass(frozen=True, kw_only=True)
class PreparedTask(Task):
    """A task that lrsearch has built or copied, with what lrsearch itself needs to know of it.

    Args:
        notes: Sentences about the task that the user is shown before training.
        settings: Values of the study's `TASK_KEYS`, which apply unless the study has its own.
        ignore_index: The target that metrics leave out, where the loss does not name it.
        about: JSON facts of built-in data, such as its classes and how it was read and scaled.
        data_digest: A checksum of built-in data, so that a resume notices other data.
        head: The names of a built-in model's last layers.
        chooses_optimizer: Whether the optimizer was given as "auto".
        given_on: The device of the caller's model, where the best model is returned.
    """

    notes: tuple[str, ...] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    ignore_index: int | None = None
    about: Mapping[str, Any] = field(default_factory=dict)
    data_digest: str | None = None
    head: tuple[str, ...] = ()
    chooses_optimizer: bool = False
    given_on: str | None = None


@dataclass
class BranchState:
    """What callbacks and `apply` functions see of the branch that they belong to.

    `step` counts the batches trained so far and `epoch` counts from 1. `batch` is the branch's own
    copy, which `on_batch_start` may replace. `output` is the step's mapping: "loss", "predictions",
    "targets" and any components. `scores` holds the latest history columns, such as "valid_loss".
    """

    model: nn.Module
    optimizer: Optimizer
    loss: Callable[..., Any] | None
    callbacks: Sequence[Callback] = ()
    branch: int | None = None
    values: Mapping[str, Any] = field(default_factory=dict)
    step: int = 0
    epoch: int = 1
    split: str = "train"
    batch: Any = None
    output: Mapping[str, Any] = field(default_factory=dict)
    scores: Mapping[str, float] = field(default_factory=dict)
    wants_stop: bool = False

    @property
    def extras(self) -> Any:
        """What the batch holds beside inputs and targets, or None."""
        if isinstance(self.batch, Mapping):
            return self.batch.get("extras")
        if isinstance(self.batch, list | tuple) and len(self.batch) > 2:
            return self.batch[2] if len(self.batch) == 3 else self.batch[2:]
        return None

    def stop(self) -> None:
        """End the run at the end of this epoch, if this branch is then in the lead."""
        self.wants_stop = True


class Callback:
    """Code that runs inside training. Each branch has its own copy, forked with its weights."""

    def state_dict(self) -> dict[str, Any]:
        """What forks and resumes carry over. Override it only if that is not the attributes."""
        return dict(vars(self))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)

    def on_run_start(self, state: BranchState) -> None:
        """On the initial state, before anything is forked from it."""

    def on_run_end(self, state: BranchState) -> None:
        """On the last winner, once the search has finished."""

    def on_round_start(self, state: BranchState) -> None:
        """On each new branch, with its values applied."""

    def on_round_end(self, state: BranchState) -> None:
        """On each branch that later rounds may fork from, once its round is decided."""

    def on_epoch_start(self, state: BranchState) -> None:
        """Before an epoch's first batch."""

    def on_epoch_end(self, state: BranchState) -> None:
        """After an epoch's last batch and its validation."""

    def on_batch_start(self, state: BranchState) -> None:
        """Before the forward pass of a training batch."""

    def on_batch_end(self, state: BranchState) -> None:
        """After the backward pass, and the optimizer's step if there was one."""

    def on_step_start(self, state: BranchState) -> None:
        """Before the optimizer's step. Gradients are accumulated, unscaled and clipped."""

    def on_step_end(self, state: BranchState) -> None:
        """After the optimizer's step."""

    def on_eval_batch_start(self, state: BranchState) -> None:
        """Before a batch of validation or test data; `state.split` says which."""

    def on_eval_batch_end(self, state: BranchState) -> None:
        """After a batch of validation or test data."""
