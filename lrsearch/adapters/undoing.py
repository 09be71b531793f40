"""An optimizer as it was before a framework's scheduler was made for it."""

from torch.optim import Optimizer

_ADDED_BY_SCHEDULERS = ("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum")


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
