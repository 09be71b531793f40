"""`Trainer.fit`, paused between the steps of its own loops.

Lightning has no public hook for that, so a few methods of those loops are wrapped. A fit goes on
from a snapshot once its start hooks have run, since those may change the module's layers.
"""

import math
import signal
from collections.abc import Callable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from lrsearch.adapters.lightning import logs
from lrsearch.adapters.lightning.batches import ResumableLoader
from lrsearch.adapters.lightning.evaluating import evaluate
from lrsearch.adapters.lightning.library import (
    lightning_bases,
    may_train,
)
from lrsearch.adapters.lightning.logged_names import score_name
from lrsearch.adapters.lightning.objects import HOST, LOGGERS, LightningObjects, nothing
from lrsearch.core.records import Scores
from lrsearch.core.seeds import derive_seed
from lrsearch.execution.frameworks.paused_loop import (
    Evaluation,
    FrameworkLoop,
    LoopSettings,
    set_random_state,
)
from lrsearch.training.nested import copied, sample_count
from lrsearch.training.randomness import seed_globals

_LONGEST_STREAM = 50_000
"""A stream that has more batches is taken to have no end."""


class FitLoop(FrameworkLoop):
    """Each batch is loaded, and each step taken, under a seed of its own.

    Attributes:
        all_callbacks: With the module's own, and with those that are taken off.
    """

    loggers = LOGGERS

    def __init__(self, objects: LightningObjects, settings: LoopSettings) -> None:
        super().__init__(settings)
        self._objects, self._trainer, self.model = objects, objects.trainer, objects.module
        self.keeps_gradients = objects.defines(objects.module, "optimizer_zero_grad")
        self._loaders: list[ResumableLoader] = []
        self._sums: dict[str, Any] = {}
        self._log: logs.EvaluationLog | None = None

    def configure(self, scratch: Path, step: int, place: Mapping[str, Any] | None) -> None:
        trainer, objects = self._trainer, self._objects
        self.all_callbacks, self._start = list(trainer.callbacks), (step, place)
        objects.set_up(self.settings, scratch, is_new=not step)
        self._take_over()

    @property
    def _length(self) -> int:
        """That of a pass, by which the run's steps are counted. It is 0 for an endless one."""
        return self.settings.pass_length or 0

    def _take_over(self) -> None:
        trainer, fit = self._trainer, self._trainer.fit_loop
        epoch = fit.epoch_loop
        trainer._signal_connector.register_signal_handlers = nothing  # the search has its own
        trainer.strategy.teardown = nothing  # it would move the weights to the host
        _around(trainer._callback_connector, "_attach_model_callbacks", after=self._add_listener)
        _around(fit, "_load_combined_loader_states", after=self._wrap_loaders)
        _around(fit, "on_run_start", after=self._after_the_start)
        _around(fit, "on_advance_start", before=self._before_pass)
        _around(fit, "on_advance_end", after=self._end_pass)
        _around(fit, "on_run_end", after=lambda: self.pause_before(math.inf))
        _around(epoch, "advance", before=self._before_batch)
        _around(trainer._logger_connector, "on_epoch_end", before=self._note_epoch_scores)
        logs.listen(epoch._results, self._heard)

    def _add_listener(self) -> None:
        trainer = self._trainer
        self.all_callbacks += trainer.callbacks
        self._callbacks = list(filter(may_train, trainer.callbacks))
        hooks: dict[str, Any] = {
            "on_train_batch_start": self._batch_started,
            "on_train_batch_end": self._batch_ended,
        }
        for stage in ("validation", "test"):
            hooks[f"on_{stage}_batch_start"] = self._evaluation_batch_started
            hooks[f"on_{stage}_batch_end"] = self._evaluation_batch_ended
            hooks[f"on_{stage}_end"] = lambda *_: self._log.ended() if self._log else None
        listener = self._objects.package.callbacks.LambdaCallback(**hooks)
        trainer.callbacks = [listener, *self._callbacks]

    def _wrap_loaders(self) -> None:
        """`trainer.train_dataloader` stays the user's own."""
        combined, settings = self._trainer.fit_loop._combined_loader, self.settings
        self._close_loaders()
        self._loaders = [
            ResumableLoader(loader, index, settings.seed, settings.device, self.place)
            for index, loader in enumerate(combined.flattened)
        ]
        combined._flattened = list(self._loaders)

    def _close_loaders(self) -> None:
        for loader in self._loaders:
            loader.close()

    def run(self) -> None:
        self.cleanup.callback(self._close_loaders)
        self._epoch_scores: Scores = {}
        set_random_state(self._objects.randomness, HOST)
        handler = signal.getsignal(signal.SIGINT)
        try:
            self._trainer.fit(self.model, datamodule=self._objects.prepared)
        except SystemExit as end:  # that is how Lightning answers Ctrl-C
            if not isinstance(end.__context__, KeyboardInterrupt):
                raise
            signal.signal(signal.SIGINT, handler)
            raise end.__context__ from None

    def _after_the_start(self) -> None:
        seed_globals(self.settings.seed, self.settings.device)
        self.pause_before(0)

    def saved_place(self) -> dict[str, Any]:
        trainer, epoch = self._trainer, self._trainer.fit_loop.epoch_loop
        return self.place | {
            "updates": trainer.global_step,
            "batches": epoch.batch_progress.total.ready,
            "accumulate": self.settings.accumulate,
            "accumulates_now": trainer.accumulate_grad_batches,
            "scaler": trainer.precision_plugin.state_dict(),
            "should_stop": trainer.should_stop,
            "metrics": dict(trainer._logger_connector._callback_metrics),
            "sums": self._sums | logs.epoch_sums(epoch._results),
            "epoch_scores": self._epoch_scores,
        }

    def seek(self) -> None:
        trainer, fit = self._trainer, self._trainer.fit_loop
        epoch, is_in_pass = fit.epoch_loop, self.place["is_in_pass"]
        place = copied(self._place_at(*self._start), str(self.settings.device))
        self.place.update({key: place[key] for key in self.place})
        number, batch = place["pass"], place["batch"]
        for tracker in (fit.epoch_progress.total, fit.epoch_progress.current):
            _count(tracker, number)
            tracker.ready = tracker.started = number + is_in_pass
        _count(epoch.batch_progress.total, place["batches"])
        _count(epoch.batch_progress.current, batch)
        _count(epoch.automatic_optimization.optim_progress.optimizer.step.total, place["updates"])
        epoch._batches_that_stepped = place["updates"]
        trainer.accumulate_grad_batches = place["accumulates_now"]
        if place["scaler"]:
            trainer.precision_plugin.load_state_dict(place["scaler"])
        trainer.should_stop = place["should_stop"] and not fit._can_stop_early
        trainer._logger_connector._callback_metrics = place["metrics"]
        self._sums, self._epoch_scores = place["sums"], place["epoch_scores"]
        if is_in_pass:
            self._enter_data_at(batch)
        self.step = self._step_at(batch)
        self.next_step = self._end_of_group()

    def _place_at(self, step: int, saved: Mapping[str, Any] | None) -> dict[str, Any]:
        empty = {"should_stop": False, "scaler": {}, "metrics": {}, "sums": {}, "epoch_scores": {}}
        place, length, size = {**empty, **(saved or {})}, self._length, self.settings.accumulate
        if place.get("accumulate") == size:
            return place
        number, batch = divmod(step, length) if length else (0, step)
        batch -= batch % size
        return place | {
            "pass": number,
            "batch": batch,
            "is_in_pass": bool(batch),
            "updates": number * math.ceil(length / size) + batch // size,
            "batches": number * length + batch,
            "accumulates_now": size,
        }

    def _enter_data_at(self, batch: int) -> None:
        """Several loaders may each start again within the pass, so their batches are loaded."""
        fetcher, is_single = self._trainer.fit_loop._data_fetcher, len(self._loaders) == 1
        self._loaders[0].start = batch * is_single
        self.place["batch"] = batch * is_single
        with self.entered():
            iter(fetcher)
            fetcher.fetched += self.place["batch"]
            while self.place["batch"] < batch:
                next(fetcher)
                self.place["batch"] += 1

    def _step_at(self, batch: int) -> int:
        """A pass that is longer or shorter than the first counts for as many steps."""
        if not self._length:
            taken = self._trainer.fit_loop.epoch_loop.batch_progress.total.ready
            return taken + batch - self.place["batch"]
        return self.place["pass"] * self._length + min(batch, self._length)

    def _end_of_group(self) -> int:
        return self._step_at(self.place["batch"] + self._trainer.accumulate_grad_batches)

    def _before_pass(self) -> None:
        if not self.is_entering:
            self.pause_before(self._end_of_group())
        self._epoch_scores = {}

    def _before_batch(self) -> None:
        self.place["is_in_pass"] = True
        if self.place["batch"] % self._trainer.accumulate_grad_batches == 0:
            self.step = self._step_at(self.place["batch"])
            self.pause_before(self._end_of_group())

    def _batch_started(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        step, self.place["batch"] = self._step_at(index), index + 1
        seed_globals(derive_seed(self.settings.seed, "model", step), self.settings.device)
        self.listener.batch_started(batch, step)

    def _batch_ended(self, trainer: Any, module: Any, output: Any, batch: Any, index: int) -> None:
        loss = output.get("loss") if isinstance(output, Mapping) else None
        loss = loss if loss is None else loss * trainer.accumulate_grad_batches
        self.listener.batch_ended(loss, sample_count(batch))

    def _heard(self, key: str, metric: Any, value: Any, batch_size: int) -> None:
        vars(metric).update(self._sums.pop(key, {}))
        if metric.is_tensor and (name := score_name(metric.meta.name, "train")) != "loss":
            self.listener.logged(name, value, batch_size)

    def _note_epoch_scores(self) -> None:
        self._epoch_scores = self._reduced()

    def _reduced(self) -> Scores:
        results = self._trainer.fit_loop.epoch_loop._results
        scores = logs.as_scores(logs.epoch_values(results), "train")
        return {name: v for name, v in scores.items() if name != "loss" and math.isfinite(v)}

    def epoch_scores(self) -> Scores:
        return self._epoch_scores or self._reduced()

    def _end_pass(self) -> None:
        trainer = self._trainer
        # After `max_steps`, a longer run would go on within this pass.
        is_whole = self.place["batch"] >= (self._length or math.inf)
        if is_whole or trainer.global_step != trainer.max_steps:
            self.place.update({"pass": self.place["pass"] + 1, "batch": 0, "is_in_pass": False})
        self.step, self._sums = self._step_at(self.place["batch"]), {}

    def before_step(self) -> None:
        if self.settings.clip_norm and (limit := self.settings.clip_value):  # a Trainer has one
            torch.nn.utils.clip_grad_value_(self.model.parameters(), limit)

    def evaluate(self, evaluation: Evaluation) -> None:
        self._log = logs.EvaluationLog(evaluation)
        try:
            evaluate(self._objects, self._log)
        finally:
            self._log = None

    def _evaluation_batch_started(self, trainer: Any, module: Any, batch: Any, *_: Any) -> None:
        if self._log:
            self._log.evaluation.before_batch(batch)

    def _evaluation_batch_ended(
        self, trainer: Any, module: Any, output: Any, batch: Any, index: int, loader: int = 0
    ) -> None:
        if self._log:
            self._log.batch_ended(output, sample_count(batch), loader)

    @property
    def optimizer(self) -> Optimizer:
        return self._trainer.optimizers[0]

    def use_optimizer(self, optimizer: Optimizer) -> None:
        self._trainer.optimizers = [optimizer]

    def schedulers(self) -> list[Any]:
        return [config.scheduler for config in self._trainer.lr_scheduler_configs]

    def holders(self) -> dict[str, Any]:
        own = {f"trainer's callback {n}": each for n, each in enumerate(self._callbacks)}
        own |= {f"scheduler {n}": each for n, each in enumerate(self.schedulers())}
        data = self._objects.prepared
        return own | ({} if data is None else {"datamodule": data})

    def saves_itself(self, holder: Any) -> bool:
        if holder is self._objects.prepared:
            return True  # its attributes are data
        return "Callback" in lightning_bases(holder) and self._objects.defines(holder, "state_dict")

    def fixtures(self) -> dict[str, Any]:
        objects = self._objects
        given = {f"{split} loader": each for split, each in objects.given.items()}
        return given | {"trainer": self._trainer}

    def pass_length(self) -> int | None:
        trainer, objects = self._trainer, self._objects
        if math.isfinite(trainer.num_training_batches):
            return trainer.num_training_batches
        if objects.stream_length < 0:
            most = objects.own_limits[1] * self.settings.accumulate
            most = most if most > 0 else _LONGEST_STREAM
            with self.entered():
                count = sum(1 for _ in islice(trainer.fit_loop._combined_loader, most + 1))
            objects.stream_length = count if count <= most else 0
        return objects.stream_length or None

    def loaders(self) -> tuple[Any, list[Any]]:
        trainer = self._trainer
        valid = trainer.validate_loop._data_source.dataloader()
        if "CombinedLoader" not in lightning_bases(valid):
            valid = self._objects.package.utilities.CombinedLoader(valid, "sequential")
        return (item[0] for item in trainer.fit_loop._combined_loader), valid.flattened


def _around(
    owner: Any, name: str, before: Callable[[], Any] = nothing, after: Callable[[], Any] = nothing
) -> None:
    """Have this one object call functions before and after a method."""
    method = getattr(owner, name)

    def wrapped(*arguments: Any) -> None:
        before()
        method(*arguments)
        after()

    setattr(owner, name, wrapped)


def _count(tracker: Any, count: int) -> None:
    """Set all of the counters of one of Lightning's progress trackers."""
    vars(tracker).update(dict.fromkeys(vars(tracker), count))
