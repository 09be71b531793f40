"""All that the plan and the loop know of a way to train."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Self

from lrsearch.config.source import StudySource
from lrsearch.config.study import Study
from lrsearch.controller import Space
from lrsearch.core.envelope import Clock
from lrsearch.core.errors import StudyError
from lrsearch.core.protocols import Executor, Export
from lrsearch.core.records import Columns, Objective, RunInfo, Scores, Timing, Values, Variant
from lrsearch.core.schedule import Schedule, parse_schedule
from lrsearch.core.stopwatch import Stopwatch
from lrsearch.engine.origin import Inherited
from lrsearch.store.reader import StoredRun
from lrsearch.store.writer import RunWriter
from lrsearch.task import Task

Fingerprint = Mapping[str, Any]
"""JSON values by which a stored run notices that its task has changed."""


@dataclass(frozen=True)
class SetupRequest:
    """What to set up. `schedule` is a schedule to follow in place of a search.

    `open_executor(job, batch_source, info)` replaces the executor that the study asks for.
    """

    source: StudySource
    study: Study
    inherited: Inherited
    fold: int | None = None
    schedule: Schedule | None = None
    open_executor: Callable[..., Executor] | None = None

    @classmethod
    def of(
        cls,
        source: StudySource,
        inherited: Inherited = Inherited(),  # noqa: B008 (it is frozen)
        fold: int | None = None,
        open_executor: Callable[..., Executor] | None = None,
    ) -> Self:
        study = source.validate()
        return cls(source, study, inherited, fold, _schedule(study, source), open_executor)


def _schedule(study: Study, source: StudySource) -> Schedule | None:
    if (given := study.search.schedule) is None:
        return None
    try:
        if isinstance(given, str | os.PathLike):
            given = Schedule.from_json(source.base / given)
        return parse_schedule(given.to_dict() if isinstance(given, Schedule) else given)
    except ValueError as error:
        raise StudyError.at(("search", "schedule"), str(error)) from None


@dataclass(frozen=True, kw_only=True)
class Setup(ABC):
    """A way to train, tried and ready. The defaults suit one with no weights in this process.

    Args:
        study: With the settings that the training brings, such as its `epochs`.
        starts: The values that the search starts from, once for each variant.
        columns: The scores that a branch gets, and which way each of them improves.
        optimizer_settings: The optimizer's own, for users' proposers to read.
        timing: The speed of a step, if the run's length is a duration.
        forks_in_mid_run: Whether a branch can have more than one child.
        task: lrsearch's copy, from which the result's model is made.
        sample: One training batch, for trackers to show.
        frozen: The weights that never change, which only the first checkpoint holds.
        snapshot_bytes: About what it takes to store one branch.
        is_best_whole: Whether best.pt holds the frozen weights too.
    """

    study: Study
    clock: Clock
    space: Space
    starts: Sequence[Values]
    columns: Columns
    optimizer_settings: Values = field(default_factory=dict)
    timing: Timing | None = None
    variants: tuple[Variant, ...] = ()
    forks_in_mid_run: bool = True
    task: Task | None = None
    sample: Any = None
    frozen: frozenset[str] = frozenset()
    snapshot_bytes: int = 0
    is_best_whole: bool = True
    stopwatch: Stopwatch = field(default_factory=Stopwatch)

    @abstractmethod
    def facts(self) -> dict[str, Any]:
        """The fields of `RunInfo` that describe the training: `choices`, `notes`, `fingerprint`...

        A resume is refused if an entry of the fingerprint differs, unless that entry is None.
        """

    @abstractmethod
    def executor(self, info: RunInfo, writer: RunWriter) -> AbstractContextManager[Executor]:
        """Where the branches train. It is opened once the run has its folder."""

    def check_candidates(self, candidates: Sequence[Values]) -> None:  # noqa: B027
        """Refuse values that the search would try, and that cannot be set or do nothing."""

    def may_screen(self, objective: Objective) -> bool:
        """Whether branches may be compared on a part of the validation data."""
        return False

    def data_differences(self, stored: StoredRun, now: Fingerprint) -> list[str]:
        """A line for each way in which the data, with the fingerprint `now`, is not the run's."""
        return []

    def load_start(self, given: Export | None, stored: StoredRun | None) -> Export:
        """Make the `stored` run's starting state the task's, or else the `given` one.

        Returns the state that training now starts from.
        """
        return {"model": {}, "optimizer": None}

    def code_fingerprint(self) -> Fingerprint:
        """What the user's code computes from the starting state."""
        return {}

    def code_differences(self, stored: StoredRun, now: Fingerprint, is_final: bool) -> list[str]:
        """A line for each number that the code now computes differently.

        If the run's result `is_final`, its test scores and its callbacks' settings count too.
        """
        return []

    def validate(self, stored: StoredRun, label: str) -> Scores:
        """The validation scores that today's code gives the kept weights with this label."""
        return {}

    def final_scores(
        self, stored: StoredRun, executor: Executor
    ) -> tuple[dict[str, Scores], dict[str, Any] | None]:
        """What is evaluated once the search is over, by name, and any averaged weights."""
        return {}, None

    def finish(self, stored: StoredRun) -> None:  # noqa: B027
        """The last work before the run counts as finished. The executor is closed by then."""
