"""The objects that a caller has given to an adapter, and the task that stands for them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any, Self

from torch import nn
from torch.optim import Optimizer

from lrsearch.execution.frameworks.backup import Backup
from lrsearch.execution.frameworks.loop_state import other_modules
from lrsearch.execution.frameworks.paused_loop import FrameworkLoop, LoopSettings
from lrsearch.execution.packing import pack, unpack
from lrsearch.training.framework_task import FrameworkTask, copies_on_the_host
from lrsearch.training.randomness import preserved_device_randomness, preserved_randomness
from lrsearch.training.state import copy_task

_ADDED_BY_SCHEDULERS = ("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum")


class Framework(ABC):
    """An adapter's subclass holds the caller's objects, and makes loops that train them.

    Attributes:
        settings: Those that the objects have by themselves.
        has_device: Whether the caller has chosen the device in them.
        can_score_a_part: Whether a loop can validate on some of the batches.
    """

    loop_kind: Callable[[Any, LoopSettings], FrameworkLoop]
    settings: LoopSettings
    has_device = True
    can_score_a_part = False

    @abstractmethod
    def backup(self) -> Backup:
        """Of all that a loop may change."""

    @abstractmethod
    def silence(self) -> None:
        """Take off all that only logs, saves or uploads, and what an earlier run has left."""

    @abstractmethod
    def release_model(self) -> None:
        """Take the framework's own additions off the model, so that it can be copied."""

    def loop(self, settings: LoopSettings) -> FrameworkLoop:
        return self.loop_kind(self, settings)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Whatever the block does to the caller's objects is undone."""
        backup = self.backup()
        try:
            with preserved_randomness(), preserved_device_randomness(self.settings.device):
                yield
        finally:
            backup.restore()

    @contextmanager
    def started(self, settings: LoopSettings | None = None) -> Iterator[FrameworkLoop]:
        """A loop that has run its start hooks."""
        with self.borrowed(), closing(self.loop(settings or self.settings)) as loop:
            loop.start()
            yield loop

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __getstate__(self) -> bytes:
        """Workers get no trackers, which hold connections and tokens."""
        with self.borrowed():
            self.silence()
            return pack(vars(self))

    def __setstate__(self, packed: bytes) -> None:
        vars(self).update(unpack(packed))


def task_of(framework: Framework, loop: FrameworkLoop, **fields: Any) -> FrameworkTask:
    """The task for a loop that has just started. The loop cannot go on after this."""
    optimizer, others, length = loop.optimizer, other_modules(loop), loop.pass_length()
    outside = (loop.fixtures() | loop.holders()).items()  # a model card refers to its trainer
    unowned = {id(each): None if name == "trainer" else each for name, each in outside}
    _undo_schedulers(optimizer)
    framework.release_model()
    foreign = {p for group in optimizer.param_groups for p in group["params"]}
    foreign -= set(loop.model.parameters())
    trained = {name: m for name, m in others.items() if not foreign.isdisjoint(m.parameters())}
    loss = nn.ModuleDict(trained) if trained else None
    task = FrameworkTask(loop.model, optimizer, loss, [], [], framework=framework, **fields)
    task = replace(task, pass_length=length)
    copies = copies_on_the_host(task)
    for parameter in loop.model.parameters():
        if id(parameter) not in copies:  # a quantized one copies itself, which needs no device
            parameter.data = parameter.data.cpu()
    own = copy_task(task, replaced=unowned | copies)
    own.model.cpu()
    return own


def _undo_schedulers(optimizer: Optimizer) -> None:
    """Making a scheduler sets the rates for the first step. Give each group its full rate again."""
    defaults = optimizer.defaults
    for group in optimizer.param_groups:
        group["lr"] = group.get("max_lr") or group.get("initial_lr", group["lr"])
        if "max_momentum" in group:
            group.update({key: defaults[key] for key in ("momentum", "betas") if key in defaults})
        for key in _ADDED_BY_SCHEDULERS:
            if key not in defaults:
                group.pop(key, None)
