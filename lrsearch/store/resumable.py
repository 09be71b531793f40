"""What is left of a run whose folder may be damaged: to look at, and to resume from."""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from lrsearch.core.caller import start_anew
from lrsearch.core.records import Round
from lrsearch.store import files, layout
from lrsearch.store.files import DamagedError
from lrsearch.store.layout import Commit, OpenRound
from lrsearch.store.reader import StoredRun, up_to_a_checkpoint

log = logging.getLogger(__name__)


def read_checked(folder: Path) -> StoredRun:
    """Read a run for a user: refuse lost or contradictory records, and warn of damaged weights."""
    run = StoredRun.read(folder)
    if fault := next(_contradictions(run), None):
        raise DamagedError(f"{folder} is damaged, or was not written by lrsearch: {fault}.")
    if run.progress.status != "running":  # a live run's files are ahead of what was just read
        _check_no_records_lost(run)
        for name, error in run.damaged_weights().items():
            copy = " lrsearch uses its copy in checkpoints/." if name == layout.BEST else ""
            log.warning("%s%s To write it again, repeat the run's command or call.", error, copy)
    return run


def newest_intact(run: StoredRun) -> StoredRun:
    """The run without the records that it cannot go on from. Nothing on disk is changed."""
    _check_no_records_lost(run)
    if run.progress.rounds > len(run.commits):
        log.warning("Round %d has no record, so it is trained again.", len(run.commits) + 1)
    if run.open_round and not run.open_round.is_resumable:
        run = replace(run, open_round=None)
    if run.open_round and (damage := _damage(run, run.open_round)):
        log.warning("%s Going back to the start of round %d.", damage, run.open_round.round.index)
        run = replace(run, open_round=None)
    if run.commits and (damage := _damage(run, run.commits[-1])):
        earlier = up_to_a_checkpoint(run.commits[:-1])
        if earlier and _damage(run, earlier[-1]):
            raise DamagedError(
                f"{damage} The round before has no intact checkpoint either, so the run cannot "
                f"resume. Its records are intact: `lrsearch replay {run.folder}` trains its "
                f"schedule again. Or {start_anew()}."
            )
        log.warning("%s Going back to the start of round %d.", damage, len(earlier) + 1)
        progress = replace(run.progress, rounds=len(earlier))
        run = replace(run, commits=earlier, open_round=None, progress=progress)
    return run


def _contradictions(run: StoredRun) -> Iterator[str]:
    """run.json and open-round.json have no checksum, and anyone may have written a folder."""
    clock = run.info.clock
    if min(clock.epochs, clock.steps_per_epoch) < 1:
        yield "the run has no steps"
    if not _is_rate(run.info.start.get("lr")):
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


def _check_no_records_lost(run: StoredRun) -> None:
    """Refuse a folder that has come further than its records say.

    Resuming it would train the lost rounds again, overwrite best.pt and delete their checkpoints.
    """
    if not _has_lost_records(run):
        return
    rounds, open_round = run.folder / layout.ROUNDS, run.folder / layout.OPEN_ROUND
    if not rounds.exists():
        problem = f"{rounds} is missing"
    elif run.commits:
        problem = f"{rounds} ends after round {len(run.commits)}"
    else:
        problem = f"{rounds} is {'damaged' if rounds.stat().st_size else 'empty'}"
    if not run.commits and open_round.exists():
        problem += f" and {open_round.name} cannot be used"
    weights = run.folder / layout.BEST
    rescue = f" A new study can start from `checkpoint: {weights}`." if weights.exists() else ""
    raise DamagedError(
        f"{problem}, but the folder's other files show that the run had come further. Nothing was "
        f"changed. Restore the records from a copy, or {start_anew()}.{rescue}"
    )


def _has_lost_records(run: StoredRun) -> bool:
    """One unrecorded round is no loss: a kill in the middle of a commit leaves just that."""
    on_disk = layout.disposable_checkpoints(run.folder)
    recorded = {name for commit in run.commits for name in commit.checksums}
    if len({layout.snapshot_step(name) for name in on_disk if name not in recorded} - {0}) > 1:
        return True
    trained = [commit.round for commit in run.commits if commit.round.phase == "train"]
    if trained and layout.snapshot_name(trained[-1].survivors[0], trained[-1].end) in on_disk:
        return False  # the run can go on from there
    # A failed run may have counted rounds that it could not write.
    counted = 0 if run.progress.status == "failed" else run.progress.rounds
    if counted > len(run.commits) + bool(trained):
        return True
    if run.rounds:
        return False
    # No record is left. A folder or mirror gets best.pt only after its first record, and never
    # has both the study file and a checkpoint before it has rounds.jsonl.
    names = {path.name for path in run.folder.iterdir()}
    was_deleted = layout.STUDY in names and layout.ROUNDS not in names and bool(on_disk)
    return was_deleted or layout.BEST in names or layout.OPEN_ROUND in names


def _damage(run: StoredRun, record: Commit | OpenRound) -> DamagedError | None:
    for name, checksum in record.checksums.items():
        try:
            files.verify(files.inside(run.folder, layout.CHECKPOINTS, name), checksum)
        except DamagedError as error:
            is_trained_from = layout.snapshot_step(name) == record.round.end
            if is_trained_from or not run.is_in_best_pt(name):
                return error
    return None
