"""From a Trainer to a task, by the steps that `train()` takes before its first batch."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import extract_model_from_parallel
from torch import nn
from transformers import EarlyStoppingCallback

from lrsearch.adapters.huggingface import loaders
from lrsearch.adapters.huggingface.metrics import TrainerMetrics
from lrsearch.adapters.huggingface.review import review, review_optimizer
from lrsearch.adapters.huggingface.schedulers import scheduler_of
from lrsearch.adapters.huggingface.steps import TrainerSteps
from lrsearch.adapters.huggingface.template import TrainerTemplate
from lrsearch.adapters.undoing import undo_schedulers
from lrsearch.core.words import counted
from lrsearch.task import BranchState, Callback, PreparedTask, Task
from lrsearch.training.copying import copy_task
from lrsearch.training.loaders import length_of
from lrsearch.training.randomness import preserved_randomness, seeded_for_construction


@dataclass(frozen=True)
class RunLength:
    """In steps of the optimizer. `per_pass` is None for a stream of unknown length."""

    updates: int
    per_pass: int | None
    per_evaluation: int

    @classmethod
    def of(cls, args: Any, batches: int | None) -> "RunLength":
        per_pass = math.ceil(batches / args.gradient_accumulation_steps) if batches else None
        updates = args.max_steps
        if updates <= 0:
            updates = math.ceil(args.num_train_epochs * (per_pass or 1))
        if args.eval_strategy != "steps":
            return cls(updates, per_pass, per_pass or updates)
        steps = args.eval_steps  # below 1, it is a share of the run
        return cls(updates, per_pass, math.ceil(steps * updates if steps < 1 else steps))

    @property
    def is_whole_passes(self) -> bool:
        return bool(self.per_pass and self.updates % self.per_pass == 0)

    @property
    def epochs(self) -> int:
        """A search's epochs are all as long, so they must divide the run."""
        if self.per_pass and self.is_whole_passes:
            return self.updates // self.per_pass
        most = math.ceil(self.updates / self.per_evaluation)
        return next(count for count in range(most, 0, -1) if self.updates % count == 0)


class ClipWholeModel(Callback):
    """The Trainer clips by the norm of all gradients, also of those that its optimizer lacks."""

    watches_validation = False

    def __init__(self, norm: float) -> None:
        self.norm = norm

    def on_step_start(self, state: BranchState) -> None:
        nn.utils.clip_grad_norm_(state.model.parameters(), self.norm)


def build_task(trainer: Any) -> PreparedTask:
    if trainer.model is None:  # `hyperparameter_search` leaves only model_init
        trainer = copy.copy(trainer)
        with preserved_randomness():
            trainer.model = trainer.call_model_init()
    report = review(trainer)
    report.raise_if_refused()
    template = TrainerTemplate(trainer)
    with preserved_randomness(), seeded_for_construction(template.args.seed, on_gpus=True):
        own, steps = _ready_to_train(trainer, template)
        train, valid = loaders.training_loader(own), loaders.evaluation_loaders(own)
    review_optimizer(own.optimizer, own.model, report)
    report.raise_if_refused()

    length = RunLength.of(own.args, length_of(train))
    steps.total_updates, steps.updates_per_pass = length.updates, length.per_pass or length.updates
    settings, notes = _settings(trainer, length, steps.precision)
    callbacks = []
    if settings["clip_norm"] and not _optimizes_all(own):
        callbacks.append(ClipWholeModel(settings.pop("clip_norm")))
    lengths = {name: length_of(loader) for name, loader in valid.items()}
    scheduler = scheduler_of(trainer, template, length.updates, settings["monitor"])
    return PreparedTask(
        own.model,
        own.optimizer,
        steps,
        loaders.grouped(train, template, fills=not length.is_whole_passes),
        valid[""] if "" in valid else loaders.EvalSets(tuple(valid.values())),
        step=steps.train_step,
        eval_step=steps.eval_step,
        metrics={"metrics": TrainerMetrics(template, lengths)} if _has_metrics(own) else (),
        train_metrics=(),
        callbacks=callbacks,
        settings=settings,
        schedulers=(scheduler,),
        notes=(*report.notes(scheduler.description), *notes),
    )


def _optimizes_all(trainer: Any) -> bool:
    optimized = {p for group in trainer.optimizer.param_groups for p in group["params"]}
    return all(p in optimized for p in trainer.model.parameters() if p.requires_grad)


def _has_metrics(trainer: Any) -> bool:
    return trainer.compute_metrics is not None and not trainer.args.prediction_loss_only


def _ready_to_train(trainer: Any, template: TrainerTemplate) -> tuple[Any, TrainerSteps]:
    """A copy of the Trainer with its model and optimizer. It shares the weights, and no more."""
    given = trainer.optimizer
    given = given.optimizer if isinstance(given, AcceleratedOptimizer) else given
    accelerator, parameters = trainer.accelerator, dict(trainer.model.named_parameters())
    steps = TrainerSteps(
        trainer, template, accelerator.mixed_precision if accelerator.native_amp else "fp32"
    )
    placeholder = torch.optim.SGD(parameters.values())
    parts: Any = copy_task(Task(trainer.model, given or placeholder, steps, (), ()), parameters)
    for parameter in set(parts.loss.parameters()) - set(parameters.values()):
        parameter.requires_grad_(False)  # a teacher's, say
    # A Trainer that has run leaves autocast around `forward`.
    model = extract_model_from_parallel(parts.model, keep_fp32_wrapper=False)
    own = template.make(model, **parts.loss.own_attributes())
    own.optimizer, own.model_init = parts.optimizer if given else None, trainer.model_init
    own.neftune_noise_alpha = None  # each step adds the noise
    # Without its loop, `train` calls model_init, aligns special tokens and turns checkpointing on.
    vars(own)["_inner_training_loop"] = lambda *_, **__: None
    own.train()
    if not hasattr(own.args, "activation_checkpointing") and own.args.gradient_checkpointing:
        # Older versions turn it on inside their loop.
        own.model.gradient_checkpointing_enable(own.args.gradient_checkpointing_kwargs)
    own.model.train()
    own.create_optimizer()
    undo_schedulers(own.optimizer)
    return own, parts.loss


def _settings(trainer: Any, length: RunLength, precision: str) -> tuple[dict[str, Any], list[str]]:
    """The study's keys that the Trainer has values for, and what the user should know of them."""
    args, notes = trainer.args, []
    accumulate, per_epoch = args.gradient_accumulation_steps, length.updates // length.epochs
    settings = {
        "epochs": length.epochs,
        "seed": args.seed,
        "accumulate": accumulate,
        "clip_norm": args.max_grad_norm if (args.max_grad_norm or 0) > 0 else None,
        "precision": precision,
        "deterministic": args.full_determinism,
        "monitor": f"valid_{(args.metric_for_best_model or 'loss').removeprefix('eval_')}",
    }
    if args.metric_for_best_model:
        settings["direction"] = "max" if args.greater_is_better else "min"
    if args.tf32 is not None:
        settings["tf32"] = args.tf32
    if not length.is_whole_passes:
        settings["steps_per_epoch"] = per_epoch * accumulate
        notes.append(
            f"The Trainer's {counted(length.updates, 'step')} are no whole number of passes over "
            f"the data, so an epoch here is {counted(per_epoch, 'step')} of the optimizer."
        )
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, EarlyStoppingCallback):
            wait = callback.early_stopping_patience * length.per_evaluation
            settings["patience"] = patience = max(1, math.ceil(wait / per_epoch))
            notes.append(
                f"EarlyStoppingCallback becomes the search's patience of "
                f"{counted(patience, 'epoch')}, for which any gain counts."
            )
    if args.n_gpu > 1:
        notes.append(
            f"The batches that DataParallel would divide among {args.n_gpu} GPUs, of "
            f"{args.train_batch_size} samples, run whole on one device."
        )
    return settings, notes
