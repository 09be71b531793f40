"""What is stored of a script that `tune` runs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from lrsearch.core.errors import InputError

PLACEHOLDER = re.compile(r"(?<!\$)\{([A-Za-z_][\w.]*)\}")
"""A searched value in a command, such as {lr}."""


@dataclass(frozen=True, kw_only=True)
class ScriptFacts:
    """What a first launch of the script has shown.

    Args:
        steps: The optimizer's steps in a whole run, known from `steps_from`.
        takes_whole_runs: Whether each trial runs the script to its end. `steps` is then 1.
        metric_every: The steps between the script's validations, if trials read those.
        peaks: The script's own highest rate, by optimizer and group.
        warms_up: Whether its first step has a lower rate.
        decays: Whether a scheduler will lower the rate, or the script has moved it by hand.
        given_rate: The value of {lr} in that launch, if the command has one.
        optimizers: The names of their classes.
        start_losses: The first steps' losses, at the starting weights.
        start_metric: The script's score in that launch. Any optimizer of torch's was held still.
        seeds: The seeds that each of its processes has set.
        sources: The files of its code and settings.
        steps_taken: What finding all this has cost.
    """

    steps: int = 1
    steps_from: Literal["the user", "its trainer", "its scheduler", "its end", "nothing"] = (
        "nothing"
    )
    takes_whole_runs: bool = False
    metric_every: int | None = None
    peaks: list[list[float]] = field(default_factory=list)
    warms_up: bool = False
    decays: bool = True
    given_rate: float | None = None
    optimizers: tuple[str, ...] = ()
    start_losses: tuple[float, ...] = ()
    start_metric: float | None = None
    seeds: dict[str, list[int]] = field(default_factory=dict)
    sources: tuple[str, ...] = ()
    is_on_cpu: bool = True
    steps_taken: int = 0

    @property
    def own_rate(self) -> float:
        """The rate that factors are counted from: the first optimizer's highest."""
        return self.given_rate or next((max(rates) for rates in self.peaks if max(rates)), 0.0)

    def hook_factor(self, rate: float) -> float:
        """What the hook multiplies the script's rates by. It has no part if {lr} sets them."""
        return 1.0 if self.given_rate else rate / self.own_rate


@dataclass(frozen=True)
class LastRun:
    """The script's run at the chosen rate. It has no `exit_code` until it has ended."""

    exit_code: int | None = None
    steps: int | None = None
    seconds: float = 0.0


def filled(command: Sequence[str], values: dict[str, Any]) -> list[str]:
    """The command with each {name} replaced by its value. Other braces stay as they are."""

    def text(match: re.Match[str]) -> str:
        return str(values[match[1]]) if match[1] in values else match[0]

    return [PLACEHOLDER.sub(text, word) for word in command]


def refuse_a_script(facts: ScriptFacts | None, folder: Path, wanted: str) -> None:
    """Refuse what needs weights or a training loop, if a folder is one of `tune`."""
    if facts:
        raise InputError(
            f"{wanted} does not work on {folder}, which holds the trials of a script. The script "
            "keeps its own model, data and checkpoints. `lrsearch show` gives the rate to use."
        )
