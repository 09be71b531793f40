"""A Trainer with its model and data, and how it is set up for a branch's `train`."""

import os
import re
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import extract_model_from_parallel
from torch.utils.data import ConcatDataset

from lrsearch.core.errors import InputError
from lrsearch.execution.frameworks.loop import LoopSettings
from lrsearch.execution.frameworks.objects import FrameworkObjects
from lrsearch.training.data import length_of
from lrsearch.training.state import LoopBackup

_REPORTERS = re.compile(
    r"""transformers\.(integrations\..* | .*(Printer|Progress|JITCheckpoint)Callback)
    | trl\..*(Progress|LogCompletions|Weave)Callback
    | sentence_transformers\..*ModelCardCallback""",
    re.VERBOSE,
)
"""The libraries' own callbacks for logs, trackers, checkpoints and model cards."""
DATA = ("train_dataset", "eval_dataset", "processing_class", "data_collator")
_SHARED_STATES = (AcceleratorState, GradientState, PartialState)


class TrainerObjects(FrameworkObjects):
    """A Trainer, with its model, callbacks and data."""

    def __init__(self, loop_kind: Any, trainer: Any) -> None:
        self.loop_kind = loop_kind
        self.trainer, args, device = trainer, trainer.args, trainer.args.device
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        mixed = "bf16" if args.bf16 else "fp16" if args.fp16 else vars(args).get("mixed_precision")
        self.settings = LoopSettings(
            device,
            precision=mixed if mixed in ("bf16", "fp16") else "fp32",
            seed=args.seed,
            accumulate=args.gradient_accumulation_steps,
            clip_norm=args.max_grad_norm if (args.max_grad_norm or 0) > 0 else None,
        )
        self.can_score_a_part = trainer.compute_metrics is None
        in_collator = getattr(trainer.data_collator, "tokenizer", None)
        self.preprocessor = trainer.processing_class or in_collator

    def backup(self) -> LoopBackup:
        trainer = self.trainer
        shared = [kind._shared_state for kind in _SHARED_STATES]
        callbacks = trainer.callback_handler.callbacks
        roots = [trainer, trainer.model, *shared, *filter(_may_train, callbacks)]
        reporters = [each for each in callbacks if not _may_train(each)]
        return LoopBackup(roots, [*(getattr(trainer, name) for name in DATA), *reporters])

    def silence(self) -> None:
        trainer, handler, args = self.trainer, self.trainer.callback_handler, self.trainer.args
        handler.callbacks = list(filter(_may_train, handler.callbacks))
        handler.train_dataloader = handler.eval_dataloader = None
        vars(args).update(save_strategy="no", push_to_hub=False, hub_token=None, report_to=[])
        # Each loop makes its own accelerator, with all that is bound to one.
        self.release_model()
        trainer.accelerator = trainer.gather_function = args.distributed_state = None
        if isinstance(trainer.optimizer, AcceleratedOptimizer):
            trainer.optimizer = handler.optimizer = trainer.optimizer.optimizer
        if trainer._created_lr_scheduler:  # `train` makes a new one
            trainer.lr_scheduler = handler.lr_scheduler = None
        for name in ("_train_dataloader", "_eval_dataloaders"):
            vars(trainer).pop(name, None)

    def release_model(self) -> None:
        """A Trainer that has run leaves autocast around `forward`, and may leave NEFTune's hook."""
        if (model := self.trainer.model) is not None:
            extract_model_from_parallel(model, keep_fp32_wrapper=False)
            vars(model).pop("_is_accelerate_prepared", None)
        if handle := vars(self.trainer).pop("neftune_hook_handle", None):
            handle.remove()

    def set_up(self, settings: LoopSettings, scratch: Path, is_new: bool) -> None:
        """Make the Trainer ready to train under these settings, and to write only to `scratch`."""
        trainer, args = self.trainer, self.trainer.args
        self.silence()
        self._apply(settings)
        vars(args).update(output_dir=str(scratch), logging_dir=str(scratch))
        vars(args).update(auto_find_batch_size=False, ignore_data_skip=False)
        args.eval_on_start &= is_new
        if trainer.model_init:  # `train` would call it, and so drop the weights that are loaded
            trainer.model = trainer.model_wrapped = trainer.call_model_init()
            trainer.model_init = trainer.optimizer = trainer.lr_scheduler = None
        if settings.all_data:
            trainer.train_dataset = _with_evaluation_rows(trainer)
        self._make_accelerator(settings.device)

    def _apply(self, settings: LoopSettings) -> None:
        args, own = self.trainer.args, self.settings
        if args.data_seed is not None:  # another seed gives another order too
            args.data_seed += abs(settings.seed - own.seed)
        args.seed, args.max_grad_norm = settings.seed, settings.clip_norm or 0.0
        args.gradient_accumulation_steps = settings.accumulate
        args.bf16, args.fp16 = settings.precision == "bf16", settings.precision == "fp16"
        args.mixed_precision = settings.precision.replace("fp32", "no")
        if settings.compile and not args.torch_compile:
            args.torch_compile, args.torch_compile_backend = True, "inductor"
        if clock := settings.clock:
            args.max_steps = settings.updates_in(clock.total, clock.steps_per_epoch)

    def _make_accelerator(self, device: torch.device) -> None:
        """accelerate keeps the device and the precision in global state, which is set anew."""
        trainer, args = self.trainer, self.trainer.args
        for kind in _SHARED_STATES:
            kind._shared_state.clear()
        args.distributed_state = PartialState(cpu=device.type == "cpu")
        PartialState._shared_state["device"] = vars(args)["_setup_devices"] = device
        if device != self.settings.device:
            args._n_gpu = min(1, args.n_gpu)
        with patch.dict(os.environ, ACCELERATE_MIXED_PRECISION=args.mixed_precision):
            trainer.create_accelerator_and_postprocess()
        trainer.accelerator.free_memory = lambda *_: None  # a new one has none, and it is slow


def _with_evaluation_rows(trainer: Any) -> Any:
    """The training and evaluation rows as one data set, for a replay on all the data."""
    train, valid = trainer.train_dataset, trainer.eval_dataset
    parts = [train, *(valid.values() if isinstance(valid, dict) else [valid])]
    if isinstance(train, dict) or not all(map(length_of, parts)):
        raise InputError(
            "all_data needs one training set and evaluation sets, all of known length. Join them "
            "yourself, and give replay a task that trains on the result."
        )
    if hasattr(train, "column_names"):  # the Trainer drops unused columns only from this kind
        from datasets import concatenate_datasets

        return concatenate_datasets(parts)
    return ConcatDataset(parts)


def _may_train(callback: Any) -> bool:
    names = (f"{kind.__module__}.{kind.__name__}" for kind in type(callback).__mro__)
    return not any(map(_REPORTERS.fullmatch, names))
