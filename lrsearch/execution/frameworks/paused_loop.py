"""A call of a framework's training loop that can be paused between steps of the optimizer.

The call runs in a greenlet. So it stays on the caller's thread, with its signals and torch's
settings, and a pause costs nothing: a branch that trains alone is one unbroken call.
"""

import io
import logging
import math
import random
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass, field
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
from lrsearch.execution.frameworks.backup import load_where_it_fits
from lrsearch.training.device import RuntimeOptions
from lrsearch.training.randomness import seed_globals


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


@dataclass
class Evaluation:
    """One pass over some data, which the loop fills in batch by batch.

    Attributes:
        wanted: Whether to run the batch with this index. A loop that needs all of them ignores it.
        is_untrained: Whether to tell the framework's hooks that no training has come before.
        needs_outputs: Whether the outputs should have "predictions" and "targets".
        before_batch: Called with each batch, and `after_batch` with its output.
        outputs: For each batch its "weight" in rows, and its "loss" if it has one.
        directions: Which way a score improves, where the framework knows.
    """

    split: str = "valid"
    wanted: Callable[[int], bool] = lambda index: True
    needs_outputs: bool = False
    is_untrained: bool = False
    before_batch: Callable[[Any], None] = lambda batch: None
    after_batch: Callable[[dict[str, Any]], None] = lambda output: None
    outputs: list[dict[str, Any]] = field(default_factory=list)
    scores: Scores = field(default_factory=dict)
    directions: dict[str, str] = field(default_factory=dict)


class Listener:
    """Hears of the loop's training batches. By itself it does nothing."""

    def batch_started(self, batch: Any, step: int) -> Any:
        """Returns the batch to train on. `step` counts those before it."""
        return batch

    def batch_ended(self, loss: Any, weight: float) -> None: ...

    def logged(self, name: str, value: Any, weight: float) -> None: ...


class _Abandoned(BaseException):
    """Unwinds a loop that is no longer needed."""


class FrameworkLoop(ABC):
    """An adapter's subclass changes the caller's objects freely: a `Backup` puts them back.

    Attributes:
        place: Plain values that say where in the data the loop is. "pass" counts the finished
            passes and "batch" the batches of the open one, which exists if "is_in_pass".
        is_entering: Whether it is on its way to a place within a pass.
        step: The run's step that training has reached.
        next_step: The step that the loop would reach next. It is infinite once the loop has ended.
    """

    model: nn.Module
    listener = Listener()
    keeps_gradients = False
    """Whether gradients may outlast a step of the optimizer, and so belong in a snapshot."""
    loggers: tuple[str, ...] = ()
    """The names of the framework's loggers, which would repeat themselves for each branch."""

    def __init__(self, settings: LoopSettings) -> None:
        self.settings, self.cleanup = settings, ExitStack()
        self.place: dict[str, Any] = {"pass": 0, "batch": 0, "is_in_pass": False}
        self.step, self.next_step, self._target = 0, 0.0, -1.0
        self._greenlet, self.is_entering = greenlet(self.run), False

    @abstractmethod
    def configure(self, scratch: Path, step: int, place: Mapping[str, Any] | None) -> None:
        """Apply the settings, send all output to `scratch`, and prepare to go on from `step`.

        A new run has no `place`. Where the place was saved under another accumulation, or is
        empty, it follows from the step.
        """

    @abstractmethod
    def run(self) -> None:
        """Call the framework's loop. It first pauses when its start hooks have run."""

    @abstractmethod
    def seek(self) -> None:
        """Bring the framework's counters and its data to the place that it was configured for."""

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

    def before_step(self) -> None:  # noqa: B027
        """Clip the gradients in a way that the framework has no setting for."""

    def saved_place(self) -> dict[str, Any]:
        return self.place

    def epoch_scores(self) -> Scores:
        """Training scores that the framework itself reduces over the epoch so far."""
        return {}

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

    def advance(self, target: float) -> None:
        """Train up to the last step of the optimizer that ends by the run's step `target`."""
        if self.next_step <= target and not self.has_ended:
            self._target = target
            with self.entered():
                self._greenlet.switch()

    def enter_pass(self) -> None:
        """Run the hooks that start a pass, and pause before its first batch."""
        self.is_entering = True
        with self.entered():
            self._greenlet.switch()
        self.is_entering = False

    def pause_before(self, step: float) -> None:
        """For the loop to call before the work that ends at this step."""
        self.next_step = step
        if step > self._target or math.isinf(step):
            self._greenlet.parent.switch()

    def pause_soon(self) -> None:
        self._target = -1

    @property
    def has_ended(self) -> bool:
        return math.isinf(self.next_step) or self._greenlet.dead

    def close(self) -> None:
        with self.cleanup:
            if self._greenlet:  # it has started, and not ended
                with self.entered():
                    try:
                        self._greenlet.throw(_Abandoned)
                    except _Abandoned:
                        return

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
