"""`Trainer.fit`, paused between the steps of its own loops.

Lightning has no public hook for that, so a few methods of those loops are wrapped. A fit goes on
from a snapshot once its start hooks have run, since those may change the module's layers.
"""

import math
import signal
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from lrsearch.adapters.lightning import logs
from lrsearch.adapters.lightning.evaluating import evaluate
from lrsearch.adapters.lightning.objects import HOST, LOGGERS, LightningObjects, nothing
from lrsearch.core.records import Scores
from lrsearch.core.seeds import derive_seed
from lrsearch.execution.frameworks import Evaluation, FrameworkLoop, LoopSettings
from lrsearch.execution.frameworks.loop import set_random_state
from lrsearch.training.data import passes_over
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
        self.clips_by_value = not settings.clip_norm  # a Trainer clips in only one way
        self._length = settings.pass_length or 0  # the run's steps are counted by it
        self._loaders: list[_ResumableLoader] = []
        self._sums: dict[str, Any] = {}
        self._epoch_scores: Scores = {}

    def configure(self, scratch: Path, step: int, place: Mapping[str, Any] | None) -> None:
        self.all_callbacks = list(self._trainer.callbacks)
        self._wanted = self._place_at(step, place or {}, self._length, self._length)
        self._objects.set_up(self.settings, scratch, is_new=not step)
        self._take_over()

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
        _around(fit, "on_run_end", after=lambda: self._pause_before(math.inf))
        _around(epoch, "advance", before=self._before_batch)
        _around(trainer._logger_connector, "on_epoch_end", before=self._note_epoch_scores)
        logs.listen(epoch._results, self._heard)

    def _add_listener(self) -> None:
        trainer = self._trainer
        self.all_callbacks += trainer.callbacks
        self._callbacks = list(filter(self._objects.may_train, trainer.callbacks))
        listener = self._objects.package.callbacks.LambdaCallback(
            on_train_batch_start=self._on_batch_start, on_train_batch_end=self._on_batch_end
        )
        trainer.callbacks = [listener, *self._callbacks]

    def _wrap_loaders(self) -> None:
        """`trainer.train_dataloader` stays the user's own."""
        combined = self._trainer.fit_loop._combined_loader
        self._close_loaders()
        self._loaders = [_ResumableLoader(self, *pair) for pair in enumerate(combined.flattened)]
        combined._flattened = list(self._loaders)

    def _close_loaders(self) -> None:
        for loader in self._loaders:
            loader.passes.close()

    def run(self) -> None:
        self.cleanup.callback(self._close_loaders)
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
        self._pause_before(0)

    def saved_place(self) -> dict[str, Any]:
        trainer, epoch = self._trainer, self._trainer.fit_loop.epoch_loop
        return self.place | {
            "updates": trainer.global_step,
            "batches": epoch.batch_progress.total.ready,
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
        place = copied(self._wanted, str(self.settings.device))
        self.place.update({key: place[key] for key in self.place})
        number, batch = place["pass"], place["batch"]
        for tracker in (fit.epoch_progress.total, fit.epoch_progress.current):
            _count(tracker, number)
            tracker.ready = tracker.started = number + is_in_pass
        _count(epoch.batch_progress.current, batch)
        _count(epoch.automatic_optimization.optim_progress.optimizer.step.total, place["updates"])
        epoch._batches_that_stepped = place["updates"]
        if place.get("accumulate") == self.settings.accumulate:
            _count(epoch.batch_progress.total, place["batches"])
            trainer.accumulate_grad_batches = place["accumulates_now"]
        else:
            _count(epoch.batch_progress.total, number * self._length + batch)
        if place.get("scaler"):
            trainer.precision_plugin.load_state_dict(place["scaler"])
        trainer.should_stop = place.get("should_stop", False) and not fit._can_stop_early
        trainer._logger_connector._callback_metrics = place.get("metrics", {})
        self._sums, self._epoch_scores = place.get("sums", {}), place.get("epoch_scores", {})
        if is_in_pass:
            self._enter_data_at(batch)
        self.step = self._step_at(batch)
        self.next_step = self._end_of_group()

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
        self._pause_before_pass(self._end_of_group())
        self._epoch_scores = {}

    def _before_batch(self) -> None:
        self.place["is_in_pass"] = True
        if self.place["batch"] % self._trainer.accumulate_grad_batches == 0:
            self.step = self._step_at(self.place["batch"])
            self._pause_before(self._end_of_group())

    def _on_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        step, self.place["batch"] = self._step_at(index), index + 1
        seed_globals(derive_seed(self.settings.seed, "model", step), self.settings.device)
        self._batch_started(batch, step)

    def _on_batch_end(self, trainer: Any, module: Any, output: Any, batch: Any, index: int) -> None:
        loss = output.get("loss") if isinstance(output, Mapping) else None
        loss = loss if loss is None else loss * trainer.accumulate_grad_batches
        self._batch_ended(loss, sample_count(batch))

    def _heard(self, key: str, metric: Any, value: Any, batch_size: int) -> None:
        vars(metric).update(self._sums.pop(key, {}))
        if metric.is_tensor and (name := logs.score_name(metric.meta.name, "train")) != "loss":
            self.row.add(name, value, batch_size)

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

    def evaluate(self, evaluation: Evaluation) -> None:
        evaluate(self._objects, evaluation)

    @property
    def optimizer(self) -> Optimizer:
        return self._trainer.optimizers[0]

    def use_optimizer(self, optimizer: Optimizer) -> None:
        self._trainer.optimizers = [optimizer]

    def schedulers(self) -> list[Any]:
        return [config.scheduler for config in self._trainer.lr_scheduler_configs]

    def holders(self) -> dict[str, Any]:
        own = {f"callback {n} of the trainer": each for n, each in enumerate(self._callbacks)}
        own |= {f"scheduler {n}": each for n, each in enumerate(self.schedulers())}
        data = self._objects.prepared
        return own | ({} if data is None else {"datamodule": data})

    def saves_itself(self, holder: Any) -> bool:
        if holder is self._objects.prepared:
            return True  # its attributes are data
        is_callback = isinstance(holder, self._objects.package.Callback)
        return is_callback and self._objects.defines(holder, "state_dict")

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
        if not isinstance(valid, combined := self._objects.package.utilities.CombinedLoader):
            valid = combined(valid, "sequential")
        return (item[0] for item in trainer.fit_loop._combined_loader), valid.flattened


class _ResumableLoader:
    """One of the loaders that Lightning combines, with the same batches wherever it is entered.

    Attributes:
        start: The batch at which its next pass is entered.
    """

    def __init__(self, loop: FitLoop, index: int, loader: Any) -> None:
        self._loop, self._index, self._loader = loop, index, loader
        self.passes, self.start = passes_over(loader, "train_loader", loop.settings.device), 0

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        place, start, self.start = self._loop.place, self.start, 0
        seed = derive_seed(self._loop.settings.seed, "data", place["pass"])
        # A shorter loader starts again within the pass, in another order.
        if self._index or place["batch"] != start:
            seed = derive_seed(seed, self._index, place["batch"] - start)
        yield from self.passes(seed, place["pass"], start)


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
