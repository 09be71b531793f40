"""A module that has been set up, as a task."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from lrsearch.adapters.lightning import checks, loop, optimizers
from lrsearch.adapters.lightning.columns import score_name
from lrsearch.adapters.lightning.options import Length
from lrsearch.adapters.lightning.preparation import Preparer, RandomState, copy_module
from lrsearch.adapters.lightning.replica import LightningReplica
from lrsearch.adapters.lightning.schedulers import set_aside
from lrsearch.adapters.lightning.stand_in import Plan
from lrsearch.adapters.support import SupportReport
from lrsearch.adapters.undoing import undo_schedulers
from lrsearch.core.errors import InputError
from lrsearch.task import Task
from lrsearch.training.batches import BatchSource
from lrsearch.training.evaluation import evaluate
from lrsearch.training.framework import FrameworkTask
from lrsearch.training.hyperparameters import HyperparameterSetter
from lrsearch.training.job import Job
from lrsearch.training.joining import joined
from lrsearch.training.loaders import length_of
from lrsearch.training.nested import is_plain
from lrsearch.training.randomness import preserved_randomness
from lrsearch.training.replica import Replica
from lrsearch.training.trials import dry_run


@dataclass(frozen=True, kw_only=True)
class LightningTask(FrameworkTask):
    """`redo` sets the module up again for another study, if it has asked for the run's length."""

    plan: Plan
    redo: Callable[[Plan, Mapping[str, Any]], "LightningTask"] | None = None

    def for_run(self, study: Mapping[str, Any]) -> "LightningTask":
        settings, per_pass = dict(self.settings), self.plan.per_pass
        if "epochs" in study:
            settings.pop("steps_per_epoch", None)  # it only served to split `max_steps`
        if study["search"].get("all_data"):
            per_pass = length_of(joined(self.train_loader, self.valid_loader))
        length = Length.of(self.plan.options, per_pass, study)
        plan = replace(self.plan, per_pass=per_pass, length=length)
        task = (
            self.redo(plan, study)
            if self.redo and length != self.plan.length
            else replace(self, plan=plan)
        )
        return replace(
            task, redo=None, notes=self.notes, test_loader=self.test_loader, settings=settings
        )

    def make_replica(self, task: Task, job: Job, setter: HyperparameterSetter) -> Replica:
        return LightningReplica(task, job, setter, self.plan)

    def find_scores(self, job: Job) -> dict[str, Literal["min", "max"] | None]:
        """Only a whole pass shows them, since `on_validation_epoch_end` may need all the data."""
        study = job.study
        if self.plan.from_length and not study.epochs:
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
        replica.snapshot()  # this refuses layers that validation has added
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
        plain = [n for n, v in assigned.items() if is_plain(v) or isinstance(v, np.ndarray)]
        plan = replace(
            trainer.finished_plan(),
            schedulers=tuple(type(each["scheduler"]).__name__ for each in configs),
            sets_rates=checks.sets_rates(own),
            from_length=tuple(plain) if trainer.has_told_length else (),
            placed=tuple(name for name, value in assigned.items() if isinstance(value, Tensor)),
        )
        loaders, has_told_length = trainer.loaders, trainer.has_told_length
    return LightningTask(
        *(own, optimizer, None, loaders["train"], loaders["valid"]),
        step=partial(loop.training_step, plan),
        eval_step=partial(loop.evaluation_step, plan),
        schedulers=tuple(set_aside(own, plan, *each) for each in enumerate(configs)),
        plan=plan,
        redo=partial(_redo, module, given, randomness) if has_told_length else None,
    )


def _redo(
    module: Any, given: Mapping[str, Any], start: RandomState, plan: Plan, study: Mapping[str, Any]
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
        undo_schedulers(found[0])
    return found[0], configs
