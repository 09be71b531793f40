"""From a study to a task that lrsearch owns."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from torch import nn

from lrsearch.config import imports
from lrsearch.config.settings import Spec
from lrsearch.config.study import Study
from lrsearch.config.variant_keys import BATCH_SIZE, naming_the_space, varied
from lrsearch.core.errors import StudyError
from lrsearch.core.records import OPTIMIZER, ROOT_PREFIX, RunInfo, Values
from lrsearch.engine.automatic import T, wants_a_choice, with_optimizer
from lrsearch.task import PreparedTask, Task
from lrsearch.training.checks import check_task
from lrsearch.training.data import with_all_data, with_batch_size
from lrsearch.training.framework_task import FrameworkTask, for_study
from lrsearch.training.optimizers import own_rates, split_groups
from lrsearch.training.randomness import seeded_for_construction
from lrsearch.training.state import LOSS_PREFIX, copy_task, modules_in_eval

_LOADERS = ("train_loader", "valid_loader", "test_loader")


@dataclass(frozen=True)
class TaskMaker:
    """Makes the study's task, as a copy, so that the caller's own objects are never touched.

    Built-in data is read once, and kept as `data` for the variants that can use it. `earlier`
    is a run of this task, whose reading and split of the data are kept.
    """

    study: Study
    base: Path
    factory: Any
    fold: int | None = None
    earlier: RunInfo | None = None
    data: dict[str, Any] = field(default_factory=dict)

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
        study, seed = varied(self.study, arguments), self.study.seed if seed is None else seed
        task = self._seeded(study, arguments, seed)
        if not isinstance(task, Task):
            return check_task(task)  # which says what it is instead
        lender = self.earlier.lender_to(arguments) if self.earlier else {}
        if lender and callable(self.factory):
            first = self._seeded(study, lender, study.seed)
            task = replace(task, **{name: getattr(first, name) for name in _LOADERS})
        if study.checkpoint or (self.earlier and self.earlier.pretrained):
            task = replace(task, pretrained=True)
        if wants_a_choice(task, study):
            task = replace(_as_prepared(task), chooses_optimizer=True)
            task = with_optimizer(task, arguments.get(OPTIMIZER))
        elif OPTIMIZER in arguments and self.factory is not None:
            advice = 'give "auto" as the optimizer, or search an argument of the task\'s function'
            raise StudyError.at(("search", "space", OPTIMIZER), f"the task has its own: {advice}")
        if self.factory is not None:
            task = _rebatched(task, arguments)
        added = [
            imports.instantiate(callback, self.base, ("callbacks", place))
            for place, callback in enumerate(study.callbacks)
        ]
        steps = {
            key: imports.instantiate(step, self.base, (key,))
            for key in ("step", "eval_step")
            if (step := getattr(study, key))
        }
        return check_task(replace(task, callbacks=(*task.callbacks, *added), **steps))

    def copy_of(self, original: Task) -> PreparedTask:
        """lrsearch's own copy, with the study's checkpoint, parameter groups and data."""
        study, task = self.study, copy_task(_as_prepared(original))
        notes = list(task.notes)
        if study.checkpoint:
            from lrsearch.zoo.checkpoint import start_from

            notes += start_from(task, study, self.base)
        notes += _surprises(task, is_built_in=self.factory is None)
        if study.search.space == "auto":
            split_groups(task)
        task = replace(
            task,
            notes=tuple(notes),
            class_to_index=task.class_to_index or _classes_of(task.train_loader),
            given_on=next((str(p.device) for p in task.model.parameters()), None),
        )
        joins = study.search.all_data and not isinstance(task, FrameworkTask)  # its loop does that
        return with_all_data(task) if joins else task

    def variants(
        self, task: PreparedTask, arguments: Values
    ) -> Callable[[Values], PreparedTask] | None:
        """What makes `task` for other `arguments`, if anything can."""
        is_a_copy = task.chooses_optimizer and arguments.keys() <= {OPTIMIZER}
        if is_a_copy or (arguments and isinstance(self.factory, Task)):
            # Workers get this too, and variants need neither test data nor metrics of their own.
            slim = replace(task, test_loader=None, metrics=(), train_metrics=None)
            return CopiedVariants(slim, self.study.search.space == "auto")
        return self if callable(self.factory) or arguments else None

    def _seeded(self, study: Study, arguments: Values, seed: int) -> Any:
        with naming_the_space(arguments), seeded_for_construction(seed, study.device != "cpu"):
            return for_study(self._made(study, arguments, seed), study)

    def _made(self, study: Study, arguments: Values, seed: int) -> Any:
        if self.factory is None:
            from lrsearch.zoo.build import build_task

            about = self.earlier.about_of(arguments) if self.earlier else None
            kept = self.data if arguments and seed == study.seed else {}
            return build_task(study, self.base, self.fold, about, kept)
        if not callable(self.factory) or isinstance(self.factory, nn.Module):
            return self.factory
        given = self.study.task.arguments if isinstance(self.study.task, Spec) else {}
        folded = {} if self.fold is None else {"fold": self.fold}
        own = (name for name in arguments if name.startswith(ROOT_PREFIX))
        searched = {name.removeprefix(ROOT_PREFIX): arguments[name] for name in own}
        return imports.call(self.factory, given | folded | searched, ("task",))


@dataclass(frozen=True)
class CopiedVariants:
    """Makes copies of a task with other optimizers or batch sizes.

    All start from the task's own weights, also after a resume has loaded those.
    """

    task: PreparedTask
    splits_groups: bool

    def __call__(self, arguments: Values) -> PreparedTask:
        task = _rebatched(self.task, arguments)
        if task.chooses_optimizer:
            task = with_optimizer(task, arguments.get(OPTIMIZER))
        task = copy_task(task)
        if self.splits_groups:
            split_groups(task)
        return task


def _surprises(task: Task, is_built_in: bool) -> Iterator[str]:
    """Notes on what the user may not expect of training this task."""
    if any("initial_lr" in group for group in task.optimizer.param_groups):
        rates = ", ".join(dict.fromkeys(f"{rate:.3g}" for rate in own_rates(task.optimizer)))
        yield (
            "The scheduler on the optimizer is unused: the search owns the rate, and starts "
            f"from {rates}. To keep its shape, give it as the envelope."
        )
    in_eval = [name for name in modules_in_eval(task) if not name.startswith(LOSS_PREFIX)]
    if in_eval and not is_built_in:
        names = ", ".join(in_eval[:3]) + (", ..." if len(in_eval) > 3 else "")
        yield (
            f"Submodules that are in eval mode stay so in training: {names}. If they should not, "
            "call model.train() first."
        )


def _rebatched(task: T, arguments: Values) -> T:
    """A task of the user's own, with the training loader's batch size as searched."""
    if (size := arguments.get(BATCH_SIZE)) is None:
        return task
    if type(size) is not int or size < 1:
        message = f"should be a whole number above 0, not {size!r}"
    elif (loader := with_batch_size(task.train_loader, size)) is not None:
        return replace(task, train_loader=loader)
    else:
        message = (
            "needs a plain DataLoader with a batch_size as the training loader; else give a "
            "function as the task, and search its argument as task.batch_size"
        )
    raise StudyError.at(("search", "space", BATCH_SIZE), message)


def _as_prepared(task: Task) -> PreparedTask:
    if isinstance(task, PreparedTask):
        return task
    return PreparedTask(**{each.name: getattr(task, each.name) for each in fields(Task)})


def _classes_of(loader: Any) -> dict[str, int] | None:
    dataset = getattr(loader, "dataset", None)
    while dataset is not None and not hasattr(dataset, "class_to_idx"):
        dataset = getattr(dataset, "dataset", None)
    return None if dataset is None else {str(k): int(v) for k, v in dataset.class_to_idx.items()}
