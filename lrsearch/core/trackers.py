"""What a tracker is told: not single events, but the whole run so far.

A tracker sends whatever part of the run it has not sent yet. So one method serves for a new
round, a resume, a backlog and the end of an outage.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

from lrsearch.core.protocols import RunStart
from lrsearch.core.records import Round

Alive = Callable[[], None]
"""Called during long work to say that it is advancing, which tells slow from hung."""


@dataclass(frozen=True)
class RunState:
    """`rounds` are all the decided ones. The `summary` comes when the run has ended."""

    opening: RunStart
    rounds: tuple[Round, ...]
    open_round: Round | None = None
    summary: Mapping[str, Any] | None = None

    @property
    def title(self) -> str:
        info = self.opening.info
        return info.name if info.fold is None else f"{info.name}, fold {info.fold + 1}"

    def __getstate__(self) -> dict[str, Any]:
        # With a tensor in it, a tracker's own process would have to import torch.
        return vars(self) | {"opening": replace(self.opening, sample=None)}


class Tracker(Protocol):
    def __call__(self, run: RunState, alive: Alive, /) -> None:
        """Catch up with the run, or raise and be asked again. It may take its time."""
