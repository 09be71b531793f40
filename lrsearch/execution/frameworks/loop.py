"""A call of a framework's training loop that can be paused between steps of the optimizer.

The call runs in a greenlet. So it stays on the caller's thread, with its signals and torch's
settings, and a pause costs nothing: a branch that trains alone is one unbroken call.

A "step" counts batches, as everywhere in a search. An "update" is a step of the optimizer.
"""

import io
import logging
import math
import random
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from greenlet import greenlet
from torch import nn
from torch.optim import Optimizer

from lrsearch.config.study import Study
from lrsearch.core.envelope import Clock
from lrsearch.core.records import Scores
from lrsearch.execution.frameworks.scores import Evaluation, Row
from lrsearch.task import BranchState, Callback
from lrsearch.training.device import RuntimeOptions
from lrsearch.training.randomness import seed_globals
from lrsearch.training.state import load_where_it_fits


@dataclass(frozen=True)
class LoopSettings:
    """What a study asks of the loop. Without a `clock`, the run has the framework's own length."""

    device: torch.device
    precision: str = "fp32"
    seed: int = 0
    accumulate: int = 1
    clip_norm: float | None = None
    clip_value: float | None = None
    valid_steps: int | None = None
    compile: bool = False
    all_data: bool = False
    clock: Clock | None = None
    pass_length: int | None = None

    @classmethod
    def of(cls, study: Study, runtime: RuntimeOptions) -> Self:
        names = ("seed", "accumulate", "clip_norm", "clip_value", "valid_steps", "compile")
        own = {name: getattr(study, name) for name in names}
        return cls(runtime.device, runtime.precision, **own, all_data=bool(study.search.all_data))

    def updates_in(self, steps: int, period: int) -> int:
        """The updates in the first `steps` batches, if one also ends each `period` (0: none)."""
        periods, rest = divmod(steps, period) if period else (0, steps)
        return periods * math.ceil(period / self.accumulate) + rest // self.accumulate


class _Abandoned(BaseException):
    """Unwinds a loop that is no longer needed."""


class FrameworkLoop(ABC):
    """An adapter's subclass may change the caller's objects freely: a backup puts them back.

    Attributes:
        keeps_gradients: Whether gradients may outlast an update, and so belong in a snapshot.
        clips_by_value: Whether the framework itself applies the settings' `clip_value`.
        loggers: The names of the framework's loggers. They would repeat themselves in each call.
        place: Plain values that say where in the data the loop is. "pass" counts the finished
            passes and "batch" the batches of the open one, which exists if "is_in_pass".
        step: The step that training has reached.
        next_step: The step at which the next update ends. It is infinite once the loop has ended.
        before_pass: Called before the hooks that start a pass.
        row: Where the training scores are added up.
        seen: What lrsearch's own callbacks see.
    """

    model: nn.Module
    seen: BranchState
    keeps_gradients = clips_by_value = False
    loggers: tuple[str, ...] = ()

    def __init__(self, settings: LoopSettings) -> None:
        self.settings, self.cleanup, self.row = settings, ExitStack(), Row()
        self.callbacks: Sequence[Callback] = ()
        self.before_pass: Callable[[], None] = lambda: None
        self.place: dict[str, Any] = {"pass": 0, "batch": 0, "is_in_pass": False}
        self.step, self.next_step, self._target = 0, 0.0, -1.0
        self._greenlet, self._is_entering = greenlet(self.run), False

    @abstractmethod
    def configure(self, scratch: Path, step: int, place: Mapping[str, Any] | None) -> None:
        """Apply the settings, send all output to `scratch`, and prepare to go on from `step`.

        A new run has no `place`.
        """

    @abstractmethod
    def run(self) -> None:
        """Call the framework's loop. It first pauses when its start hooks have run."""

    @abstractmethod
    def seek(self) -> None:
        """Bring the framework's counters and its data to the place that it was configured for."""

    @abstractmethod
    def saved_place(self) -> dict[str, Any]:
        """The `place`, with the "updates" so far and whatever else `seek` needs."""

    @abstractmethod
    def evaluate(self, evaluation: Evaluation) -> None:
        """Run the framework's evaluation, at a pause. The caller undoes what that changes."""

    @property
    @abstractmethod
    def optimizer(self) -> Optimizer:
        """Without the framework's wrapper."""

    @abstractmethod
    def use_optimizer(self, optimizer: Optimizer) -> None: ...

    @abstractmethod
    def schedulers(self) -> list[Any]: ...

    @abstractmethod
    def holders(self) -> dict[str, Any]:
        """The objects beside the model whose attributes belong to a branch, by name."""

    @abstractmethod
    def fixtures(self) -> dict[str, Any]:
        """The objects that attributes may refer to but no branch owns, such as data, by name."""

    @abstractmethod
    def pass_length(self) -> int | None:
        """The batches in a pass over the training data, if that has an end."""

    @abstractmethod
    def loaders(self) -> tuple[Iterable[Any], list[Any]]:
        """The training batches, and a loader for each set of validation data."""

    def saves_itself(self, holder: Any) -> bool:
        """Whether one of the `holders` forks through its `state_dict`, and not its attributes."""
        return False

    def epoch_scores(self) -> Scores:
        """Training scores that the framework itself reduces over the epoch so far."""
        return {}

    @property
    def loss(self) -> nn.ModuleDict:
        """The modules of the `holders`, such as a teacher. They are saved as a task's loss is."""
        found, known = {}, {id(each) for each in (*self.model.modules(), *self.fixtures().values())}
        for owner, holder in self.holders().items():
            for name, value in vars(holder).items():
                for number, item in enumerate(value.values() if type(value) is dict else [value]):
                    if isinstance(item, nn.Module) and id(item) not in known:
                        found[f"{owner} {name} {number}"] = item
        return nn.ModuleDict(found)

    def start(
        self,
        step: int = 0,
        place: Mapping[str, Any] | None = None,
        weights: Mapping[str, Any] | None = None,
    ) -> None:
        """Run the start hooks, on a model with these `weights` or else with its own."""
        self.cleanup.enter_context(quiet_loggers(self.loggers))
        scratch = tempfile.TemporaryDirectory(prefix="lrsearch-", ignore_cleanup_errors=True)
        seed_globals(self.settings.seed, self.settings.device)
        self.randomness, self.step = random_state(self.settings.device), step
        with self.entered():
            self.configure(Path(self.cleanup.enter_context(scratch)), step, place)
            load_where_it_fits(self.model.state_dict(), weights or {})
            self._greenlet.switch()

    def enter_pass(self) -> None:
        """Run the hooks that start a pass, and pause before its first batch."""
        self._is_entering = True
        with self.entered():
            self._greenlet.switch()
        self._is_entering = False

    def advance(self, target: float) -> None:
        """Train up to the last update that ends by the step `target`."""
        if self.next_step <= target and not self.has_ended:
            self._target = target
            with self.entered():
                self._greenlet.switch()

    def pause_soon(self) -> None:
        self._target = -1

    @property
    def has_ended(self) -> bool:
        return math.isinf(self.next_step) or self._greenlet.dead

    def close(self) -> None:
        with self.cleanup:
            if self._greenlet:  # it has started, and not ended
                with self.entered(), suppress(_Abandoned):
                    self._greenlet.throw(_Abandoned)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """The loop has its own random numbers, and what it prints is dropped."""
        device = self.settings.device
        outside = random_state(device)
        set_random_state(self.randomness, device)
        try:
            with redirect_stdout(io.StringIO()), torch.enable_grad():
                yield
        finally:
            self.randomness = random_state(device)
            set_random_state(outside, device)

    def call_hooks(self, event: str, **shown: Any) -> None:
        """Call lrsearch's own callbacks, with these fields of the state that they see."""
        vars(self.seen).update(shown)
        for callback in self.callbacks:
            getattr(callback, event)(self.seen)

    # The subclass calls the rest from inside the framework's loop.

    def _pause_before(self, step: float) -> None:
        """Before the work that ends at this step."""
        self.next_step = step
        if step > self._target or math.isinf(step):
            self._greenlet.parent.switch()

    def _pause_before_pass(self, step: float) -> None:
        if not self._is_entering:
            self._pause_before(step)
        self.before_pass()

    def _place_at(
        self, step: int, saved: Mapping[str, Any], length: int, period: int
    ) -> dict[str, Any]:
        """A place that was saved under another accumulation, or is empty, follows from the step."""
        size = self.settings.accumulate
        if saved.get("accumulate") == size:
            return dict(saved)
        updates = self.settings.updates_in(step, period)
        passes, rest = divmod(updates, math.ceil(length / size)) if length else (0, updates)
        own = {"pass": passes, "batch": rest * size, "is_in_pass": bool(rest), "updates": updates}
        return {**saved, **own}

    def _batch_started(self, batch: Any, step: int) -> Any:
        """Returns the batch to train on. `step` counts those before it."""
        if not (self.callbacks and self.settings.clock):
            return batch
        epochs, rest = divmod(step, self.settings.clock.steps_per_epoch)
        self.seen.batch, self.seen.step, self.seen.epoch = batch, step, epochs + 1
        if not rest:
            self.call_hooks("on_epoch_start")
        self.call_hooks("on_batch_start")
        return self.seen.batch

    def _batch_ended(self, loss: Any, weight: float) -> None:
        if loss is not None:
            self.row.add("loss", loss, weight)
        if self.callbacks:
            self.call_hooks("on_batch_end", step=self.seen.step + 1, output={"loss": loss})
            self.seen.batch, self.seen.output = None, {}


@contextmanager
def quiet_loggers(names: Iterable[str]) -> Iterator[None]:
    with ExitStack() as undo:
        for logger in map(logging.getLogger, names):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


def random_state(device: torch.device) -> dict[str, Any]:
    """That of the global generators, in a form that a checkpoint can hold."""
    (version, words, gauss), (kind, keys, *rest) = random.getstate(), np.random.get_state()
    state = {
        "python": (version, torch.from_numpy(np.array(words, np.int64)), gauss),
        "numpy": (kind, torch.from_numpy(np.array(keys, np.int64)), *rest),
        "cpu": torch.get_rng_state(),
    }
    if device.type != "cpu":
        state[device.type] = getattr(torch, device.type).get_rng_state(device)
    return state


def set_random_state(state: Mapping[str, Any], device: torch.device) -> None:
    (version, words, gauss), (kind, keys, *rest) = state["python"], state["numpy"]
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state((kind, keys.numpy(), *rest))
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        getattr(torch, device.type).set_rng_state(state[device.type], device)
