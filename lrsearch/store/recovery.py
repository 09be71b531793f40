"""Finding the newest state of a run that can be resumed."""

import logging
from dataclasses import replace

from lrsearch.store import files, layout
from lrsearch.store.files import DamagedError
from lrsearch.store.layout import Commit, OpenRound
from lrsearch.store.reader import StoredRun

log = logging.getLogger(__name__)


def newest_intact(run: StoredRun) -> StoredRun:
    """The run without the records whose checkpoints are damaged. Nothing on disk is changed."""
    if run.open_round and (damage := _damage(run, run.open_round)):
        log.warning("%s Going back to the start of round %d.", damage, run.open_round.round.index)
        run = replace(run, open_round=None)
    if run.commits and (damage := _damage(run, run.commits[-1])):
        if len(run.commits) > 1 and _damage(run, run.commits[-2]):
            raise DamagedError(
                f"{damage} The round before has no intact checkpoint either, so the run cannot "
                f"resume. Its records are intact: `lrsearch replay {run.folder}` trains its "
                "schedule again, and --fresh starts anew."
            )
        log.warning("%s Going back to the start of round %d.", damage, len(run.commits))
        run = replace(run, commits=run.commits[:-1], open_round=None)
    return run


def _damage(run: StoredRun, record: Commit | OpenRound) -> DamagedError | None:
    for name, checksum in record.checksums.items():
        try:
            files.verify(files.inside(run.folder, layout.CHECKPOINTS, name), checksum)
        except DamagedError as error:
            if name != run.spare():
                return error
    return None
