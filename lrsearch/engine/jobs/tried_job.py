"""A job that has been tried, and what the runner and a framework's loop each do their own way."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from lrsearch.core.records import Choice, Columns, Scores
from lrsearch.engine.jobs.maker import TaskMaker
from lrsearch.execution.ranks import is_sharded
from lrsearch.store.reader import StoredRun
from lrsearch.training.checks import Footprint, ValueTrials, data_fingerprint
from lrsearch.training.data import BatchSource, length_of
from lrsearch.training.job import Job


@dataclass(frozen=True)
class OpenJob(ABC):
    """A job with its batches. `choices` explain its runtime options; `columns` are its scores.

    `counted_steps` are the batches in an epoch of its data as that is today.
    """

    job: Job
    batch_source: BatchSource
    choices: dict[str, Choice]
    columns: Columns
    first_batches: Mapping[str, Any]
    maker: TaskMaker
    counted_steps: int

    takes_other_loaders: ClassVar[bool]
    """Whether a variant can train on the loaders of another."""
    stores_a_large_base: ClassVar[bool]
    """Whether best.pt holds the frozen weights even if they are large."""

    @abstractmethod
    def runner(self) -> Any:
        """A temporary place for a branch in this process. Close it after use."""

    @abstractmethod
    def try_steps(self, count: int) -> tuple[float, list[float]]:
        """Train a throwaway branch. Returns its mean loss, and the seconds of each step."""

    @abstractmethod
    def first_step(self) -> dict[str, float]:
        """A few numbers that the task computes from its starting weights."""

    @abstractmethod
    def value_trials(self) -> AbstractContextManager[ValueTrials]:
        """What tries out searched values."""

    @abstractmethod
    def can_score_a_part(self) -> bool:
        """Whether some of the validation batches can stand for all."""

    def check_a_step(self) -> None:  # noqa: B027
        """Raise what the first training step would, unless opening the job has shown that."""

    def footprint(self) -> Footprint | None:
        """What a branch takes in memory, if several can be live at once."""
        return None

    def score(self, stored: StoredRun, label: str, split: str) -> Scores:
        """Evaluate the stored weights with this label."""
        with closing(self.runner()) as runner:
            return dict(runner.evaluate(stored.values_of(label), stored.export(label), split))

    @property
    def has_a_share(self) -> bool:
        """Whether its loaders give each of torchrun's processes only a part of the data."""
        return any(map(is_sharded, (self.job.task.train_loader, self.job.task.valid_loader)))

    @property
    def can_validate(self) -> bool:
        """Whether this process has the whole of a validation set that is not trained on."""
        return not (self.job.study.search.all_data or self.has_a_share)

    @cached_property
    def data_fingerprint(self) -> dict[str, Any]:
        task, steps = self.job.task, self.counted_steps
        return data_fingerprint(task, self.batch_source, steps) | {
            "length of the training loader": length_of(task.train_loader) or steps,
            "is a share": self.has_a_share,
        }
