"""What a search refuses of a module, a Trainer and their callbacks, and what it leaves out."""

import ast
import inspect
import re
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from lrsearch.adapters import reading
from lrsearch.adapters.lightning.library import defines, lightning_bases
from lrsearch.adapters.support import SupportReport

_PRECISIONS = ("Precision", "MixedPrecision", "DoublePrecision", "HalfPrecision")
_ONLY_WATCH = {
    *("Checkpoint", "ProgressBar", "ModelSummary", "LearningRateMonitor", "DeviceStatsMonitor"),
    *("ThroughputMonitor", "BasePredictionWriter", "SaveConfigCallback", "SpikeDetection"),
}
STOPPERS = ("EarlyStopping", "Timer")
_INSTEAD = {
    "GradientAccumulationScheduler": "give accumulate_grad_batches, or search `accumulate`",
    "StochasticWeightAveraging": "set `ema` or `average_best`",
    "WeightAveraging": "set `ema`",
    "BaseFinetuning": "freeze and unfreeze in the module's on_train_epoch_start",
    "LearningRateFinder": "let the search find the rate",
}
_AFTER_TRAINING = ("on_train_end", "on_fit_end", "teardown")
_SET_UP = ("prepare_data", "setup", "configure_model", "configure_optimizers", "on_fit_start")
_IN_THE_LOOP = re.compile(
    r"on_(train|validation|test)_(batch|epoch|model)_.*|on_(validation|test)_(start|end)|backward"
    r"|on_(before|after)_.*|(training|validation|test)_step|optimizer_(step|zero_grad)|forward"
    r"|configure_gradient_clipping|transfer_batch_to_device"
)
_DATA = ("datamodule", "train_dataloader", "val_dataloaders")


def check_trainer(trainer: Any, report: SupportReport) -> None:
    if (strategy := type(trainer.strategy).__name__) != "SingleDeviceStrategy":
        report.refuse(
            strategy,
            "each branch trains on one device. Make the Trainer with devices=1 and no strategy, "
            "and give the search `devices` to train branches side by side.",
        )
    if (plugin := type(trainer.precision_plugin).__name__) not in _PRECISIONS:
        report.refuse(plugin, "only Lightning's true and mixed precisions are supported.")
    for name in ("fast_dev_run", "overfit_batches"):
        if getattr(trainer, name):
            report.refuse(name, "it is for debugging. Use limit_train_batches for a short run.")
    for name in ("limit_train_batches", "limit_val_batches", "max_epochs", "max_steps"):
        if getattr(trainer, name) == 0:
            report.refuse(f"{name}=0", "a search needs both training and validation.")
    if trainer.reload_dataloaders_every_n_epochs:
        reason = "all branches share one loader. Let its data set have a set_epoch method instead."
        report.refuse("reload_dataloaders_every_n_epochs", reason)
    for logger in trainer.loggers:
        report.leave_out(type(logger).__name__)
    if (profiler := type(trainer.profiler).__name__) != "PassThroughProfiler":
        report.leave_out(profiler)
    if trainer.val_check_interval != 1 or isinstance(trainer.val_check_interval, int):
        report.leave_out("val_check_interval")


def check_callback(callback: Any, report: SupportReport) -> None:
    name, bases = type(callback).__name__, lightning_bases(callback).keys()
    is_known = bases & {*_ONLY_WATCH, *STOPPERS} or bases <= {"Callback", "LambdaCallback"}
    if not is_known:
        instead = next((f", and {_INSTEAD[base]}" for base in bases if base in _INSTEAD), "")
        report.refuse(name, f"this callback alters training. Remove it{instead}.")
    elif found := reading.change_by(callback, _takes_part):
        report.refuse(
            name,
            f"this callback may alter training, since {found}. If it only logs, remove it from "
            "the Trainer. Otherwise move its code to the module's own hooks.",
        )
    elif bases.isdisjoint(STOPPERS):
        report.leave_out(name)


def _takes_part(value: Any) -> bool:
    is_metric = hasattr(value, "metric_state")
    return _is_data(value) or (isinstance(value, nn.Module | Optimizer) and not is_metric)


def _is_data(value: Any) -> bool:
    is_datamodule = "LightningDataModule" in lightning_bases(value)
    return is_datamodule or isinstance(value, Dataset | DataLoader)


def check_module(module: Any, report: SupportReport) -> None:
    if not module.automatic_optimization:
        report.refuse(
            "manual optimization (automatic_optimization = False)",
            "the search steps one optimizer itself, and cannot tune several optimizers. Return the "
            "loss from training_step.",
        )
    for hook in ("training_step", "validation_step", "configure_optimizers"):
        if not defines(module, hook):
            report.refuse(hook, "the module has none, and a search needs it.")
        elif "dataloader_iter" in inspect.signature(getattr(module, hook)).parameters:
            report.refuse(f"{hook}(dataloader_iter)", "branches share their batches. Take `batch`.")
    for stage in ("training", "validation"):
        if defines(module, old := f"{stage}_epoch_end"):
            report.refuse(old, f"Lightning 2 calls on_{old.replace('training', 'train')} instead.")
    for hook in (*_AFTER_TRAINING, "on_save_checkpoint", "on_load_checkpoint"):
        if defines(module, hook):
            report.leave_out(hook)
    for name, tree in reading.reached_from(module, _AFTER_TRAINING):
        for node in reading.Aliases([tree], ["self"]).writes(tree):
            if re.search(
                r"\.data\b|(?<!requires_grad)_\(|load_state_dict|copy_to", ast.unparse(node)
            ):
                reason = "after the last validation, so the search could not score the result."
                report.refuse(name, f"it changes weights ({reading.quoted(node)}) {reason}")


def check_use_of_trainer(holder: Any, stand_in: Any, report: SupportReport) -> None:
    """Refuse what the hooks of a module or datamodule want of a Trainer that a search lacks."""
    hooks = [
        *_SET_UP,
        "on_train_start",
        *filter(_IN_THE_LOOP.fullmatch, reading.own_methods(holder)),
    ]
    for name, tree in reading.reached_from(holder, hooks):
        code = ast.unparse(tree)
        for path, part, inner in re.findall(r"\b(self\.trainer\.(\w+)(?:\.(\w+))?)", code):
            owner, wanted = (stand_in.fit_loop, inner) if part == "fit_loop" else (stand_in, part)
            if wanted and not (wanted in dir(owner) or re.search(rf"'{wanted}'", code)):
                where = path if part == "fit_loop" else f"self.trainer.{part}"
                report.refuse(where, f"{name} uses it, but a search has no real Trainer.")
        if "self.trainer.save_checkpoint(" in code:
            report.leave_out("self.trainer.save_checkpoint")
        if re.search(r"optimizer\._?optimizer\.step\(", code):
            report.refuse(name, "it steps the inner optimizer. Call optimizer.step(closure).")
        for node in reading.assigned(tree):
            if re.fullmatch(r"self\.trainer\.(?!should_stop)(fit_loop\.)?\w+", ast.unparse(node)):
                report.refuse(ast.unparse(node), f"{name} changes it. Give it to the Trainer.")


def check_use_of_data(module: Any, datamodule: Any, report: SupportReport) -> None:
    """All branches train on the same batches, so no hook may change the data."""
    roots = [f"self.trainer.{name}" for name in _DATA]
    roots += [f"self.{name}" for name, value in vars(module).items() if _is_data(value)]
    for name, tree in reading.reached_from(module, _loop_hooks(module)):
        if found := next(_changes_to(reading.Aliases([tree], roots), tree), None):
            report.refuse(
                name,
                f"it changes the data ({reading.quoted(found)}), which all branches share. "
                "Give the data set a set_epoch method, or use on_after_batch_transfer.",
            )
    if datamodule is None:
        return
    for name, tree in reading.reached_from(datamodule, _loop_hooks(datamodule)):
        counters = (node.target for node in ast.walk(tree) if isinstance(node, ast.AugAssign))
        if any(ast.unparse(each).startswith("self.") for each in counters):
            reason = "it keeps state, which forks would lose. Move it to the module."
            report.refuse(f"{type(datamodule).__name__}.{name}", reason)


def _changes_to(data: reading.Aliases, tree: ast.AST) -> Iterator[ast.AST]:
    """A call whose result is thrown away is made for its effect, as `dataset.resample()` is."""
    for target in reading.assigned(tree):
        is_direct = isinstance(target, ast.Attribute) or ast.unparse(target).startswith("self.")
        if is_direct and data.reaches(target.value):
            yield target
    for node in ast.walk(tree):
        match node:
            case ast.Expr(ast.Call(ast.Attribute(owner, name))) if data.reaches(owner):
                if not re.search("set_epoch|log|print|plot|show|visual|save|write|append", name):
                    yield node


def _loop_hooks(holder: Any) -> list[str]:
    return list(filter(_IN_THE_LOOP.fullmatch, reading.own_methods(holder)))


def sets_rates(module: Any) -> bool:
    """Whether the module's hooks write an optimizer's `lr`. Without their source, they may."""
    methods = reading.own_methods(module)
    for hook in _loop_hooks(module):
        if "param_groups" in methods[hook].__code__.co_names and not reading.syntax_of(
            methods[hook]
        ):
            return True
    return any(
        "param_groups" in ast.unparse(tree) and ast.unparse(node).endswith("['lr']")
        for _, tree in reading.reached_from(module, _loop_hooks(module))
        for node in reading.assigned(tree)
    )
