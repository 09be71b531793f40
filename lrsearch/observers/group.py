"""Telling several observers, none of whom may end the run."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from lrsearch.config.resolved import redact
from lrsearch.core.protocols import Observer, Opening, Position
from lrsearch.core.records import Round

log = logging.getLogger(__name__)


class Observers(Observer):
    """An observer that fails is named in one warning, and is still told of later events."""

    def __init__(self, members: Sequence[Observer]) -> None:
        self._members = members
        self._warned: set[int] = set()

    def run_started(self, opening: Opening) -> None:
        self._tell("run_started", opening)

    def round_moved(self, so_far: Round, positions: Mapping[int, Position]) -> None:
        self._tell("round_moved", so_far, positions)

    def round_ended(self, round: Round) -> None:
        self._tell("round_ended", round)

    def folder_changed(self) -> None:
        self._tell("folder_changed")

    def run_ended(self, summary: Mapping[str, Any]) -> None:
        self._tell("run_ended", summary)

    def _tell(self, event: str, *arguments: Any) -> None:
        for place, member in enumerate(self._members):
            try:
                getattr(member, event)(*arguments)
            except Exception as error:
                if place not in self._warned:
                    self._warned.add(place)
                    problem = redact(f"{type(error).__name__}: {error}")
                    log.warning("%s failed; the run goes on. %s", type(member).__name__, problem)
