"""From a Trainer to a task: what is refused, and which settings it brings."""

import math
from typing import Any

from lrsearch.adapters.huggingface.objects import TrainerObjects
from lrsearch.adapters.huggingface.train_loop import TrainerLoop
from lrsearch.adapters.refusals import ONE_PROCESS, refuse
from lrsearch.core.words import counted
from lrsearch.training.framework_task import FrameworkTask


def build_task(trainer: Any, pretrained: bool | None) -> FrameworkTask:
    refuse("Trainer", _refusals(trainer))
    objects = TrainerObjects(TrainerLoop, trainer)
    with objects.started() as loop:
        loop.loaders()  # it refuses a Trainer without evaluation data
        settings, notes = _settings(trainer, loop)
        _mark_groups_without_decay(trainer, loop)
        loop.model.train()  # as each step does
        if pretrained is None:
            configs = (getattr(module, "config", None) for module in loop.model.modules())
            pretrained = any(getattr(config, "name_or_path", "") for config in configs)
        return objects.task_of(
            loop, _scheduler(trainer), settings=settings, pretrained=pretrained, notes=notes
        )


def _refusals(trainer: Any) -> dict[str, str]:
    args, optim = trainer.args, getattr(trainer.args.optim, "value", trainer.args.optim)
    sharded = {
        "deepspeed": args.deepspeed or trainer.is_deepspeed_enabled,
        "fsdp": args.fsdp or trainer.is_fsdp_enabled,
        "parallelism_config": getattr(args, "parallelism_config", None),
        "several processes": args.world_size > 1,
    }
    found = {name: ONE_PROCESS for name, is_on in sharded.items() if is_on}
    if args.resume_from_checkpoint:
        found["resume_from_checkpoint"] = (
            "a search starts at step 0. Load those weights with from_pretrained."
        )
    if "lomo" in optim or "layerwise" in optim:
        found[f"optim={optim}"] = "it updates weights in the backward pass. Choose another."
    return found


def _settings(trainer: Any, loop: TrainerLoop) -> tuple[dict[str, Any], list[str]]:
    """The study's keys that the Trainer has values for, and what the user should know of them."""
    args, own, updates = trainer.args, loop.settings, trainer.state.max_steps
    settings = {
        "seed": own.seed,
        "accumulate": own.accumulate,
        "clip_norm": own.clip_norm,
        "precision": own.precision,
        "deterministic": args.full_determinism,
        "monitor": f"valid_{(args.metric_for_best_model or 'loss').removeprefix('eval_')}",
    }
    if args.metric_for_best_model:
        settings["direction"] = "max" if args.greater_is_better else "min"
    if args.tf32 is not None:
        settings["tf32"] = args.tf32
    per_pass = math.ceil((loop.pass_length() or 0) / own.accumulate)
    if per_pass and updates % per_pass == 0:
        return settings | {"epochs": updates // per_pass}, []
    # A search's epochs are all as long, so they must divide the run.
    usual = trainer.state.eval_steps if args.eval_strategy == "steps" else per_pass or updates
    epochs = next(n for n in range(math.ceil(updates / usual), 0, -1) if updates % n == 0)
    note = (
        f"The Trainer's {counted(updates, 'step')} are no whole number of passes over the data, "
        f"so an epoch here is {counted(updates // epochs, 'step')} of the optimizer."
    )
    length = {"epochs": epochs, "steps_per_epoch": updates // epochs * own.accumulate}
    return settings | length, [note]


def _scheduler(trainer: Any) -> str:
    if not trainer._created_lr_scheduler:
        return type(trainer.lr_scheduler).__name__
    kind = trainer.args.lr_scheduler_type
    warmup = trainer.args.get_warmup_steps(trainer.state.max_steps)
    name = str(getattr(kind, "value", kind))
    return f"{name} after {warmup:,} warm-up steps" if warmup else name


def _mark_groups_without_decay(trainer: Any, loop: TrainerLoop) -> None:
    """A searched weight decay then spares norms and biases, even if the Trainer's own is 0."""
    names = set(trainer.get_decay_parameter_names(loop.model))
    decaying = {p for name, p in loop.model.named_parameters() if name in names}
    for group in loop.optimizer.param_groups:
        if group.get("weight_decay") == 0 and decaying.isdisjoint(group["params"]):
            group["no_decay"] = True
