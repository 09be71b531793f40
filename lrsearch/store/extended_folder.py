"""The folder of a run that goes on from a finished one. It starts as a copy of that run's records.

The finished run's rounds stay its first rounds, so its best weights stay the best until they are
beaten, and the schedule covers the whole training.
"""

import shutil
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lrsearch.core.envelope import Clock, Ramp
from lrsearch.core.errors import InputError
from lrsearch.core.lineage import ancestry, last_winner
from lrsearch.core.records import Extension, Round
from lrsearch.store import files, layout
from lrsearch.store.layout import Commit, Manifest, Progress
from lrsearch.store.reader import StoredRun, is_run


def winners_snapshot(round: Round) -> str:
    return layout.snapshot_name(round.survivors[0], round.end)


def last_before_the_decay(clock: Clock, rounds: Sequence[Round]) -> Round | None:
    trained = (round for round in reversed(rounds) if round.phase == "train")
    return next((r for r in trained if clock.is_undecayed(r.end, r.winner.branch.ramp)), None)


def places_to_go_on_from(run: StoredRun) -> list[Round]:
    """The rounds of the winning lineage whose snapshots the folder still holds, oldest first."""
    on_hand = _checksums(run).keys() & layout.disposable_checkpoints(run.folder)
    lineage = ancestry(run.rounds, last_winner(run.rounds))
    return [r for r, id in lineage if id == r.survivors[0] and winners_snapshot(r) in on_hand]


def inherit(run: StoredRun, manifest: Manifest, extension: Extension, folder: Path) -> None:
    """Fill an empty or missing `folder`, so that it resumes as the extension."""
    rounds = run.rounds[extension.after - 1], run.rounds[-1]
    names = [*map(winners_snapshot, rounds), *run.commits[-1].checksums]
    known = _checksums(run)
    checksums = {name: known[name] for name in names}
    *earlier, last = (
        Commit(_as_it_ran(each.round, run.info.clock), each.marks, {}, False, each.time_split)
        for each in run.commits
    )
    commits = (*earlier, replace(last, checksums=checksums, is_resumable=True))
    progress = Progress("interrupted", seconds=run.progress.seconds, time_split=run.time_split)

    # Written beside it and then renamed, so that a kill leaves no half of a run. Of two processes
    # that extend at once, each has a draft of its own, and only one rename succeeds.
    draft = folder.with_name(f".{folder.name}-{uuid.uuid4().hex[:8]}{layout.TEMPORARY}")
    (draft / layout.CHECKPOINTS).mkdir(parents=True)
    try:
        for name, checksum in {**checksums, layout.INITIAL: run.manifest.initial}.items():
            files.verify(path := files.inside(run.folder, layout.CHECKPOINTS, name), checksum)
            shutil.copyfile(path, draft / layout.CHECKPOINTS / name)
        (draft / layout.ROUNDS).write_bytes(b"".join(map(files.sealed_line, commits)))
        files.write_text(draft / layout.STATUS, files.to_json(progress))
        files.write_text(draft / layout.MANIFEST, files.to_json(manifest))
        with suppress(OSError):  # it is missing; or it is not empty, and then the rename fails
            folder.rmdir()
        try:
            draft.rename(folder)
        except OSError:
            if not is_run(folder):
                raise
            raise InputError(f"{folder} is in use: another process has just started it.") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _checksums(run: StoredRun) -> dict[str, int]:
    return {name: checksum for each in run.commits for name, checksum in each.checksums.items()}


def _as_it_ran(round: Round, clock: Clock) -> Round:
    """The round with its branches tied to the envelope of the shorter run."""
    shorter = Ramp.envelope_over(clock.total)
    outcomes = (
        replace(each, branch=replace(each.branch, ramp=each.branch.ramp or shorter))
        for each in round.outcomes
    )
    return replace(round, outcomes=tuple(outcomes))
