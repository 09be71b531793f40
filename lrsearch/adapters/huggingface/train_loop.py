"""`Trainer.train`, paused by a callback and by its own `get_batch_samples`.

It goes on from a snapshot through `resume_from_checkpoint`, with a checkpoint that holds only the
step. The weights and all other state are loaded once the Trainer's start hooks have run.
"""

import math
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from accelerate import skip_first_batches
from torch.optim import Optimizer
from transformers import TrainerCallback, TrainerState

from lrsearch.adapters.huggingface.evaluating import evaluate, evaluation_loaders
from lrsearch.adapters.huggingface.objects import DATA, TrainerObjects
from lrsearch.execution.frameworks import Evaluation, FrameworkLoop, LoopSettings
from lrsearch.execution.frameworks.loop import random_state, set_random_state
from lrsearch.training.data import length_of

_HOLDERS = ("args", "state", "control", "lr_scheduler")
_FIXTURES = (
    *DATA,
    "model_wrapped",
    "accelerator",
    "callback_handler",
    "optimizer",
    "_memory_tracker",
)
_NOT_SCORES = ("loss", "epoch", "learning_rate", "num_tokens", "num_input_tokens_seen")


class TrainerLoop(FrameworkLoop):
    """A "group" is the batches of one update.

    `place` also has the random states under which the pass and its last group were drawn, and the
    batch at which that group starts.
    """

    loggers = ("transformers", "accelerate", "trl", "sentence_transformers")

    def __init__(self, objects: TrainerObjects, settings: LoopSettings) -> None:
        super().__init__(settings)
        self._objects, self._trainer = objects, objects.trainer
        self._batches: Iterator[Any] | None = None
        self._callbacks: list[Any] = []

    def configure(self, scratch: Path, step: int, place: Mapping[str, Any] | None) -> None:
        trainer, device = self._trainer, self.settings.device
        self._objects.set_up(self.settings, scratch, is_new=not step)
        self.model = trainer.model
        if next(self.model.parameters()).device != device and not trainer.is_model_parallel:
            self.model.to(device)  # a Trainer does that when it is made, for its own device
            self.loss.to(device)
        self._take_over()
        self._resume = {} if place is None else self._write_checkpoint(scratch, step, place)

    def _take_over(self) -> None:
        trainer, handler = self._trainer, self._trainer.callback_handler
        self._get_batch_samples = trainer.get_batch_samples
        self._training_step = trainer.training_step
        trainer.get_batch_samples, trainer.training_step = self._next_group, self._train_batch
        for name in ("_load_from_checkpoint", "_save_checkpoint", "push_to_hub"):
            setattr(trainer, name, lambda *_, **__: None)
        handler.on_save = lambda args, state, control: control
        first = _Events(on_train_begin=self._forget_the_step, on_epoch_begin=self._before_pass)
        last = _Events(
            on_train_begin=lambda: self._pause_before(0),
            on_step_end=self._note_step,
            on_train_end=self._after_the_end,
        )
        vars(last)["on_log"] = self._note_logs
        self._callbacks, handler.callbacks = handler.callbacks, [first, *handler.callbacks, last]

    def _write_checkpoint(self, scratch: Path, step: int, saved: Mapping[str, Any]) -> Any:
        """Returns the arguments of `train`, which finds its pass and batch from the updates."""
        size, length = self.settings.accumulate, length_of(self._trainer.get_train_dataloader())
        self._wanted = place = self._place_at(step, saved, length or 0, self._per_epoch)
        self.place = dict(place)
        updates = place["pass"] * math.ceil((length or 0) / size) + place["batch"] // size
        (folder := scratch / "resumed").mkdir()
        state = TrainerState(global_step=updates, train_batch_size=self._trainer._train_batch_size)
        state.save_to_json(str(folder / "trainer_state.json"))
        return {"resume_from_checkpoint": str(folder)}

    def run(self) -> None:
        self._trainer.train(**self._resume)

    def saved_place(self) -> dict[str, Any]:
        scaler = self._trainer.accelerator.scaler
        updates = self._trainer.state.global_step
        return self.place | {"updates": updates, "scaler": scaler and scaler.state_dict()}

    def seek(self) -> None:
        trainer, self.place, self._batches = self._trainer, dict(self._wanted), None
        trainer.control.should_training_stop = False
        trainer.state.global_step = updates = self.place["updates"]
        if trainer.accelerator.scaler and self.place.get("scaler"):
            trainer.accelerator.scaler.load_state_dict(self.place["scaler"])
        self.step, self.next_step = self._step_after(updates), self._step_after(updates + 1)

    @property
    def _per_epoch(self) -> int:
        return self.settings.clock.steps_per_epoch if self.settings.clock else 1

    def _step_after(self, updates: int) -> int:
        """The run counts batches. The last step of an epoch may have fewer than the others."""
        epoch, within = divmod(updates, math.ceil(self._per_epoch / self.settings.accumulate))
        return epoch * self._per_epoch + within * self.settings.accumulate

    def _forget_the_step(self) -> None:
        """So that the start hooks do what they did at the start of the run."""
        trainer = self._trainer
        trainer.state.global_step = 0
        trainer._globalstep_last_logged = trainer._initial_global_step = 0
        trainer.state.compute_steps(trainer.args, trainer.state.max_steps)

    def _note_step(self) -> None:
        self.step = self._step_after(self._trainer.state.global_step)

    def _before_pass(self) -> None:
        if self._batches is not None:
            self._end_pass()
        self._pause_before_pass(self._step_after(self._trainer.state.global_step + 1))

    def _end_pass(self) -> None:
        self.place = {"pass": self.place["pass"] + 1, "batch": 0, "is_in_pass": False}
        self._batches = None

    def _after_the_end(self) -> None:
        if self.place["batch"] == self.pass_length():
            self._end_pass()
        self._pause_before(math.inf)

    def _next_group(self, batches: Iterator[Any], *more: Any) -> Any:
        self.place["is_in_pass"] = True
        self._pause_before(self._step_after(self._trainer.state.global_step + 1))
        place, state = self.place, random_state(self.settings.device)
        if self._batches is None:
            # A resumed Trainer counts the passes over a stream from 0.
            getattr(self._loader, "set_epoch", lambda _: None)(place["pass"])
            self._batches = self._rewound(state) if place["batch"] else batches
        group, items = self._get_batch_samples(self._batches, *more)
        place.setdefault("pass_randomness", state)
        place.update(group_start=place["batch"], group_randomness=state)
        place["batch"] += len(group)
        self._group_size, self._taken = len(group), 0
        return group, items

    def _rewound(self, now: Mapping[str, Any]) -> Iterator[Any]:
        """The rest of the open pass.

        accelerate loads one batch ahead. So the last group is drawn again, under the random numbers
        that it had, which gives a random collator the same ones as in an unbroken run.
        """
        place, device = self.place, self.settings.device
        start = min(place.get("group_start", math.inf), place["batch"])
        loader = skip_first_batches(self._loader, start - 1) if start > 1 else self._loader
        getattr(loader, "set_epoch", lambda _: None)(place["pass"])
        set_random_state(place.get("pass_randomness", now), device)
        batches = iter(loader)
        if start:
            next(batches, None)
            set_random_state(place.get("group_randomness", now), device)
        list(islice(batches, place["batch"] - start))
        set_random_state(now, device)
        return batches

    def _train_batch(self, model: Any, inputs: Any, *more: Any, **keywords: Any) -> Any:
        inputs = self._batch_started(inputs, self.step + self._taken)
        loss = self._training_step(model, inputs, *more, **keywords)
        self._taken += 1
        self._batch_ended(loss.detach() * self._group_size, 1 / self._group_size)
        return loss

    def _note_logs(self, *_: Any, logs: Mapping[str, Any], **__: Any) -> None:
        """What the Trainer logs beside its training loss, such as the rewards of DPO."""
        for name, value in logs.items() if "loss" in logs else ():
            if isinstance(value, int | float) and name not in _NOT_SCORES:
                self.row.add(name, value, 1)

    def evaluate(self, evaluation: Evaluation) -> None:
        evaluate(self._trainer, evaluation, self.settings.valid_steps)

    @property
    def _loader(self) -> Any:
        return self._trainer.callback_handler.train_dataloader

    @property
    def optimizer(self) -> Optimizer:
        return self._trainer.optimizer.optimizer

    def use_optimizer(self, optimizer: Optimizer) -> None:
        trainer = self._trainer
        prepared = trainer.accelerator.prepare(optimizer)
        trainer.optimizer = trainer.callback_handler.optimizer = prepared

    def schedulers(self) -> list[Any]:
        return [self._trainer.lr_scheduler]

    def holders(self) -> dict[str, Any]:
        trainer = self._trainer
        own = {name: getattr(trainer, name) for name in _HOLDERS}
        own |= {f"callback {n} of the trainer": each for n, each in enumerate(self._callbacks)}
        return {"trainer": trainer} | {name: each for name, each in own.items() if each is not None}

    def fixtures(self) -> dict[str, Any]:
        own = {f"trainer's {name}": getattr(self._trainer, name) for name in _FIXTURES}
        return {name: each for name, each in own.items() if each is not self.model}

    def pass_length(self) -> int | None:
        return length_of(self._loader)

    def loaders(self) -> tuple[Any, Any]:
        return self._loader, evaluation_loaders(self._trainer)


class _Events(TrainerCallback):
    """A callback made of functions without arguments."""

    def __init__(self, **hooks: Any) -> None:
        for event, hook in hooks.items():
            setattr(self, event, lambda *_, hook=hook, **__: hook())
