"""Training under a user's schedulers, as their own loop would step them."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from lrsearch.task import BranchState, Callback, Scheduler
from lrsearch.training.optimizers.hyperparameters import own_rates


class SchedulerCallback(Callback):
    """Gives each step of the optimizer the settings that the schedulers have come to.

    A scheduler's state need not fit in a checkpoint, so none is saved. The schedulers run on a
    stand-in optimizer, and after a resume they are made anew and stepped through the same history.
    """

    def __init__(
        self, schedulers: Sequence[Scheduler], optimizer: Optimizer, updates: int, rate: float
    ) -> None:
        """The whole run has so many `updates` of the optimizer, and its branch has this `rate`."""
        self._schedulers, self._total, self._defaults = schedulers, updates, optimizer.defaults
        rates = own_rates(optimizer)
        scale = rate / next(filter(None, rates))
        self._groups = [
            {key: value for key, value in group.items() if key not in ("params", "param_names")}
            | {"lr": own * scale}
            | ({"initial_lr": group["initial_lr"] * scale} if "initial_lr" in group else {})
            for group, own in zip(optimizer.param_groups, rates, strict=True)
        ]
        self._updates = 0
        self._epoch_ends: dict[int, dict[str, float]] = {}  # the scores, by the updates so far
        self._running: _RunningSchedulers | None = None
        self._replaced: list[dict[str, Any]] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_running": None}

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self._updates, "epoch_ends": dict(self._epoch_ends)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state != self.state_dict():
            self._updates, self._epoch_ends = state["updates"], dict(state["epoch_ends"])
            self._running = None

    def preview(self, epochs: int) -> list[float]:
        """The first group's rate at each update, in a run whose scores never change."""
        running, scores = self._start(), {each.monitor or "": 1.0 for each in self._schedulers}
        ends = {self._total // epochs * epoch: scores for epoch in range(1, epochs + 1)}
        return [float(running.groups_after(done, ends)[0]["lr"]) for done in range(self._total)]

    def _start(self) -> "_RunningSchedulers":
        groups = [group | {"params": [torch.zeros(0)]} for group in self._groups]
        stand_in = Optimizer(groups, dict(self._defaults))
        return _RunningSchedulers(self._schedulers, stand_in, self._total)

    def on_step_start(self, state: BranchState) -> None:
        self._running = self._running or self._start()
        self._replaced = []
        scheduled = self._running.groups_after(self._updates, self._epoch_ends)
        for group, first, now in zip(
            state.optimizer.param_groups, self._groups, scheduled, strict=False
        ):
            changed = {key: now[key] for key in first if now[key] is not first[key]}
            # What the user's own code does to the rate, as in a warm-up, still counts.
            changed["lr"] = now["lr"] * (group["lr"] / first["lr"] if first["lr"] else 1)
            self._replaced.append({key: group[key] for key in changed})
            group.update(changed)

    def on_step_end(self, state: BranchState) -> None:
        """Put the settings back, or the runner would take the rate for one that the user set."""
        for group, replaced in zip(state.optimizer.param_groups, self._replaced, strict=False):
            group.update(replaced)
        self._updates += 1

    def on_epoch_end(self, state: BranchState) -> None:
        self._epoch_ends[self._updates] = dict(state.scores)


class _RunningSchedulers:
    def __init__(self, schedulers: Sequence[Scheduler], optimizer: Optimizer, total: int) -> None:
        self._optimizer, self._counts = optimizer, {"step": 0, "epoch": 0}
        self._made = [(each, each.make(optimizer, total)) for each in schedulers]
        self._scores: Mapping[str, float] = {}

    def groups_after(
        self, updates: int, epoch_ends: Mapping[int, Mapping[str, float]]
    ) -> list[dict[str, Any]]:
        while self._counts["step"] < updates:
            self._count("step")
            if (scores := epoch_ends.get(self._counts["step"])) is not None:
                self._scores = scores
                self._count("epoch")
        return self._optimizer.param_groups

    def _count(self, interval: str) -> None:
        self._counts[interval] += 1
        for settings, scheduler in self._made:
            if settings.interval != interval:
                continue
            with warnings.catch_warnings(action="ignore"):  # that the stand-in is never stepped
                if settings.monitor is None:
                    scheduler.step()
                elif settings.monitor in self._scores:  # not every epoch is validated
                    scheduler.step(self._scores[settings.monitor])
