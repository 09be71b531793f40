"""Where a run comes from, and what it therefore takes over from a stored run."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from lrsearch.core.errors import InputError
from lrsearch.core.protocols import Export
from lrsearch.core.records import Choice, Extension, RunInfo, Values
from lrsearch.store.reader import StoredRun, is_run


@dataclass(frozen=True)
class New:
    """A run of its own, which starts from `weights` or else from the task's.

    A later fold reads the data and the space as the `first_fold` did.
    """

    first_fold: RunInfo | None = None
    weights: Export | None = None


@dataclass(frozen=True)
class Replay:
    """A run that follows the schedule of `run`, on the same data.

    It has the weights and runtime options that `start` began with, unless it has another seed.
    """

    run: StoredRun
    start: StoredRun | None


@dataclass(frozen=True)
class Extend:
    """A run that makes the finished `run` longer, in a new folder."""

    run: StoredRun
    extension: Extension


Beginning = New | Replay | Extend


@dataclass(frozen=True)
class Resume:
    """A `run` that goes on in its own folder, or has finished there."""

    run: StoredRun
    began: Beginning


Origin = Beginning | Resume


def origin_in(folder: Path, beginning: Beginning) -> Origin:
    """A resume if the folder holds a run already."""
    if not is_run(folder):
        return beginning
    stored = StoredRun.read(folder)
    extended = stored.info.extension and stored.info.extension.origin
    if isinstance(beginning, Extend) and extended != beginning.run.info.uid:
        raise InputError(
            f"{folder} holds a run that does not go on from {beginning.run.folder}. "
            "Choose another output folder."
        )
    return Resume(stored, beginning)


@dataclass(frozen=True)
class Inherited:
    """What a set-up takes over, and so does not find out for itself.

    Args:
        task: The run that has tried this task before. It says how the data is read, which keys
            make variants, which way the monitor improves and how long a step takes.
        choices: The runtime options to keep, since others would round differently.
        goes_on: Whether the rounds of `task` are this run's too, so that epochs keep their length.
        data_of: A run whose data must not have changed.
    """

    task: RunInfo | None = None
    choices: Mapping[str, Choice] = field(default_factory=dict)
    goes_on: bool = False
    extension: Extension | None = None
    data_of: StoredRun | None = None

    @classmethod
    def like(cls, info: RunInfo) -> Self:
        """To make a stored run's task again."""
        return cls(info, info.choices)

    @classmethod
    def going_on(cls, info: RunInfo) -> Self:
        return cls(info, info.choices, goes_on=True, extension=info.extension)


def inherited_from(origin: Origin) -> Inherited:
    match origin:
        case New(first_fold):
            return Inherited(first_fold)
        case Replay(run, start):
            return replace(Inherited.like(start.info) if start else Inherited(), data_of=run)
        case Extend(run, extension):
            return replace(Inherited.going_on(run.info), extension=extension)
        case Resume(run):
            return Inherited.going_on(run.info)


def given_weights(origin: Origin, values: Values) -> Export | None:
    """The state that a run with these first `values` starts from, in place of the task's own."""
    match origin:
        case New(weights=weights):
            return weights
        # A folder holds its first variant's initial weights; the seed makes the others again.
        case Replay(start=start) if start and not start.differs_from_the_first(values):
            return start.export("initial")
        case Resume(began=began):
            return given_weights(began, values)
    return None
