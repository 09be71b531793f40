"""Whether a folder's run is the one that is being asked for."""

from dataclasses import replace
from pathlib import Path

from lrsearch.config.resolved import differences, resolved
from lrsearch.core.errors import InputError
from lrsearch.engine.preparation import PreparedRun
from lrsearch.store import layout
from lrsearch.store.layout import Manifest
from lrsearch.store.reader import StoredRun

_MOST_SHOWN = 12
_DATA_TOLERANCE = 1e-5


def check_same_run(run: PreparedRun, stored: StoredRun) -> None:
    """Refuse a study, task or data set that is not the folder's, and show the difference."""
    if found := run_differences(run, stored):
        raise InputError(
            "\n  ".join([f"{stored.folder} holds a different run:", *found])
            + "\nUndo that to resume it, or start anew beside it with --fresh (resume=False)."
        )


def run_differences(run: PreparedRun, stored: StoredRun) -> list[str]:
    """A line for each of the first few ways in which the study or the task is not the folder's."""
    before, clock = stored.info.clock, run.info.clock
    study = resolved(run.study)
    found = list(differences(stored.study, study | {"epochs": study["epochs"] and before.epochs}))
    found += task_differences(run, stored)
    if not run.job.frozen >= set(stored.manifest.frozen) and not found:
        found.append("model: other parameters are frozen")
    if run.study.epochs and clock.epochs != before.epochs:
        change = f"epochs: was {before.epochs}, is now {clock.epochs}"
        if not before.envelope.is_flat or run.recipe:
            advice = "" if run.recipe else "; once it has finished, `lrsearch extend` adds epochs"
            found.append(f"{change}, but the schedule was laid out over {before.epochs}{advice}")
        elif clock.epochs < before.epochs:
            found.append(f"{change}; a run can only be made longer")
    elif not found and clock.envelope != before.envelope:
        found.append("search.envelope: its function gives other factors")
    more = [f"and {len(found) - _MOST_SHOWN} more"] if len(found) > _MOST_SHOWN else []
    return found[:_MOST_SHOWN] + more


def task_differences(run: PreparedRun, stored: StoredRun) -> list[str]:
    old, new = stored.info.fingerprint, run.info.fingerprint
    if not (old.get("loss") and new["loss"]):  # a loss of the user's own may have been mended
        new = new | {"loss": old.get("loss")}
    is_moved = stored.info.choices["device"].value != run.info.choices["device"].value
    if is_moved and (checksum := new["data"].get("checksum")):
        # A GPU resizes images to other pixels than the CPU does. The checksum is of the originals.
        new = new | {"data": old["data"] | {"checksum": checksum}}
    return list(differences(old, new, tolerance=_DATA_TOLERANCE))


def manifest_for(run: PreparedRun, folder: Path, stored: StoredRun | None) -> Manifest:
    info = run.info_for(folder)
    if stored:
        kept = stored.info
        info = replace(
            info, name=kept.name, uid=kept.uid, created=kept.created, fingerprint=kept.fingerprint
        )
    return Manifest(layout.FORMAT, info, resolved(run.study), frozen=tuple(sorted(run.job.frozen)))
