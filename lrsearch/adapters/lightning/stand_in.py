"""What a module finds as `self.trainer` during a search."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch.optim import Optimizer

from lrsearch.adapters.lightning.library import import_from
from lrsearch.adapters.lightning.logs import Logs
from lrsearch.adapters.lightning.options import Length, Options

_LENGTHS = ("max_epochs", "max_steps", "estimated_stepping_batches", "accumulate_grad_batches")


@dataclass(frozen=True)
class Plan:
    """All that a `Trainer.fit` call would be given beside the module. Branches share it.

    Attributes:
        package: "lightning.pytorch" or "pytorch_lightning".
        plugin: The precision plugin, unless the precision is mixed, which the runner sees to.
        train_dataloader: As the user's code gave it; so is `val_dataloaders`.
        per_pass: The batches in a pass over the training data, if known.
        schedulers: The descriptions of those that are set aside.
        sets_rates: Whether the module's own code writes learning rates.
        from_length: If its set-up asked for the run's length, the plain attributes that it set.
        placed: The module's plain tensors that its set-up made, for `self.device`.
    """

    package: str
    options: Options
    length: Length
    plugin: Any = None
    has_logger: bool = True
    datamodule: Any = None
    train_dataloader: Any = None
    val_dataloaders: Any = None
    num_val_batches: list[float] = field(default_factory=list)
    per_pass: int | None = None
    schedulers: tuple[str, ...] = ()
    sets_rates: bool = False
    from_length: tuple[str, ...] = ()
    placed: tuple[str, ...] = ()


class IdleScheduler:
    """What `self.lr_schedulers()` gives in place of a scheduler that is set aside."""

    def __init__(self, trainer: "StandInTrainer") -> None:
        self._trainer, self.optimizer = trainer, trainer.optimizers[0]

    @property
    def last_epoch(self) -> int:
        return self._trainer.global_step

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    get_lr = get_last_lr

    def step(self, *_: Any, **__: Any) -> None:
        """The search sets the rates."""


class StandInTrainer:
    """A Trainer on one device that has no callbacks, and saves nothing.

    The attributes with an underscore are those that `LightningModule.log` asks a Trainer for.

    Attributes:
        has_told_length: Whether the module has asked how long the run is.
    """

    global_rank = local_rank = node_rank = overfit_batches = reload_dataloaders_every_n_epochs = 0
    world_size = num_devices = num_nodes = 1
    is_global_zero = enable_validation = True
    barebones = fast_dev_run = predicting = interrupted = False
    ckpt_path = checkpoint_callback = early_stopping_callback = progress_bar_callback = None
    test_dataloaders = predict_dataloaders = scaler = None
    callbacks = checkpoint_callbacks = early_stopping_callbacks = ()
    device_ids = (0,)

    def __init__(self, module: Any, plan: Plan, device: torch.device) -> None:
        self.model = self.lightning_module = module
        self.options, self.length, self.has_told_length = plan.options, plan.length, False
        self.current_epoch = self.global_step = 0
        self.is_last_batch = self.should_stop = False
        self.callback_metrics: dict[str, torch.Tensor] = {}
        self.lr_scheduler_configs: list[Any] = []
        self.datamodule = copy.copy(plan.datamodule)
        if self.datamodule is not None:
            self.datamodule.trainer = self
        self.train_dataloader, self.val_dataloaders = plan.train_dataloader, plan.val_dataloaders
        self.num_val_batches, self.num_test_batches = plan.num_val_batches, list[float]()
        self.fit_loop = SimpleNamespace(setup_data=lambda: None, batch_idx=-1, total_batch_idx=-1)

        self._package, self._states = plan.package, import_from(plan.package, "trainer.states")
        self.state = self._states.TrainerState(status=self._states.TrainerStatus.RUNNING)
        self.strategy = import_from(plan.package, "strategies").SingleDeviceStrategy(device)
        self.precision_plugin = plan.plugin or self.strategy.precision_plugin
        self.profiler = import_from(plan.package, "profilers").PassThroughProfiler()
        self.log_dir = plan.options.default_root_dir
        self.logger = _silent_logger(plan.package, self.log_dir) if plan.has_logger else None
        self.loggers = [self.logger] if plan.has_logger else []
        self._logger_connector = SimpleNamespace(should_reset_tensors=lambda hook: False)
        self._accelerator_connector = SimpleNamespace(is_distributed=False)
        self.enter("train", self.new_logs())

    def __getattr__(self, name: str) -> Any:
        if name in Length.__dataclass_fields__:
            self.has_told_length |= name in _LENGTHS
            return getattr(self.length, name)
        if name in Options.__dataclass_fields__:
            return getattr(self.options, name)
        raise AttributeError(f"self.trainer.{name} is not available in a search by lrsearch.")

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *vars(self.length), *vars(self.options)]

    def __deepcopy__(self, memo: Mapping[int, Any]) -> Self:
        return self

    def new_logs(self) -> Logs:
        return Logs(self.model, import_from(self._package, "utilities.data").extract_batch_size)

    def enter(self, stage: str, logs: Logs) -> None:
        """`stage` is a value of `RunningStage`. From now on, `self.log` writes to `logs`."""
        self.state.stage, self._results = self._states.RunningStage(stage), logs
        self.state.fn = self._states.TrainerFn("test" if stage == "test" else "fit")
        self.training, self.evaluating = stage == "train", stage != "train"
        self.validating, self.testing = stage == "validate", stage == "test"
        self.sanity_checking = stage == "sanity_check"

    def use(self, optimizer: Optimizer, schedulers: int) -> None:
        self.strategy.optimizers = [optimizer]
        config = import_from(self._package, "utilities.types").LRSchedulerConfig
        self.lr_scheduler_configs = [config(IdleScheduler(self)) for _ in range(schedulers)]

    def call(self, hook: str, *arguments: Any, **keywords: Any) -> Any:
        """Call one of the module's hooks. `self.log` takes its defaults from the hook's name."""
        own = vars(self.model)
        outer, own["_current_fx_name"] = own["_current_fx_name"], hook
        try:
            method = getattr(self.model, hook, None)
            return method(*arguments, **keywords) if callable(method) else None
        finally:
            own["_current_fx_name"] = outer

    @property
    def optimizers(self) -> list[Optimizer]:
        return self.strategy.optimizers

    @property
    def logged_metrics(self) -> dict[str, torch.Tensor]:
        return self.callback_metrics

    @property
    def progress_bar_metrics(self) -> dict[str, float]:
        return {name: float(value) for name, value in self.callback_metrics.items()}

    def print(self, *arguments: Any, **keywords: Any) -> None:
        print(*arguments, **keywords)

    def save_checkpoint(self, *_: Any, **__: Any) -> None:
        """The run folder has the checkpoints."""


def attach(module: Any, trainer: StandInTrainer | None) -> None:
    """With None, also drop what `self.log` remembers: ids, which are wrong in any copy."""
    module.trainer = trainer
    vars(module)["_metric_attributes"] = None


def _silent_logger(package: str, folder: str) -> Any:
    """It takes any call, as in `self.logger.experiment.add_image(...)`, and does nothing."""
    dummy = import_from(package, "loggers.logger").DummyLogger
    return type("SilentLogger", (dummy,), dict.fromkeys(("log_dir", "save_dir"), folder))()
