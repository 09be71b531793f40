"""Starting a run's folder, or taking up the run that it holds if that is the one asked for."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from lrsearch.config.resolved import differences, resolved
from lrsearch.core.caller import phrase, start_anew
from lrsearch.core.errors import InputError, StudyError, refusal
from lrsearch.core.records import RunInfo
from lrsearch.engine.origin import Origin, Resume, given_weights
from lrsearch.engine.plan import RunPlan
from lrsearch.store import layout
from lrsearch.store.reader import StoredRun, is_run
from lrsearch.store.resumable import newest_intact
from lrsearch.store.revision import with_new_scores
from lrsearch.store.writer import RunWriter

log = logging.getLogger(__name__)

_RATE_TOLERANCE = 1e-5


@contextmanager
def reassuring(origin: Origin) -> Iterator[None]:
    """If the task of an unfinished run is refused in this block, say how the run goes on."""
    try:
        yield
    except InputError as error:
        is_unfinished = isinstance(origin, Resume) and origin.run.progress.status != "finished"
        if not is_unfinished or isinstance(error, StudyError):
            raise
        raise InputError(
            f"{error}\nThe stopped run is intact. Once that is mended, the same command or call "
            "goes on from its last finished round."
        ) from error


def has_finished(plan: RunPlan, stored: StoredRun) -> bool:
    """Whether the folder holds the plan's result already. That of any other task is refused.

    A finished run with a damaged best.pt has not: resuming it writes that file again.
    """
    _check_same_run(plan, stored)
    is_finished = stored.progress.status == "finished" and stored.info.clock == plan.info.clock
    if not is_finished or stored.damaged_weights():
        return False
    setup = plan.setup
    setup.load_start(given_weights(plan.origin, plan.info.start), stored)
    if found := setup.code_differences(stored, setup.code_fingerprint(), is_final=True):
        raise _other_code(stored, found)
    return True


def begin(plan: RunPlan, writer: RunWriter) -> StoredRun:
    """The run as the folder holds it, once it is ready for the next round.

    The folder is read again, since another process may have written it until `writer` locked it.
    """
    setup, info, stored = plan.setup, info_in(plan, writer.folder), None
    if is_run(writer.folder):
        _check_same_run(plan, stored := StoredRun.read(writer.folder))
        stored = newest_intact(stored)
        first = stored.info
        info = replace(info, name=first.name, uid=first.uid, created=first.created)
    initial = setup.load_start(given_weights(plan.origin, info.start), stored)
    code = setup.code_fingerprint()
    if stored and (found := setup.code_differences(stored, code, is_final=False)):
        if stored.progress.status == "finished":
            raise _other_code(stored, found)
        log.warning(
            "The code has changed since this run stopped (%s). The run goes on from its last "
            "finished round, and its kept weights are scored again. Its rates so far were chosen "
            "under the old code; to search them again, %s.",
            *(found[0], start_anew()),
        )
        writer.revise(stored := with_new_scores(stored, plan.objectives, setup.validate))
    manifest = layout.Manifest(
        layout.FORMAT,
        replace(info, fingerprint={**info.fingerprint, **code}),
        resolved(plan.study),
        frozen=tuple(sorted(setup.frozen)),
        is_best_whole=stored.manifest.is_best_whole if stored else setup.is_best_whole,
    )
    return writer.begin(manifest, initial, stored)


def info_in(plan: RunPlan, folder: Path) -> RunInfo:
    """The plan's info, with the way from the run's folder to where the study's paths start."""
    ways = [str(base := plan.base.resolve())]
    with suppress(ValueError):  # it is on another drive
        ways.insert(0, Path(os.path.relpath(base, folder.resolve())).as_posix())
    return replace(plan.info, study_dirs=tuple(ways))


def run_differences(plan: RunPlan, stored: StoredRun) -> list[str]:
    """A line for each way in which the study or the task is not the folder's."""
    before, clock = stored.info.clock, plan.info.clock
    study = resolved(plan.study)
    if stored.study["search"]["envelope"]["name"] == "auto":  # the clocks show what it came to
        study["search"]["envelope"] = stored.study["search"]["envelope"]
    if stored.progress.status != "finished":  # a step that is added is code, which is measured
        study |= {key: None for key in ("step", "eval_step") if not stored.study.get(key)}
    found = list(differences(stored.study, study | {"epochs": study["epochs"] and before.epochs}))
    old, new = stored.info.fingerprint, plan.info.fingerprint
    for key in new:
        # None is unknown, as for a loss of the user's own, which may have been mended.
        if key != "data" and None not in (old.get(key), new[key]):
            found += differences(old[key], new[key], key, _RATE_TOLERANCE)
    found += plan.setup.data_differences(stored, new.get("data", {}))
    if not found and not plan.setup.frozen >= set(stored.manifest.frozen):
        found.append("model: other parameters are frozen")
    if plan.study.epochs and clock.epochs != before.epochs:
        change = f"epochs: was {before.epochs}, is now {clock.epochs}"
        if not before.envelope.is_flat or plan.schedule:
            extend = phrase(python="lrsearch.extend", command="`lrsearch extend`")
            advice = "" if plan.schedule else f"; once it has finished, {extend} adds epochs"
            found.append(f"{change}, but the schedule was laid out over {before.epochs}{advice}")
        elif clock.epochs < before.epochs:
            found.append(f"{change}; a run can only be made longer")
    elif not found and clock.envelope != before.envelope:
        found.append("search.envelope: it gives other factors than it did")
    return found


def _check_same_run(plan: RunPlan, stored: StoredRun) -> None:
    if found := run_differences(plan, stored):
        heading = f"{stored.folder} holds a different run:"
        raise refusal(heading, found, f"Undo that to resume it, or {start_anew()}.")


def _other_code(stored: StoredRun, found: list[str]) -> InputError:
    return refusal(
        f"{stored.folder} holds a finished run of other code or data. The model, the loss, the "
        "step, a metric or a callback now gives other numbers:",
        found,
        f"Undo that to get its result, or {start_anew()}.",
    )
