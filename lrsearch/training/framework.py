"""A task whose model brings a training loop of its own, as a LightningModule does."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeVar

from lrsearch.config.study import Study
from lrsearch.task import PreparedTask, Task
from lrsearch.training.hyperparameters import HyperparameterSetter
from lrsearch.training.job import Job
from lrsearch.training.replica import Replica

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class FrameworkTask(PreparedTask, ABC):
    """An adapter's subclass says how its replicas take a step and score a pass over the data."""

    @abstractmethod
    def for_run(self, study: Mapping[str, Any]) -> Self:
        """The task for a study, since the model may have been set up for a run of another length.

        That goes by `steps_per_epoch`, `accumulate`, `search.all_data` and `epochs`, which is None
        under a budget. Where one is missing, the task's own setting holds.
        """

    @abstractmethod
    def make_replica(self, task: Task, job: Job, setter: HyperparameterSetter) -> Replica: ...

    @abstractmethod
    def find_scores(self, job: Job) -> dict[str, Literal["min", "max"] | None]:
        """The names of the scores that validation gives, and which way each improves, if known."""


def for_study(task: T, study: Study) -> T:
    """The task as it has to be set up for this study. Only a framework's depends on that."""
    if not isinstance(task, FrameworkTask):
        return task
    given = study.model_dump(include={"steps_per_epoch", "accumulate"}, exclude_unset=True)
    given |= {"epochs": study.epochs} if study.has_length else {}
    return task.for_run(given | {"search": {"all_data": study.search.all_data}})


def make_replica(task: Task, job: Job, setter: HyperparameterSetter) -> Replica:
    """The kind of replica that the task needs."""
    make = task.make_replica if isinstance(task, FrameworkTask) else Replica
    return make(task, job, setter)
