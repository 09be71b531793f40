"""What `configure_optimizers` returns: its one optimizer, freed of its schedulers."""

from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from lrsearch.core.errors import InputError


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
