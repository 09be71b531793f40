"""A LightningModule as a task. Its hooks run in the runner's loop, under a stand-in Trainer."""

from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

from lrsearch.adapters.lightning import checks
from lrsearch.adapters.lightning.columns import column_of, is_of_training
from lrsearch.adapters.lightning.library import defines, lightning_bases, package_of
from lrsearch.adapters.lightning.options import Length, Options, study_settings
from lrsearch.adapters.lightning.preparation import Preparer, copy_datamodule, copy_module
from lrsearch.adapters.lightning.stand_in import Plan
from lrsearch.adapters.lightning.task import LightningTask, set_up
from lrsearch.adapters.support import SupportReport
from lrsearch.core.errors import InputError
from lrsearch.task import Task
from lrsearch.training.randomness import preserved_randomness


def from_lightning(
    module: Any,
    datamodule: Any = None,
    *,
    train_loader: Iterable[Any] | None = None,
    valid_loader: Iterable[Any] | None = None,
    test_loader: Iterable[Any] | None = None,
    trainer: Any = None,
) -> Task:
    """The task that `trainer.fit(module, datamodule)` would train. Your objects stay as they are.

    Args:
        datamodule: A `LightningDataModule`. A loader that is given by itself comes first, and the
            module's own `*_dataloader` methods last.
        trainer: Its length, accumulation, clipping, precision, batch limits and monitor apply
            unless the search is given its own.
    """
    module = getattr(module, "_orig_mod", module)  # what `torch.compile` has wrapped
    plan = _plan(module, datamodule, trainer)
    given = {"train": train_loader, "valid": valid_loader, "test": test_loader}
    report = SupportReport("LightningModule")
    with preserved_randomness():
        plan = replace(plan, datamodule=copy_datamodule(datamodule))
        own = copy_module(module, datamodule, plan.datamodule)
        if is_in_eval_mode := not any(each.training for each in own.modules()):
            own.train()
        with closing(Preparer(own, plan, given, {})) as preparer:
            callbacks = _check(preparer, trainer, report)
            preparer.set_up_data()
            if preparer.has_told_length and not plan.options.total_batches(1):
                reason = "it asks for the run's length. Give a Trainer that has max_epochs."
                report.refuse(f"{type(datamodule).__name__}.setup", reason)
        task = set_up(own, plan, given, {})
        checks.check_use_of_data(task.model, datamodule, report)
        report.raise_if_refused()
        test, notes = _test_loader(task, given)

    watching, remarks = _watching(callbacks, plan.options)
    notes += remarks + _notes(task, is_in_eval_mode)
    settings = study_settings(plan.options, task.plan.per_pass, has_trainer=trainer is not None)
    return replace(
        task,
        test_loader=test,
        settings=settings | watching,
        notes=(*report.notes(*task.plan.schedulers), *notes),
    )


def _plan(module: Any, datamodule: Any, trainer: Any) -> Plan:
    wanted = {"LightningModule": module, "LightningDataModule": datamodule, "Trainer": trainer}
    for name, value in wanted.items():
        if name not in lightning_bases(value) and (value is not None or name == "LightningModule"):
            kind = (
                f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
            )
            raise InputError(
                f"from_lightning expects a {name}, not {kind}. Call it as from_lightning(module, "
                "datamodule), and name the others: train_loader=, valid_loader=, trainer=."
            )
    options = Options.of(trainer)
    is_converted = not (trainer is None or options.precision.endswith("-mixed"))
    return Plan(
        package=str(package_of(lightning_bases(module)["LightningModule"])),
        options=options,
        length=Length.of(options, None, {}),
        plugin=trainer.precision_plugin if is_converted else None,
        has_logger=trainer is None or bool(trainer.loggers),
    )


def _check(preparer: Preparer, trainer: Any, report: SupportReport) -> list[Any]:
    """Refuse what can be told without running the set-up. Returns the callbacks."""
    checks.check_module(preparer.model, report)
    for holder in filter(lambda each: each is not None, (preparer.model, preparer.datamodule)):
        checks.check_use_of_trainer(holder, preparer, report)
    own = preparer.call("configure_callbacks") or []
    callbacks = list(own) if isinstance(own, list | tuple) else [own]
    if trainer is not None:
        checks.check_trainer(trainer, report)
        callbacks += trainer.callbacks
    for callback in callbacks:
        checks.check_callback(callback, report)
    report.raise_if_refused()
    return callbacks


def _test_loader(task: LightningTask, given: Mapping[str, Any]) -> tuple[Any, list[str]]:
    """The test data, if `Trainer.test` would have any, or a note that says why it is not used."""
    plan, module = task.plan, task.model
    has_method = any(defines(each, "test_dataloader") for each in (plan.datamodule, module))
    is_wanted = given["test"] is not None or (has_method and defines(module, "test_step"))
    if not (is_wanted and plan.options.limit_test_batches):
        return None, []
    plan = replace(plan, datamodule=copy_datamodule(plan.datamodule))
    with closing(Preparer(copy_module(module), plan, given, {})) as preparer:
        try:
            return preparer.load_test(), []
        except Exception as error:  # `Trainer.fit` would not have needed this data
            if given["test"] is not None:
                raise
            return None, [f"There will be no test: loading its data raised {error!r}."]


def _watching(callbacks: list[Any], options: Options) -> tuple[dict[str, Any], list[str]]:
    """The settings that take the place of checkpointing and early stopping, and notes on them."""
    checkpoints, stoppers, timers = (
        [each for each in callbacks if kind in lightning_bases(each)]
        for kind in ("ModelCheckpoint", *checks.STOPPERS)
    )
    settings, notes = dict[str, Any](), []
    watchers = [c for c in checkpoints + stoppers if c.monitor and not is_of_training(c.monitor)]
    if watchers:
        settings = {"monitor": column_of(watchers[0].monitor), "direction": watchers[0].mode}
    for each in stoppers:
        if column_of(each.monitor) == settings.get("monitor"):
            patience = max(1, each.patience) * (options.check_val_every_n_epoch or 1)
            settings |= {"patience": patience, "min_delta": abs(float(each.min_delta))}
            notes.append(f"EarlyStopping becomes the search's `patience` of {patience}.")
        else:
            notes.append(f"EarlyStopping is left out: the search does not go by {each.monitor}.")
    if timers:
        notes.append("The Trainer's max_time is left out. A search takes a `budget` such as 2h.")
    return settings, notes


def _notes(task: LightningTask, was_in_eval_mode: bool) -> list[str]:
    notes = []
    if task.plan.sets_rates:
        notes.append(
            "The module sets learning rates itself. The searched rate is scaled as the module "
            "scales its own, which result.schedule does not show."
        )
    if was_in_eval_mode:
        notes.append("The whole module was in eval mode. Its copies train in training mode.")
    return notes
