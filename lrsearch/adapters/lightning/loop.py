"""`Trainer.fit`, paused between the steps of its own loops.

Lightning has no public hook for that, so a few methods of those loops are wrapped. A fit goes on
from a snapshot once its start hooks have run, since those may change the module's layers.
"""

import importlib
import math
import os
import signal
from collections.abc import Callable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from lrsearch.adapters.lightning import logs
from lrsearch.adapters.lightning.batches import ResumableLoader
from lrsearch.adapters.lightning.columns import score_name
from lrsearch.adapters.lightning.library import (
    METHODS,
    PRECISIONS,
    copy_of,
    lightning_bases,
    may_train,
)
from lrsearch.core.errors import InputError
from lrsearch.core.records import Scores
from lrsearch.core.seeds import derive_seed
from lrsearch.execution.frameworks.backup import Backup
from lrsearch.execution.frameworks.framework import Framework
from lrsearch.execution.frameworks.loop import (
    Evaluation,
    FrameworkLoop,
    LoopSettings,
    quiet_loggers,
    random_state,
    set_random_state,
)
from lrsearch.training.joining import joined
from lrsearch.training.nested import copied, sample_count
from lrsearch.training.randomness import seed_globals

_LOGGERS = (
    "lightning",
    "lightning.pytorch",
    "pytorch_lightning",
    "lightning_fabric",
    "lightning.fabric",
)
_LONGEST_STREAM = 50_000
"""A stream that has more batches is taken to have no end."""
_SILENT = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
_HOST = torch.device("cpu")


def _nothing(*_: Any, **__: Any) -> None:
    """For a step of Lightning that must not happen."""


class LightningObjects(Framework):
    """A module, its data and its Trainer.

    Attributes:
        prepared: A copy of the datamodule, which is set up by the first fit and then kept so.
        randomness: The global generators when the task was made, under which set-up hooks run.
        stream_length: The batches of a training loader without a length, once they are counted.
    """

    def __init__(
        self, module: Any, datamodule: Any, given: Mapping[str, Any], trainer: Any
    ) -> None:
        self.package_name = lightning_bases(module)["LightningModule"]
        self.module, self.datamodule, self.given = module, datamodule, given
        self.prepared, self.is_prepared = copy_of(datamodule), False
        self.randomness, self.stream_length = random_state(_HOST), -1
        self.has_device, self.has_logger = (
            trainer is not None,
            trainer is None or bool(trainer.loggers),
        )
        self.trainer = trainer = trainer or self.new_trainer(accelerator="cpu", log_every_n_steps=1)
        self.is_seeded = (seed := os.environ.get("PL_GLOBAL_SEED", "")).isdigit()  # seed_everything
        limit = trainer.gradient_clip_val or None
        by_value = trainer.gradient_clip_algorithm == "value"
        self.settings = LoopSettings(
            trainer.strategy.root_device,
            precision=next((k for k, v in PRECISIONS.items() if v == trainer.precision), "fp32"),
            seed=int(seed) if self.is_seeded else 0,
            accumulate=trainer.accumulate_grad_batches,
            clip_norm=None if by_value else limit,
            clip_value=limit if by_value else None,
        )

    @property
    def package(self) -> Any:
        return importlib.import_module(self.package_name)

    def new_trainer(self, **arguments: Any) -> Any:
        with quiet_loggers(_LOGGERS):
            return self.package.Trainer(**dict.fromkeys(_SILENT, False), **arguments)

    def defines(self, holder: Any, hook: str) -> bool:
        """Whether a module or datamodule has its own version of one of Lightning's methods."""
        return self.package.utilities.model_helpers.is_overridden(hook, holder)

    def backup(self) -> Backup:
        callbacks = self.trainer.callbacks
        combined = [
            each for each in self.given.values() if "CombinedLoader" in lightning_bases(each)
        ]
        roots = [self.module, self.trainer, *filter(may_train, callbacks), *combined]
        reporters = [*self.trainer.loggers, *(each for each in callbacks if not may_train(each))]
        data = [each for each in self.given.values() if each not in combined]
        if self.is_prepared:
            roots.append(self.prepared)
        return Backup(roots, [*data, *reporters, self.datamodule])

    def silence(self) -> None:
        trainer = self.trainer
        trainer.callbacks, trainer.loggers = list(filter(may_train, trainer.callbacks)), []
        trainer.profiler = self.package.profilers.PassThroughProfiler()
        self.release_module()

    def release_module(self) -> None:
        for module in self.module.modules():
            if "_trainer" in vars(module):
                vars(module)["_trainer"] = None

    def loop(self, settings: LoopSettings) -> "FitLoop":
        return FitLoop(self, settings)


class FitLoop(FrameworkLoop):
    """Each batch is loaded, and each step taken, under a seed of its own.

    Attributes:
        all_callbacks: With the module's own, and with those that are taken off.
        own_limits: The Trainer's `max_epochs` and `max_steps`, each below 1 if it has none.
    """

    loggers = _LOGGERS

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
        self.own_limits = trainer.max_epochs or 0, trainer.max_steps
        objects.silence()
        if objects.has_logger:
            folders = {"save_dir": str(scratch), "log_dir": str(scratch)}
            trainer.loggers = [
                type("Logger", (objects.package.loggers.logger.DummyLogger,), folders)()
            ]
        trainer._default_root_dir, trainer.save_checkpoint = str(scratch), _nothing
        if step:
            trainer.num_sanity_val_steps = 0
        self._apply_settings()
        self._renew_loops()
        self._attach_data()
        self._take_over()

    def _apply_settings(self) -> None:
        trainer, settings, own = self._trainer, self.settings, self._objects.settings
        if (settings.device, settings.precision) != (own.device, own.precision):
            kind, index = settings.device.type, settings.device.index
            is_own = settings.precision == own.precision
            other = self._objects.new_trainer(
                accelerator=kind,
                devices=[index] if kind == "cuda" else 1,
                precision=trainer.precision if is_own else PRECISIONS[settings.precision],
            )
            trainer._accelerator_connector = other._accelerator_connector
        trainer.accumulate_grad_batches = settings.accumulate
        if (settings.clip_norm, settings.clip_value) != (own.clip_norm, own.clip_value):
            trainer.gradient_clip_val = settings.clip_norm or settings.clip_value
            trainer.gradient_clip_algorithm = "norm" if settings.clip_norm else "value"
        trainer.limit_val_batches = settings.valid_steps or trainer.limit_val_batches

    def _renew_loops(self) -> None:
        """A Trainer that has fitted before would go on from where it was."""
        trainer, old = self._trainer, self._trainer.fit_loop
        epochs, steps = self.own_limits
        if clock := self.settings.clock:
            length, accumulate = self._length, self.settings.accumulate
            passes, rest = divmod(clock.total, length) if length else (0, clock.total)
            updates = passes * math.ceil(length / accumulate) + rest // accumulate
            if steps <= 0 or updates != steps:
                epochs = passes + bool(rest) if length else -1
                steps = max(1, updates) if rest or steps > 0 else -1
        trainer.fit_loop = type(old)(trainer, old.min_epochs, epochs or (-1 if steps > 0 else 1000))
        trainer.fit_loop.epoch_loop = type(old.epoch_loop)(trainer, old.min_steps, steps)

    @property
    def _length(self) -> int:
        """That of a pass, by which the run's steps are counted. It is 0 for an endless one."""
        return self.settings.pass_length or 0

    def _attach_data(self) -> None:
        """Setting data up may be slow, so a datamodule is spared doing it for each branch."""
        objects, trainer, data = self._objects, self._trainer, self._objects.prepared
        if data is not None:
            own = vars(self.model)
            own.update({name: data for name, value in own.items() if value is objects.datamodule})
            if objects.is_prepared:
                vars(data).update(prepare_data=_nothing, setup=_nothing)
            objects.is_prepared = True
        attach = trainer._data_connector.attach_data

        def attach_data(*arguments: Any, **keywords: Any) -> None:
            attach(*arguments, **keywords)
            fit = trainer.fit_loop
            loops = {"train": [fit], "valid": [fit.epoch_loop.val_loop, trainer.validate_loop]}
            for split, each in loops.items():
                source = self._source(split)
                for loop in each:
                    loop._data_source.instance = source
            if self.settings.all_data:
                sources = fit._data_source, trainer.validate_loop._data_source
                request = [type(each)(each.instance, each.name).dataloader for each in sources]
                sources[0].dataloader = lambda: joined(*(each() for each in request))

        trainer._data_connector.attach_data = attach_data

    def _source(self, split: str, data: Any = None) -> Any:
        objects = self._objects
        if objects.given[split] is not None:
            return objects.given[split]
        for owner in (data or objects.prepared, self.model):
            if owner is not None and objects.defines(owner, METHODS[split]):
                return owner
        raise InputError(
            f"There is no {METHODS[split]}. Give from_lightning a datamodule that has one, or "
            f"{split}_loader=."
        )

    def _take_over(self) -> None:
        trainer, fit, epoch = (
            self._trainer,
            self._trainer.fit_loop,
            self._trainer.fit_loop.epoch_loop,
        )
        trainer._signal_connector.register_signal_handlers = _nothing  # the search has its own
        trainer.strategy.teardown = _nothing  # it would move the weights to the host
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
        trainer.callbacks = [
            self._objects.package.callbacks.LambdaCallback(**hooks),
            *self._callbacks,
        ]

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
        set_random_state(self._objects.randomness, _HOST)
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
            return (
                self._trainer.fit_loop.epoch_loop.batch_progress.total.ready
                + batch
                - self.place["batch"]
            )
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
        scores = logs.as_scores(
            logs.epoch_values(self._trainer.fit_loop.epoch_loop._results), "train"
        )
        return {name: v for name, v in scores.items() if name != "loss" and math.isfinite(v)}

    def epoch_scores(self) -> Scores:
        return self._epoch_scores or self._reduced()

    def _end_pass(self) -> None:
        trainer = self._trainer
        # After `max_steps`, a longer run would go on within this pass.
        if trainer.global_step != trainer.max_steps or self.place["batch"] >= (
            self._length or math.inf
        ):
            self.place.update({"pass": self.place["pass"] + 1, "batch": 0, "is_in_pass": False})
        self.step, self._sums = self._step_at(self.place["batch"]), {}

    def before_step(self) -> None:
        if self.settings.clip_norm and (limit := self.settings.clip_value):  # a Trainer has one
            torch.nn.utils.clip_grad_value_(self.model.parameters(), limit)

    def evaluate(self, evaluation: Evaluation) -> None:
        """As `Trainer.validate` or `test` would, so the fit's own validation notices nothing."""
        trainer, objects = self._trainer, self._objects
        is_test = evaluation.split == "test" and objects.defines(self.model, "test_step")
        old = trainer.test_loop if is_test else trainer.validate_loop
        stage = old._stage.SANITY_CHECKING if evaluation.is_untrained else old._stage
        loop = type(old)(trainer, old._trainer_fn, old._stage, False, inference_mode=False)
        connector, hooks = trainer._logger_connector, trainer._data_connector._datahook_selector
        kept = [(each, dict(vars(each))) for each in (trainer, trainer.state, connector, hooks)]
        try:
            connector._callback_metrics = dict(connector._callback_metrics)
            connector._first_loop_iter = None
            trainer.validate_loop = trainer.test_loop = loop
            trainer.state.fn, trainer.state.stage = old._trainer_fn, stage
            trainer.num_sanity_val_steps = math.inf
            if evaluation.split != "valid":
                trainer.limit_val_batches = getattr(trainer, f"limit_{evaluation.split}_batches")
            loop._data_source.instance = self._evaluated(evaluation.split)
            loop._data_source.name = METHODS[evaluation.split]
            self._evaluation, self._log = evaluation, logs.EvaluationLog(evaluation, loop._results)
            loop.run()
        finally:
            self._log = None
            for holder, attributes in kept:
                vars(holder).clear()
                vars(holder).update(attributes)
        if not (evaluation.scores or any("loss" in output for output in evaluation.outputs)):
            raise InputError(
                "validation_step neither logs a value nor returns a loss, so there is nothing to "
                "compare branches by. Add self.log('val_loss', loss)."
            )

    def _evaluated(self, split: str) -> Any:
        """`setup("test")` may replace what training needs, so that is done on a copy."""
        if split != "test" or self._objects.given["test"] is not None:
            return self._source(split)
        owner = self._source("test", copy_of(self._objects.prepared))
        try:
            type(owner).setup(owner, stage=self._trainer.state.fn.TESTING)
            return owner.test_dataloader()
        except Exception as error:  # `Trainer.fit` would not have needed this data
            raise InputError(f"Loading the test data raised {error!r}.") from error

    def has_test_data(self) -> bool:
        """Whether `Trainer.test` would have any."""
        objects, owners = self._objects, [self._objects.prepared, self.model]
        has_method = any(o is not None and objects.defines(o, METHODS["test"]) for o in owners)
        is_defined = has_method and objects.defines(self.model, "test_step")
        return bool(self._trainer.limit_test_batches) and (
            is_defined or objects.given["test"] is not None
        )

    def _evaluation_batch_started(self, trainer: Any, module: Any, batch: Any, *_: Any) -> None:
        if self._log:
            self._evaluation.before_batch(batch)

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
            most = self.own_limits[1] * self.settings.accumulate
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

    def release_model(self) -> None:
        self._objects.release_module()


def _around(
    owner: Any, name: str, before: Callable[[], Any] = _nothing, after: Callable[[], Any] = _nothing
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
