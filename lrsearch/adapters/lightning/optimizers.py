"""What `configure_optimizers` returns: its one optimizer, and the schedulers to set aside."""

import copy
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lrsearch.adapters.lightning.names import is_of_training, score_name
from lrsearch.adapters.lightning.stand_in import StandInTrainer
from lrsearch.core.errors import InputError

_ADDED_BY_SCHEDULERS = ("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum")


def unpacked(returned: Any) -> tuple[list[Any], list[dict[str, Any]]]:
    """The optimizers, and each scheduler as a dict with "scheduler" and Lightning's other keys."""
    match returned:
        case None:
            return [], []
        case {"optimizer": optimizer}:
            own, monitor = returned.get("lr_scheduler"), {"monitor": returned.get("monitor")}
            return [optimizer], [] if own is None else [monitor | _as_dict(own)]
        case [list(optimizers), schedulers]:
            listed = schedulers if isinstance(schedulers, list) else [schedulers]
            return optimizers, list(map(_as_dict, listed))
        case [*parts]:
            pairs = list(map(unpacked, parts))
            return [o for own, _ in pairs for o in own], [s for _, own in pairs for s in own]
        case Optimizer():
            return [returned], []
    raise InputError(
        "configure_optimizers should return an optimizer, a dict with 'optimizer', or "
        f"([optimizer], [scheduler]), but {type(returned).__name__} is none of these."
    )


def _as_dict(scheduler: Any) -> dict[str, Any]:
    return dict(scheduler) if isinstance(scheduler, Mapping) else {"scheduler": scheduler}


def watched_column(config: Mapping[str, Any]) -> str | None:
    """The history's column for a scheduler that watches for a plateau."""
    is_plateau = config.get("reduce_on_plateau", isinstance(config["scheduler"], ReduceLROnPlateau))
    if not (is_plateau and (name := config.get("monitor"))):
        return None
    if is_of_training(name):
        return f"train_{score_name(name, 'train').removesuffix('_epoch')}"
    return f"valid_{score_name(name, 'valid')}"


def undo_schedulers(optimizer: Optimizer) -> None:
    """Making a scheduler sets the rates for the first step. Give each group its full rate again."""
    defaults = optimizer.defaults
    for group in optimizer.param_groups:
        group["lr"] = (
            group.get("max_lr") or group.get("initial_lr") or group["lr"] or defaults["lr"]
        )
        if "max_momentum" in group:
            group.update({key: defaults[key] for key in ("momentum", "betas") if key in defaults})
        for key in _ADDED_BY_SCHEDULERS:
            if key not in defaults:
                group.pop(key, None)


def scheduler_on(optimizer: Optimizer, trainer: StandInTrainer, number: int) -> Any:
    """The module's scheduler with this number, for another optimizer with the same groups."""
    [own], configs = unpacked(trainer.call("configure_optimizers"))
    for group, made in zip(optimizer.param_groups, own.param_groups, strict=True):
        group.update({key: value for key, value in made.items() if key != "params"})
    same = {id(own): optimizer, id(trainer.model): trainer.model}
    return _SteppedByModule(
        copy.deepcopy(configs[number]["scheduler"], same), trainer, configs[number]
    )


class _SteppedByModule:
    """`lr_scheduler_step` decides how a scheduler is stepped, and may ask where the run is."""

    def __init__(self, scheduler: Any, trainer: StandInTrainer, config: Mapping[str, Any]) -> None:
        self._scheduler, self._trainer, self._steps = scheduler, trainer, 0
        self._every, self._is_by_step = config.get("frequency", 1), config.get("interval") == "step"

    def step(self, metric: float | None = None) -> None:
        trainer, self._steps = self._trainer, self._steps + self._every
        per_epoch = trainer.length.updates_per_epoch
        trainer.global_step = self._steps * (1 if self._is_by_step else per_epoch)
        trainer.current_epoch = (trainer.global_step - 1) // per_epoch
        trainer.call("lr_scheduler_step", self._scheduler, metric)

    def state_dict(self) -> dict[str, Any]:
        return {"scheduler": self._scheduler.state_dict(), "steps": self._steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._scheduler.load_state_dict(state["scheduler"])
        self._steps = state["steps"]
