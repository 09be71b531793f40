"""What a module logs in one epoch or one pass, reduced as Lightning reduces it."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mean": torch.add,
    "avg": torch.add,
    "sum": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
}


class Logs:
    """Stands in for the Trainer's collection of results, which `self.log` writes to.

    Attributes:
        entries: Plain data, so that a snapshot can hold an epoch that is under way.
        of_batch: The values that the current batch has logged.
    """

    def __init__(self, module: nn.Module, size_of: Callable[[Any], int]) -> None:
        self._module, self._size_of = module, size_of
        self.entries: dict[str, dict[str, Any]] = {}
        self.start_batch(None)

    def start_batch(self, batch: Any, dataloader_idx: int | None = None) -> None:
        self._batch, self._dataloader_idx = batch, dataloader_idx
        self.of_batch: dict[str, Tensor] = {}

    def log(self, hook: str, name: str, value: Any, **how: Any) -> None:
        """`LightningModule.log` has checked the value by now, and filled in the hook's defaults."""
        if how["add_dataloader_idx"] and self._dataloader_idx is not None:
            name = f"{name}/dataloader_idx_{self._dataloader_idx}"
        flags = {"name": name, "on_step": how["on_step"], "on_epoch": how["on_epoch"]}
        entry = self.entries.setdefault(f"{hook}.{name}", flags | {"total": None, "count": 0})
        if not isinstance(value, Tensor):
            entry |= {"metric": how["metric_attribute"], "total": None}
            value = value._forward_cache  # torchmetrics has no public name for the batch's value
        else:
            value = value if value.dtype == torch.float64 else value.float()
            self._reduce(entry, value, how["reduce_fx"], how["batch_size"])
        if isinstance(value, Tensor):
            self.of_batch[name] = entry["last"] = value.detach()

    def _reduce(self, entry: dict[str, Any], value: Tensor, how: Any, size: Any) -> None:
        if (how := getattr(how, "__name__", str(how)).lower()) not in _COMBINE:
            raise ValueError(f"self.log takes mean, sum, min or max as reduce_fx, not {how}.")
        if how in ("mean", "avg"):
            if size is None:
                is_weighted = entry["on_epoch"] and self._batch is not None
                size = self._size_of(self._batch) if is_weighted else 1
            value, entry["count"] = value * size, entry["count"] + size
        total = entry["total"]
        entry["total"] = value if total is None else _COMBINE[how](total.to(value.device), value)

    def compute_metrics(self) -> None:
        """Read each torchmetrics object now, since a later hook may reset it."""
        for entry, metric in self._metrics():
            if entry["total"] is None and entry["on_epoch"]:
                entry["total"] = metric.compute()
                if not (isinstance(entry["total"], Tensor) and entry["total"].numel() == 1):
                    raise ValueError(f"The metric logged as {entry['name']!r} is not one number.")

    def reset_metrics(self) -> None:
        for _, metric in self._metrics():
            metric.reset()

    def _metrics(self) -> Iterator[tuple[dict[str, Any], Any]]:
        for entry in self.entries.values():
            if "metric" in entry:
                yield entry, self._module.get_submodule(entry["metric"])

    def directions(self) -> dict[str, bool | None]:
        """Whether each logged value is better high. Only torchmetrics objects tell."""
        known = {entry["name"]: metric.higher_is_better for entry, metric in self._metrics()}
        return {entry["name"]: known.get(entry["name"]) for entry in self.entries.values()}

    def reduced(self) -> dict[str, Tensor]:
        """Each value over the epoch so far. One that is logged `on_step` only gets its mean."""
        return {e["name"]: _reduced(e) for e in self.entries.values() if e["total"] is not None}

    def step_values(self) -> dict[str, Tensor]:
        """The latest batch's values, under the names that they have in `callback_metrics`."""
        stepwise = (e for e in self.entries.values() if e["on_step"] and "last" in e)
        return {name: e["last"] for e in stepwise for name in _names(e, "step")}

    def epoch_values(self) -> dict[str, Tensor]:
        """The same for the epoch's values."""
        known = (e for e in self.entries.values() if e["on_epoch"] and e["total"] is not None)
        return {name: _reduced(e) for e in known for name in _names(e, "epoch")}


def _reduced(entry: dict[str, Any]) -> Tensor:
    total = entry["total"].detach()
    return (
        total if isinstance(entry["count"], int) and not entry["count"] else total / entry["count"]
    )


def _names(entry: dict[str, Any], level: str) -> list[str]:
    """A value that is logged both ways also goes by "name_step" and "name_epoch"."""
    name, mark, loader = entry["name"].partition("/dataloader_idx_")
    is_both = entry["on_step"] and entry["on_epoch"]
    return [entry["name"], *[f"{name}_{level}{mark}{loader}"] * is_both]
