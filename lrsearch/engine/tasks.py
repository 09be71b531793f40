"""From a study to a task that lrsearch owns."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from lrsearch.config import imports
from lrsearch.config.base import Spec
from lrsearch.config.study import Study
from lrsearch.core.errors import InputError, StudyError
from lrsearch.core.records import ROOT_PREFIX, RunInfo, Values
from lrsearch.engine.automatic import OPTIMIZER_ARGUMENT, wants_a_choice, with_optimizer
from lrsearch.task import PreparedTask, Task
from lrsearch.training.copying import copy_task
from lrsearch.training.framework import for_study
from lrsearch.training.inspection import check_task, not_a_task
from lrsearch.training.joining import with_all_data
from lrsearch.training.natural_groups import split_groups
from lrsearch.training.randomness import seeded_for_construction
from lrsearch.training.state import LOSS_PREFIX, modules_in_eval


@dataclass(frozen=True)
class TaskMaker:
    """Makes the study's task, as a copy, so that the caller's own objects are never touched."""

    study: Study
    base: Path
    factory: Any
    fold: int | None = None
    earlier: RunInfo | None = None

    @classmethod
    def of(
        cls, study: Study, base: Path, fold: int | None = None, earlier: RunInfo | None = None
    ) -> "TaskMaker":
        named = study.task.name if isinstance(study.task, Spec) else study.task
        return cls(study, base, imports.resolve(named, base, ("task",)), fold, earlier)

    def __call__(self, arguments: Values) -> PreparedTask:
        return self.copy_of(self.original(arguments))

    def original(self, arguments: Values, seed: int | None = None) -> Task:
        """The task with the study's steps and callbacks. These may be the caller's own objects.

        Another `seed` draws other initial weights, and leaves the split of built-in data as it is.
        """
        study = self.study
        own = {
            n.removeprefix(ROOT_PREFIX): v for n, v in arguments.items() if n != OPTIMIZER_ARGUMENT
        }
        with seeded_for_construction(
            study.seed if seed is None else seed, on_gpus=study.device != "cpu"
        ):
            task = for_study(self._made(own), study)
        if wants_a_choice(task, study):
            task = replace(_as_prepared(task), chooses_optimizer=True)
            task = with_optimizer(task, arguments.get(OPTIMIZER_ARGUMENT))
        added = [
            imports.instantiate(c, self.base, ("callbacks", i))
            for i, c in enumerate(study.callbacks)
        ]
        if isinstance(task, Task):
            steps = {key: self._step(key) for key in ("step", "eval_step") if getattr(study, key)}
            task = replace(task, callbacks=(*task.callbacks, *added), **steps)
        return check_task(task)

    def _step(self, key: str) -> Any:
        given = getattr(self.study, key)
        if not isinstance(given, Spec):
            return given
        function = imports.resolve(given.name, self.base, (key,))
        return partial(function, **given.arguments) if given.arguments else function

    def copy_of(self, original: Task) -> PreparedTask:
        study, task = self.study, copy_task(_as_prepared(original))
        notes = list(task.notes)
        if study.checkpoint:
            from lrsearch.zoo.checkpoint import start_from

            notes += start_from(task, study, self.base)
        if any("initial_lr" in group for group in task.optimizer.param_groups):
            notes.append(
                "The scheduler on the optimizer is unused: the search owns the rate, and starts "
                "from initial_lr. To keep its shape, give it as the envelope."
            )
        in_eval = [name for name in modules_in_eval(task) if not name.startswith(LOSS_PREFIX)]
        if in_eval and self.factory is not None:
            notes.append(
                f"Submodules that are in eval mode stay so in training: {', '.join(in_eval[:3])}"
                f"{', ...' * (len(in_eval) > 3)}. If they should not, call model.train() first."
            )
        if study.search.space == "auto":
            split_groups(task)
        classes = task.class_to_index or _classes_of(task.train_loader)
        about = {**task.about, "notes": notes}
        task = replace(task, class_to_index=classes, notes=tuple(notes), about=about)
        return with_all_data(task) if study.search.all_data else task

    def variants(self, task: PreparedTask) -> Callable[[Values], PreparedTask] | None:
        """What makes `task` for other arguments, if anything can."""
        search = self.study.search
        if task.chooses_optimizer and not any(n.startswith(ROOT_PREFIX) for n in search.dimensions):
            # Workers get this too, and variants need neither test data nor metrics of their own.
            slim = replace(task, test_loader=None, metrics=(), train_metrics=None)
            return OptimizerVariants(slim, search.space == "auto")
        return self if callable(self.factory) else None

    def _made(self, arguments: Values) -> Any:
        if self.factory is None:
            from lrsearch.zoo.build import build_task

            recorded = self.earlier.about if self.earlier else None
            return build_task(self.study, self.base, self.fold, recorded)
        if isinstance(self.factory, Task):
            return self.factory
        if not callable(self.factory) or isinstance(self.factory, nn.Module):
            raise InputError(not_a_task(self.factory))
        given = self.study.task.arguments if isinstance(self.study.task, Spec) else {}
        folded = {} if self.fold is None else {"fold": self.fold}
        try:
            return imports.call(self.factory, given | folded | arguments, ("task",))
        except StudyError as error:  # a searched argument is named in the space, not under task
            searched = {("task", n): ("search", "space", f"task.{n}") for n in arguments}
            faults = (replace(f, key=searched.get(f.key, f.key)) for f in error.faults)  # type: ignore[arg-type]
            raise StudyError(*faults) from None


@dataclass(frozen=True)
class OptimizerVariants:
    """Makes copies of a task with other optimizers.

    All start from the task's own weights, also after a resume has loaded those.
    """

    task: PreparedTask
    splits_groups: bool

    def __call__(self, arguments: Values) -> PreparedTask:
        task = copy_task(with_optimizer(self.task, arguments.get(OPTIMIZER_ARGUMENT)))
        if self.splits_groups:
            split_groups(task)
        return task


def _as_prepared(task: Task) -> PreparedTask:
    if isinstance(task, PreparedTask):
        return task
    return PreparedTask(**{field.name: getattr(task, field.name) for field in fields(Task)})


def _classes_of(loader: Any) -> dict[str, int] | None:
    dataset = getattr(loader, "dataset", None)
    while dataset is not None and not hasattr(dataset, "class_to_idx"):
        dataset = getattr(dataset, "dataset", None)
    return None if dataset is None else {str(k): int(v) for k, v in dataset.class_to_idx.items()}
