"""Throwaway copies of a Trainer, so that its own methods can run on any branch's model."""

import copy
from types import MethodType
from typing import Any, Self

import torch
from accelerate.utils import DistributedType, extract_model_from_parallel
from torch import Tensor, nn
from transformers import Trainer, TrainerControl, TrainerState
from transformers.trainer_utils import TrainerMemoryTracker

OF_ONE_RUN = (
    *("model", "model_wrapped", "optimizer", "lr_scheduler", "accelerator", "gather_function"),
    *("callback_handler", "state", "control", "_memory_tracker", "_eval_dataloaders", "_tr_loss"),
    *("model_init", "_trial", "neftune_hook_handle"),
)
"""What belongs to the caller's own training. Each copy has its own, or none."""
_ARGUMENTS: dict[str, Any] = {
    "hub_token": None,  # copies are sent to workers
    "push_to_hub": False,
    "debug": [],
    "auto_find_batch_size": False,
    "use_liger_kernel": False,
    "torch_empty_cache_steps": None,
    "dataloader_pin_memory": False,  # lrsearch pins batches itself
    "dataloader_in_order": True,
    "distributed_state": None,  # it is global, and the next TrainingArguments would reset it
}


class LocalAccelerator:
    """Takes the place of accelerate's, which is bound to one device and to global state.

    Attributes:
        loss: What `backward` was given. lrsearch scales it and runs the backward pass.
        prepared: The loaders that `prepare` was given.
    """

    distributed_type, parallelism_config = DistributedType.NO, None
    num_processes, process_index = 1, 0
    is_main_process = is_local_main_process = True
    loss: Tensor

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.prepared: list[Any] = []

    def backward(self, loss: Tensor, **_: Any) -> None:
        self.loss = loss

    def prepare(self, loader: Any) -> Any:
        self.prepared.append(loader)
        return loader

    def unwrap_model(self, model: nn.Module, **options: Any) -> nn.Module:
        return extract_model_from_parallel(model, **options)

    def gather(self, value: Any, *_: Any, **__: Any) -> Any:
        return value

    gather_for_metrics = pad_across_processes = reduce = gather


class TrainerTemplate:
    """A Trainer without its model, optimizer and callbacks. All branches share it."""

    def __init__(self, trainer: Trainer) -> None:
        self._kind = type(trainer)
        own = {name: value for name, value in vars(trainer).items() if name not in OF_ONE_RUN}
        self._methods = {
            name: value.__func__
            for name, value in own.items()
            if isinstance(value, MethodType) and value.__self__ is trainer
        }
        self._attributes = {
            name: value
            for name, value in own.items()
            if name not in self._methods and not isinstance(value, nn.Module)
        }
        self.args: Any = copy.copy(trainer.args)
        vars(self.args).update(_ARGUMENTS)
        # Under DataParallel, a batch is that of all GPUs together. Here one device takes it whole.
        self.args.per_device_train_batch_size = trainer.args.train_batch_size
        self.args.per_device_eval_batch_size = trainer.args.eval_batch_size
        vars(self.args)["_n_gpu"] = min(1, trainer.args.n_gpu)
        self._handler = copy.copy(trainer.callback_handler)
        vars(self._handler).update(dict.fromkeys(vars(self._handler)), callbacks=[])

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def make(self, model: Any = None, **attributes: Any) -> Any:
        """A Trainer of the user's class, on the model's device. It logs and saves nothing."""
        device = torch.device("cpu") if model is None else next(model.parameters()).device
        trainer, args = object.__new__(self._kind), copy.copy(self.args)
        vars(args)["_setup_devices"] = device  # the cached answer of `args.device`
        vars(trainer).update(
            self._attributes,
            **{name: MethodType(function, trainer) for name, function in self._methods.items()},
            args=args,
            model=model,
            model_wrapped=model,
            model_init=None,
            optimizer=None,
            lr_scheduler=None,
            accelerator=LocalAccelerator(device),
            callback_handler=self._handler,
            state=TrainerState(),
            control=TrainerControl(),
            _memory_tracker=TrainerMemoryTracker(skip_memory_metrics=True),
        )
        vars(trainer).update(attributes)
        return trainer
