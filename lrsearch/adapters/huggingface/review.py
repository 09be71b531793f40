"""Which of a Trainer's arguments, methods and callbacks a search follows, leaves out or refuses."""

import inspect
import re
from dataclasses import MISSING, fields
from typing import Any

import transformers
from torch import nn
from torch.optim import Optimizer

from lrsearch.adapters.huggingface.callbacks import review_callbacks
from lrsearch.adapters.support import SupportReport

_FOLLOWED_ARGUMENTS = re.compile(
    r"""per_device_.*_batch_size | num_train_epochs | max_steps | gradient_accumulation_steps
    | learning_rate | lr_scheduler_.* | warmup_.* | optim.* | adafactor | adam_.* | weight_decay
    | max_grad_norm | label_smoothing_factor | neftune_noise_alpha | average_tokens_across_devices
    | bf16 | fp16 | half_precision_backend | tf32 | .*_checkpointing.* | use_cache
    | seed | data_seed | full_determinism | dataloader_.* | accelerator_config | label_names
    | remove_unused_columns | train_sampling_strategy | group_by_length | length_column_name
    | sortish_sampler | predict_with_generate | generation_.* | prediction_loss_only
    | eval_do_concat_batches | include_for_metrics | batch_eval_metrics
    | metric_for_best_model | greater_is_better | load_best_model_at_end""",
    re.VERBOSE,
)
_HARMLESS_ARGUMENTS = re.compile(
    r"""output_dir | overwrite_output_dir | log.* | save_.* | hub_.* | trackio_.* | report_to
    | run_name | project | disable_tqdm | include_num_input_tokens_seen | skip_memory_metrics
    | include_tokens_per_second | do_(train|eval|predict) | ignore_data_skip
    | restore_callback_states_from_checkpoint
    | eval_(strategy|steps|delay|on_start|accumulation_steps|use_gather_object)
    | use_cpu | local_rank | _n_gpu | ddp_.* | fsdp_.* | torch_compile_.* | liger_kernel_config""",
    re.VERBOSE,
)
"""Logging and saving, when to evaluate, the device, and the details of what is listed below."""
_LISTED_ARGUMENTS = (
    *("push_to_hub", "enable_jit_checkpoint", "debug", "torch_compile", "use_liger_kernel"),
    *("torch_empty_cache_steps", "auto_find_batch_size", "bf16_full_eval", "fp16_full_eval"),
)
_SHARDS = "it shards the training, and each branch needs a whole model. Turn it off."
_REFUSED_ARGUMENTS = {
    "deepspeed": _SHARDS,
    "fsdp": _SHARDS,
    "parallelism_config": _SHARDS,
    "resume_from_checkpoint": "a search starts at step 0. Load those weights with from_pretrained.",
}
_FOLLOWED_METHODS = re.compile(
    r"""__\w+__ | compute_loss.* | autocast_smart_context_manager | prediction_step
    | _prepare_inputs? | get_batch_samples | _get_num_items_in_batch | _pad_tensors_to_max_len
    | get_(train|eval)_dataloader | _get_dataloader | _get_(train|eval)_sampler | .*_columns.*
    | create_optimizer | create_scheduler | get_optimizer_cls_and_kwargs
    | get_decay_parameter_names | call_model_init | _move_model_to_device | _validate_args""",
    re.VERBOSE,
)
_HARMLESS_METHODS = re.compile(
    r"""log | log_metrics | metrics_format | _?save.* | _load_.* | _?push_.* | init_hf_repo
    | create_model_card | _get_output_dir | floating_point_ops | store_flos | num_examples
    | _get_learning_rate | predict | get_test_dataloader | hyperparameter_search""",
    re.VERBOSE,
)
_WAYS_OUT = {
    "training_step": "Compute the loss in compute_loss.",
    "create_optimizer_and_scheduler": "Override create_optimizer and create_scheduler.",
    "evaluate": "Compute scores in compute_metrics.",
    "evaluation_loop": "Compute scores in compute_metrics.",
}


def review(trainer: Any) -> SupportReport:
    report = SupportReport("Trainer")
    report.leave_out("the Trainer's logs and checkpoints")
    _review_data(trainer, report)
    _review_placement(trainer, report)
    _review_arguments(trainer.args, report)
    _review_methods(trainer, report)
    review_callbacks(trainer, report)
    return report


def review_optimizer(optimizer: Optimizer, model: nn.Module, report: SupportReport) -> None:
    known = set(model.parameters())
    if any(p not in known for group in optimizer.param_groups for p in group["params"]):
        report.refuse(
            "optimizers",
            "the optimizer has parameters that are not the model's. Make them a part of the model.",
        )


def is_known(argument: str) -> bool:
    patterns = _FOLLOWED_ARGUMENTS, _HARMLESS_ARGUMENTS
    is_named = argument in (*_LISTED_ARGUMENTS, *_REFUSED_ARGUMENTS)
    return is_named or any(pattern.fullmatch(argument) for pattern in patterns)


def _review_data(trainer: Any, report: SupportReport) -> None:
    overridden = _overridden(trainer)
    if trainer.train_dataset is None and "get_train_dataloader" not in overridden:
        report.refuse("train_dataset", "there is none.")
    if trainer.eval_dataset in (None, {}) and "get_eval_dataloader" not in overridden:
        report.refuse(
            "eval_dataset",
            "there is none, and a search compares its branches on data that they did not train "
            "on. Hold some out, as with dataset.train_test_split(0.1).",
        )


def _review_placement(trainer: Any, report: SupportReport) -> None:
    model = trainer.model
    for name, is_on in (
        ("deepspeed", trainer.is_deepspeed_enabled),
        ("fsdp", trainer.is_fsdp_enabled),
    ):
        if is_on:  # accelerate's launcher can turn these on without the Trainer's arguments
            report.refuse(name, _SHARDS)
    if trainer.args.world_size > 1:
        report.refuse(
            "several processes",
            "start the script with plain python. For several GPUs, give the search devices=[...].",
        )
    if len({parameter.device for parameter in model.parameters()}) > 1:
        report.refuse("device_map", "each branch trains on one device. Load the model onto one.")
    if getattr(model, "is_quantized", False):
        report.refuse(
            "quantization_config",
            "branches cannot copy and move quantized weights. Load the model in bfloat16.",
        )


def _review_arguments(args: Any, report: SupportReport) -> None:
    for name, reason in _REFUSED_ARGUMENTS.items():
        if getattr(args, name, None):
            report.refuse(name, reason)
    for name in _LISTED_ARGUMENTS:
        if getattr(args, name, None):
            report.leave_out(name)
    if re.search("lomo|layerwise", optim := getattr(args.optim, "value", args.optim)):
        report.refuse(f"optim={optim}", "it updates weights in the backward pass. Choose another.")
    # A subclass's own arguments are for its own code.
    for field in fields(transformers.Seq2SeqTrainingArguments):
        value = getattr(args, field.name, None)
        is_set = bool(value) if field.default in (None, MISSING) else value != field.default
        if hasattr(args, field.name) and is_set and not is_known(field.name):
            reason = (
                f"lrsearch does not know this argument of transformers {transformers.__version__}"
            )
            report.refuse(field.name, f"{reason}. Leave it at its default.")


def _review_methods(trainer: Any, report: SupportReport) -> None:
    for name in _overridden(trainer):
        label = f"{type(trainer).__name__}.{name}"
        if _HARMLESS_METHODS.fullmatch(name):
            report.leave_out(label)
        elif not _FOLLOWED_METHODS.fullmatch(name):
            reason = "it is overridden, but the search runs its own loop in its place."
            report.refuse(label, f"{reason} {_WAYS_OUT.get(name, 'Remove the override.')}")


def _overridden(trainer: Any) -> list[str]:
    """The Trainer's methods that a subclass, or an assignment to this object, has replaced."""
    kinds = type(trainer).__mro__
    library = next(kind for kind in kinds if kind.__module__.startswith("transformers."))
    return [
        name
        for name, _ in inspect.getmembers(library, inspect.isroutine)
        if inspect.getattr_static(trainer, name) is not inspect.getattr_static(library, name)
    ]
