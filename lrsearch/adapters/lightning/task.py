"""A module that has been set up, as a task."""

import math
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from torch import Tensor
from torch.optim import Optimizer

from lrsearch.adapters.lightning import checks, loop, optimizers
from lrsearch.adapters.lightning.names import score_name
from lrsearch.adapters.lightning.options import Length
from lrsearch.adapters.lightning.preparation import Preparer, RandomState, copy_module
from lrsearch.adapters.lightning.replica import LightningReplica
from lrsearch.adapters.lightning.stand_in import Plan, StandInTrainer, attach
from lrsearch.adapters.support import SupportReport
from lrsearch.core.errors import InputError
from lrsearch.task import Scheduler, Task
from lrsearch.training.batches import BatchSource
from lrsearch.training.evaluation import evaluate
from lrsearch.training.framework import FrameworkTask
from lrsearch.training.hyperparameters import HyperparameterSetter
from lrsearch.training.job import Job
from lrsearch.training.randomness import preserved_randomness
from lrsearch.training.replica import Replica
from lrsearch.training.trials import dry_run


@dataclass(frozen=True, kw_only=True)
class LightningTask(FrameworkTask):
    """Args:
    redo: Sets the module up again for another study, if its set-up asked for the run's length.
    keeps_length: Whether that set-up also assigned attributes, which may hold the answer.
    """

    plan: Plan
    redo: Callable[[Mapping[str, Any]], "LightningTask"] | None = None
    keeps_length: bool = False

    def for_run(self, study: Mapping[str, Any]) -> "LightningTask":
        settings, task = dict(self.settings), self
        if "epochs" in study:
            settings.pop("steps_per_epoch", None)  # it only served to split `max_steps`
        if (
            self.redo
            and Length.of(self.plan.options, self.plan.per_pass, study) != self.plan.length
        ):
            task = self.redo(study)
        kept = {"notes": self.notes, "test_loader": self.test_loader, "settings": settings}
        return replace(task, redo=None, **kept)  # type: ignore[arg-type]

    def make_replica(self, task: Task, job: Job, setter: HyperparameterSetter) -> Replica:
        return LightningReplica(task, job, setter, self.plan)

    def find_scores(self, job: Job) -> dict[str, Literal["min", "max"] | None]:
        """Only a whole pass shows them, since `on_validation_epoch_end` may need all the data."""
        study = job.study
        if self.keeps_length and not study.epochs:
            job.findings.warn(
                f"The module was set up for {self.plan.length.max_epochs} epochs, since a budget "
                "leaves their number open. If its training depends on that number, give `epochs`."
            )
        source = BatchSource(self, study.seed, job.runtime.device, study.valid_steps)
        with closing(source):
            replica: Any = dry_run(job, source.opening(1)[0], steps=1, lr=1e-12)
            with replica.eval_weights("raw"):
                [(scores, _)] = evaluate([replica], source.validation(), "valid", job)
                rises = replica.loop.eval_logs.directions()
        known = {score_name(name, "valid"): value for name, value in rises.items()}
        if not (names := known | scores):
            raise InputError(
                "validation_step gives nothing to compare branches by. Log its loss, as with "
                "self.log('val_loss', loss)."
            )
        return {n: None if known.get(n) is None else "max" if known[n] else "min" for n in names}


def set_up(
    module: Any, plan: Plan, given: Mapping[str, Any], study: Mapping[str, Any]
) -> LightningTask:
    """`module` stays as it is. `plan.datamodule` has been set up already."""
    randomness = RandomState()
    with closing(Preparer(own := copy_module(module), plan, given, study)) as trainer:
        before = dict(vars(own))
        trainer.set_up_model()
        optimizer, configs = _configured(trainer)
        trainer.use(optimizer, len(configs))
        trainer.start()
        assigned = {n: v for n, v in vars(own).items() if n not in before or v is not before[n]}
        plan = replace(
            trainer.finished_plan(),
            schedulers=tuple(type(each["scheduler"]).__name__ for each in configs),
            sets_rates=checks.sets_rates(own),
            placed=tuple(name for name, value in assigned.items() if isinstance(value, Tensor)),
        )
        loaders, has_told_length = trainer.loaders, trainer.has_told_length
    schedulers = (
        Scheduler(
            name,
            partial(_scheduler, own, plan, number),
            each.get("interval", "epoch"),
            each.get("frequency", 1),
            optimizers.watched_column(each),
        )
        for number, (name, each) in enumerate(zip(plan.schedulers, configs, strict=True))
    )
    return LightningTask(
        *(own, optimizer, None, loaders["train"], loaders["valid"]),
        step=partial(loop.training_step, plan),
        eval_step=partial(loop.evaluation_step, plan),
        schedulers=tuple(schedulers),
        plan=plan,
        redo=partial(_redo, module, plan, given, randomness) if has_told_length else None,
        keeps_length=has_told_length and any(not name.startswith("_") for name in assigned),
    )


def _redo(
    module: Any, plan: Plan, given: Mapping[str, Any], start: RandomState, study: Mapping[str, Any]
) -> LightningTask:
    with preserved_randomness():
        start.restore()
        return set_up(module, plan, given, study)


def _configured(trainer: Preparer) -> tuple[Optimizer, list[dict[str, Any]]]:
    found, configs = optimizers.unpacked(trainer.call("configure_optimizers"))
    report = SupportReport("LightningModule")
    if len(found) > 1:
        reason = "a search tunes one. Give it a parameter group for each part of the model."
        report.refuse(f"several optimizers ({len(found)}) from configure_optimizers", reason)
    elif not found:
        report.refuse("configure_optimizers", "it returns no optimizer.")
    elif not configs and any("initial_lr" in group for group in found[0].param_groups):
        report.refuse(
            "a scheduler that configure_optimizers does not return",
            "the module would overwrite the searched rates. Return it, and do not step it.",
        )
    report.raise_if_refused()
    if configs:
        optimizers.undo_schedulers(found[0])
    return found[0], configs


def _scheduler(module: Any, plan: Plan, number: int, optimizer: Optimizer, updates: int) -> Any:
    if updates != (length := plan.length).estimated_stepping_batches:
        length = replace(length, estimated_stepping_batches=updates)
        if math.isfinite(length.num_training_batches):
            length = replace(length, max_epochs=math.ceil(updates / length.updates_per_epoch))
    own = copy_module(module)
    attach(own, trainer := StandInTrainer(own, replace(plan, length=length), own.device))
    with preserved_randomness():
        return optimizers.scheduler_on(optimizer, trainer, number)
