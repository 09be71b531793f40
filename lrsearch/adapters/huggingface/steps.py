"""A branch's training and evaluation steps, which are the Trainer's own."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from accelerate.utils import convert_to_fp32
from torch import Tensor, nn
from transformers import EvalPrediction, Seq2SeqTrainer, Trainer

from lrsearch.adapters.huggingface.loaders import EvalBatch, GroupMember, next_group
from lrsearch.adapters.huggingface.template import OF_ONE_RUN, TrainerTemplate
from lrsearch.adapters.whose_code import holds_state
from lrsearch.core.errors import InputError
from lrsearch.training.nested import sample_count, to_host

_SHARED = (
    *("args", "train_dataset", "eval_dataset", "data_collator", "processing_class"),
    "compute_metrics",
)
_HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}


class TrainerSteps(nn.Module):
    """What one branch's Trainer remembers, such as a subclass's teacher, weights or counters.

    As the task's loss, this module is copied for each branch, moved to its device and saved in its
    snapshots.
    """

    def __init__(self, trainer: Trainer, template: TrainerTemplate, precision: str) -> None:
        super().__init__()
        self.template, self.precision = template, precision
        self.updates, self.total_updates, self.updates_per_pass = 0, 0, 1
        self.attributes, self.names = nn.Module(), list[str]()
        for name, value in vars(trainer).items():
            if name in _SHARED + OF_ONE_RUN or getattr(value, "__self__", None) is trainer:
                continue
            # Numbers are kept once a step sets them. A function may name the model.
            if (
                isinstance(value, Tensor | list | dict | set)
                or holds_state(value)
                or callable(value)
            ):
                if type(value) is Tensor:  # as a buffer, it moves to the branch's device
                    self.attributes.register_buffer(name, None, persistent=False)
                self._keep(name, value)

    def own_attributes(self) -> dict[str, Any]:
        return {name: getattr(self.attributes, name) for name in self.names}

    def train_step(self, model: nn.Module, batch: Any) -> Mapping[str, Any]:
        with self._trainer_of(model) as trainer, _embedding_noise(trainer):
            if not isinstance(batch, GroupMember):
                [batch] = next_group(trainer, iter([batch]), 1)
            if batch.inputs is None:
                return _nothing(trainer)
            trainer.current_gradient_accumulation_steps = batch.size
            trainer.training_step(model, batch.inputs, batch.items)
            del trainer.current_gradient_accumulation_steps
        self.updates += batch.is_last
        # The Trainer adds a group's gradients up, and lrsearch takes their mean.
        return {"loss": trainer.accelerator.loss * batch.size, "weight": batch.weight}

    def eval_step(self, model: nn.Module, batch: Any) -> Mapping[str, Any]:
        if not isinstance(batch, EvalBatch):  # the training data is being scored
            inputs = batch.inputs if isinstance(batch, GroupMember) else batch
            batch = EvalBatch(inputs, "", sample_count(inputs))
        device, half = next(model.parameters()).device, _HALF.get(self.precision)
        with (
            torch.autocast(device.type, half) if half else nullcontext(),
            self._trainer_of(model) as trainer,
        ):
            return _nothing(trainer) if batch.inputs is None else _evaluated(trainer, batch)

    @contextmanager
    def _trainer_of(self, model: nn.Module) -> Iterator[Any]:
        """A Trainer for one step. The attributes that the step sets are kept for the next."""
        trainer = self.template.make(model, **self.own_attributes())
        state = trainer.state
        state.global_step, state.max_steps = self.updates, self.total_updates
        state.epoch = self.updates / self.updates_per_pass
        state.num_train_epochs = math.ceil(self.total_updates / self.updates_per_pass)
        if isinstance(trainer, Seq2SeqTrainer):  # `evaluate` would set these
            args = self.template.args
            vars(trainer)["_gen_kwargs"] = {
                "max_length": args.generation_max_length,
                "num_beams": args.generation_num_beams,
            }
        before = dict(vars(trainer))
        with ExitStack() as stack:
            if torch.is_autocast_enabled(trainer.args.device.type):  # as accelerate does
                stack.enter_context(model.register_forward_hook(_in_full_precision))
            yield trainer
        for name, value in vars(trainer).items():
            if name not in before or value is not before[name]:
                self._keep(name, value)

    def _keep(self, name: str, value: Any) -> None:
        if name not in self.names:
            self.names.append(name)
        setattr(self.attributes, name, value)


def _evaluated(trainer: Any, batch: EvalBatch) -> dict[str, Any]:
    args, inputs = trainer.args, batch.inputs
    has_metrics = trainer.compute_metrics is not None
    generates_in_vain = getattr(args, "predict_with_generate", False) and not has_metrics
    loss, logits, labels = trainer.prediction_step(
        trainer.model, inputs, args.prediction_loss_only or generates_in_vain, ignore_keys=None
    )
    if loss is None and labels is None:
        raise InputError(
            "The Trainer finds no labels in its evaluation data, so nothing can be scored. It "
            f"looks for {trainer.label_names}; TrainingArguments(label_names=[...]) names others."
        )
    output: dict[str, Any] = {"weight": batch.weight}
    if loss is not None:  # that of a batch without labels is NaN, and is left out
        output = {"loss": loss, "weight": batch.weight * ~loss.isnan()}
        output |= {f"{batch.name}_loss": loss} if batch.name else {}
    if logits is None or labels is None:
        return output
    if not has_metrics:  # lrsearch's named metrics would not know which labels a model shifts
        has_one_label = isinstance(labels, Tensor) and labels.dim() == 1
        return output | ({"predictions": logits, "targets": labels} if has_one_label else {})
    if trainer.preprocess_logits_for_metrics is not None:
        logits = trainer.preprocess_logits_for_metrics(logits, labels)
    extras = {}
    if "inputs" in args.include_for_metrics:
        main = getattr(trainer.model, "main_input_name", "input_ids")
        extras["inputs"] = inputs if args.batch_eval_metrics else inputs[main]
    if "loss" in args.include_for_metrics and loss is not None:
        extras["losses"] = loss.repeat(batch.weight)
    predicted = EvalPrediction(*to_host((logits, labels)), **to_host(extras))
    return output | {"predictions": [predicted], "targets": [batch.name]}


def _nothing(trainer: Any) -> dict[str, Any]:
    return {"loss": torch.zeros((), device=trainer.args.device, requires_grad=True), "weight": 0}


def _in_full_precision(module: nn.Module, inputs: Any, outputs: Any) -> Any:
    return convert_to_fp32(outputs)


@contextmanager
def _embedding_noise(trainer: Any) -> Iterator[None]:
    """NEFTune, for one step. A hook that stayed would be a part of the model that is returned."""
    with ExitStack() as stack:
        if (alpha := trainer.args.neftune_noise_alpha) is not None:
            embeddings = trainer.model.get_input_embeddings()
            stack.enter_context(embeddings.register_forward_hook(partial(_with_noise, alpha)))
        yield


def _with_noise(alpha: float, module: nn.Module, inputs: Any, vectors: Tensor) -> Tensor:
    size = alpha / math.sqrt(vectors.size(1) * vectors.size(2))
    return vectors + torch.empty_like(vectors).uniform_(-size, size)
