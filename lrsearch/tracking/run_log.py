"""The run's readable log."""

import logging
from collections.abc import Mapping
from typing import Any

from lrsearch.config.secrets import scrub_record
from lrsearch.core.protocols import Observer, RunStart
from lrsearch.core.records import Round
from lrsearch.core.words import listed
from lrsearch.store import files, layout
from lrsearch.tracking import wording


class _SilentFileHandler(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Stay silent on a full disk: the commit that fails next reports it."""


class RunLog(Observer):
    """Writes each branch of each round, and whatever lrsearch logs while the run lasts."""

    def __init__(self) -> None:
        self._handler: logging.Handler = logging.NullHandler()

    def run_started(self, opening: RunStart) -> None:
        self._info = opening.info
        path = files.inside(opening.folder, layout.LOG)
        self._handler = _SilentFileHandler(path, encoding="utf-8", errors="backslashreplace")
        self._handler.setFormatter(
            logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S")
        )
        self._handler.addFilter(scrub_record)
        logging.getLogger("lrsearch").addHandler(self._handler)
        for name, choice in opening.info.choices.items():
            self.write(f"{name}: {choice.value} ({choice.reason})")

    def round_ended(self, round: Round) -> None:
        lines = [wording.round_line(round, self._info)]
        for outcome in round.outcomes:
            score = "" if outcome.score is None else f" at {outcome.score:.5g}"
            chosen = listed(outcome.branch.values)
            lines.append(f"branch {outcome.branch.id} ({chosen}): {outcome.state}{score}")
        self.write("\n    ".join(lines))

    def run_ended(self, summary: Mapping[str, Any]) -> None:
        logging.getLogger("lrsearch").removeHandler(self._handler)
        self.write(f"{summary['status']}: {summary['reason']}")
        self._handler.close()

    def write(self, text: str) -> None:
        """Write to the log alone, not to the terminal."""
        self._handler.handle(logging.makeLogRecord({"msg": text}))
