"""Multiplying the rates of all the script's optimizers. The last run has no other change."""

from __future__ import annotations

import atexit
from contextlib import ExitStack
from typing import Any

from torch.optim import Optimizer

from ...step_hook import StepHook
from .link import SETTINGS, ask


class ScalingHook:
    """Scales each step's rates, and counts steps. It reads no tensor, so no device has to wait.

    With several optimizers, a new step begins when one of them steps again. An optimizer is known
    by its first parameter, so one that the script makes anew for each epoch is still the same.
    """

    def __init__(self) -> None:
        self.step = 0
        self._stepping = 0
        self._stepped: set[int] = set()
        self._hook = StepHook(self._rates_for, self._gradients_are_there, self._stepped_once)
        self._installed = ExitStack()

    def install(self) -> None:
        self._installed.enter_context(self._hook.installed())
        atexit.register(self._report_the_end)

    def _rates_for(self, optimizer: Optimizer) -> list[Any]:
        groups = optimizer.param_groups
        self._stepping = next((id(group["params"][0]) for group in groups if group["params"]), 0)
        return [rate * SETTINGS["factor"] for rate in self._own_rates(optimizer)]

    def _own_rates(self, optimizer: Optimizer) -> list[Any]:
        return [group["lr"] for group in optimizer.param_groups]

    def _gradients_are_there(self) -> None:
        pass

    def _stepped_once(self) -> None:
        if not self._stepped or self._stepping in self._stepped:
            self._stepped.clear()
            self.step += 1
            self._step_ended()
        self._stepped.add(self._stepping)

    def _step_ended(self) -> None:
        pass

    def _report_the_end(self) -> None:
        if self.step:
            ask("end", step=self.step)
