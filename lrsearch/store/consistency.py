"""Checks that a run's records agree with each other. The reader checks only their types."""

import math
from collections.abc import Iterator

from lrsearch.core.records import Round
from lrsearch.store.files import DamagedError
from lrsearch.store.reader import StoredRun


def check_consistent(run: StoredRun) -> StoredRun:
    if fault := next(_faults(run), None):
        raise DamagedError(f"{run.folder} is damaged, or was not written by lrsearch: {fault}.")
    return run


def _faults(run: StoredRun) -> Iterator[str]:
    info = run.info
    if min(info.clock.epochs, info.clock.steps_per_epoch) < 1:
        yield "the run has no steps"
    if not _is_rate(info.start.get("lr")):
        yield "its starting rate is not a positive number"
    if not {"device", "precision"} <= info.choices.keys():
        yield "it names no device or no precision"
    if not isinstance(run.study.get("search"), dict):
        yield "its study has no search section"
    earlier: set[int | None] = {None}
    for number, round in enumerate(run.rounds, start=1):
        is_open = number > len(run.commits)
        if round.index != number or bool(round.survivors) == is_open:
            yield f"round {number} is out of order, or has no winner"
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
