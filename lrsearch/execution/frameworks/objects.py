"""The objects that a caller has given to an adapter, and the task that stands for them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, Self

from torch import nn
from torch.optim import Optimizer

from lrsearch.execution.frameworks.loop import FrameworkLoop, LoopSettings
from lrsearch.execution.packing import pack, unpack
from lrsearch.training.framework_task import FrameworkTask
from lrsearch.training.randomness import preserved_device_randomness, preserved_randomness
from lrsearch.training.state import LoopBackup, copy_task

_ADDED_BY_SCHEDULERS = ("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum")


class FrameworkObjects(ABC):
    """An adapter's subclass holds the caller's trainer, model and data.

    Attributes:
        loop_kind: Makes a loop that trains these objects.
        settings: Those that the objects have by themselves.
        has_device: Whether the caller has chosen the device in them.
        can_score_a_part: Whether a loop can validate on some of the batches.
        preprocessor: The tokenizer or the like, which is exported beside the model.
    """

    loop_kind: Callable[[Any, LoopSettings], FrameworkLoop]
    settings: LoopSettings
    has_device = True
    can_score_a_part = False
    preprocessor: Any = None

    @abstractmethod
    def backup(self) -> LoopBackup:
        """A backup of all that a loop may change."""

    @abstractmethod
    def silence(self) -> None:
        """Take off all that only logs, saves or uploads, and what an earlier run has left."""

    @abstractmethod
    def release_model(self) -> None:
        """Take the framework's own additions off the model, so that it can be copied."""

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
    def started(self, settings: LoopSettings | None = None) -> Iterator[Any]:
        """A loop that has run its start hooks."""
        with self.borrowed(), closing(self.loop_kind(self, settings or self.settings)) as loop:
            loop.start()
            yield loop

    def task_of(self, loop: FrameworkLoop, scheduler: str | None, **fields: Any) -> FrameworkTask:
        """The task for a loop that has just started. The loop cannot go on after this."""
        model, optimizer, length = loop.model, loop.optimizer, loop.pass_length()
        outside = (loop.fixtures() | loop.holders()).items()  # a model card refers to its trainer
        unowned = {id(each): None if name == "trainer" else each for name, each in outside}
        foreign = {p for group in optimizer.param_groups for p in group["params"]}
        foreign -= set(model.parameters())
        trained = {n: m for n, m in loop.loss.items() if not foreign.isdisjoint(m.parameters())}
        _undo_schedulers(optimizer)
        self.release_model()
        for parameter in model.parameters():
            if type(parameter) is not nn.Parameter:  # a quantized one copies itself where it is
                parameter.data = parameter.data.cpu()
        if scheduler:
            note = f"The scheduler ({scheduler}) is set aside: the search finds the schedule."
            fields["notes"] = (note, *fields.get("notes", ()))
        fields |= {"framework": self, "pass_length": length, "scheduler": scheduler}
        loss = nn.ModuleDict(trained) if trained else None
        task = copy_task(FrameworkTask(model, optimizer, loss, [], [], **fields), replaced=unowned)
        task.model.cpu()
        return task

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __getstate__(self) -> bytes:
        """Workers get no trackers, which hold connections and tokens."""
        with self.borrowed():
            self.silence()
            return pack(vars(self))

    def __setstate__(self, packed: bytes) -> None:
        vars(self).update(unpack(packed))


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
