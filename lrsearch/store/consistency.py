"""Checks that a run's records agree with each other and with its files."""

import logging
import math
from collections.abc import Iterator
from pathlib import Path

from lrsearch.core.records import Round
from lrsearch.store import layout
from lrsearch.store.files import DamagedError
from lrsearch.store.reader import StoredRun
from lrsearch.store.resumable import check_no_records_lost

log = logging.getLogger(__name__)


def read_checked(folder: Path) -> StoredRun:
    """Read a run for a user: refuse lost or contradictory records, and warn of damaged weights."""
    run = StoredRun.read(folder)
    if fault := next(_faults(run), None):
        raise DamagedError(f"{folder} is damaged, or was not written by lrsearch: {fault}.")
    if run.progress.status != "running":  # a live run's files are ahead of what was just read
        check_no_records_lost(run)
        for name, error in run.damaged_weights().items():
            copy = " lrsearch uses its copy in checkpoints/." if name == layout.BEST else ""
            log.warning("%s%s To write it again, repeat the run's command or call.", error, copy)
    return run


def _faults(run: StoredRun) -> Iterator[str]:
    info = run.info
    if min(info.clock.epochs, info.clock.steps_per_epoch) < 1:
        yield "the run has no steps"
    if not _is_rate(info.start.get("lr")):
        yield "its starting rate is not a positive number"
    if not isinstance(run.study.get("search"), dict):
        yield "its study has no search section"
    earlier: set[int | None] = {None}
    for number, round in enumerate(run.rounds, start=1):
        is_open = number > len(run.commits)
        if bool(round.survivors) == is_open:
            yield f"round {number} has {'a winner too early' if is_open else 'no winner'}"
        yield from (f"round {number} {fault}" for fault in _round_faults(round, earlier))
        earlier.update(outcome.branch.id for outcome in round.outcomes)
    for label, ref in run.marks.items():
        outcomes = [o for round in run.rounds[ref.round - 1 : ref.round] for o in round.outcomes]
        if all(outcome.branch.id != ref.branch for outcome in outcomes):
            yield f"the weights {label!r} come from an unknown branch"


def _round_faults(round: Round, earlier: set[int | None]) -> Iterator[str]:
    own = {outcome.branch.id for outcome in round.outcomes}
    if not own >= {*round.survivors, *(result.branch for result in round.readings)}:
        yield "refers to a branch that it does not have"
    for branch in (outcome.branch for outcome in round.outcomes):
        if not (_is_rate(branch.values.get("lr")) and _is_rate(branch.gamma)):
            yield f"gives branch {branch.id} a rate that is not a positive number"
        if branch.parent not in earlier:
            yield f"gives branch {branch.id} a parent that never ran"


def _is_rate(value: object) -> bool:
    return isinstance(value, int | float) and 0 < value < math.inf
