"""Whether a folder's run has the study, the settings and the data that are being asked for."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from lrsearch.config.resolved import differences, resolved
from lrsearch.config.secrets import hidden
from lrsearch.core.caller import phrase, start_anew
from lrsearch.engine.preparation import PreparedRun
from lrsearch.engine.staleness import data_differences, refusal
from lrsearch.store import layout
from lrsearch.store.layout import Manifest
from lrsearch.store.pace import LARGE_BYTES, size_of
from lrsearch.store.reader import StoredRun
from lrsearch.training.checks import callback_settings
from lrsearch.training.framework_task import FrameworkTask

_RATE_TOLERANCE = 1e-5


def check_same_run(run: PreparedRun, stored: StoredRun) -> None:
    """Refuse a study, task or data set that is not the folder's, and show the difference."""
    if found := run_differences(run, stored):
        heading = f"{stored.folder} holds a different run:"
        raise refusal(heading, found, f"Undo that to resume it, or {start_anew()}.")


def run_differences(run: PreparedRun, stored: StoredRun) -> list[str]:
    """A line for each way in which the study or the task is not the folder's."""
    before, clock = stored.info.clock, run.info.clock
    study = resolved(run.study)
    found = list(differences(stored.study, study | {"epochs": study["epochs"] and before.epochs}))
    old, new = stored.info.fingerprint, run.info.fingerprint
    for key in new:
        # None is unknown, as for a loss of the user's own, which may have been mended.
        if key != "data" and None not in (old.get(key), new[key]):
            found += differences(old[key], new[key], key, _RATE_TOLERANCE)
    found += data_differences(stored, run.job, new["data"])
    if not found and not run.job.frozen >= set(stored.manifest.frozen):
        found.append("model: other parameters are frozen")
    if run.study.epochs and clock.epochs != before.epochs:
        change = f"epochs: was {before.epochs}, is now {clock.epochs}"
        if not before.envelope.is_flat or run.recipe:
            extend = phrase(python="lrsearch.extend", command="`lrsearch extend`")
            advice = "" if run.recipe else f"; once it has finished, {extend} adds epochs"
            found.append(f"{change}, but the schedule was laid out over {before.epochs}{advice}")
        elif clock.epochs < before.epochs:
            found.append(f"{change}; a run can only be made longer")
    elif not found and clock.envelope != before.envelope:
        found.append("search.envelope: its function gives other factors")
    return found


def manifest_for(
    run: PreparedRun, folder: Path, stored: StoredRun | None, first_step: Mapping[str, Any]
) -> Manifest:
    code = {"first step": dict(first_step), "callback settings": callback_settings(run.job.task)}
    info = replace(run.info_for(folder), fingerprint=run.info.fingerprint | code)
    if run.study.task is not None:  # built-in data has only its own columns and classes there
        info = replace(info, about=hidden(info.about, ("about",)))
    if stored:
        info = replace(
            info, name=stored.info.name, uid=stored.info.uid, created=stored.info.created
        )
    frozen, weights = tuple(sorted(run.job.frozen)), run.job.task.model.state_dict()
    has_large_base = size_of([weights[name] for name in frozen]) >= LARGE_BYTES
    is_whole = not (isinstance(run.job.task, FrameworkTask) and has_large_base)
    is_whole = stored.manifest.is_best_whole if stored else is_whole
    return Manifest(layout.FORMAT, info, resolved(run.study), frozen=frozen, is_best_whole=is_whole)
