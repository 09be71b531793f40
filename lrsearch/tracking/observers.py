"""Passing events to several observers, so that an error in one cannot end the run."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partialmethod
from typing import Any

from lrsearch.config.secrets import describe
from lrsearch.core.protocols import Observer

log = logging.getLogger(__name__)


class Observers(Observer):
    """An observer that fails is named in one warning, and is still told of later events."""

    def __init__(self, members: Sequence[Observer]) -> None:
        self._members = members
        self._warned: set[int] = set()

    def run_ended(self, summary: Mapping[str, Any]) -> None:
        with ExitStack() as each:  # a second Ctrl-C cuts one short, and the rest still close
            for member in reversed(self._members):
                each.callback(self._notify, member, "run_ended", summary)

    def _notify_all(self, event: str, *arguments: Any) -> None:
        for member in self._members:
            self._notify(member, event, *arguments)

    def _notify(self, member: Observer, event: str, *arguments: Any) -> None:
        try:
            getattr(member, event)(*arguments)
        except Exception as error:
            if id(member) not in self._warned:
                self._warned.add(id(member))
                log.warning(
                    "%s failed; the run goes on. %s", type(member).__name__, describe(error)
                )

    run_started = partialmethod(_notify_all, "run_started")
    round_moved = partialmethod(_notify_all, "round_moved")
    round_ended = partialmethod(_notify_all, "round_ended")
    folder_changed = partialmethod(_notify_all, "folder_changed")
