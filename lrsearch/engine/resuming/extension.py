"""Making a finished run longer: where it goes on from, and the start of its new folder."""

import logging
from dataclasses import replace
from pathlib import Path

from lrsearch.config.resolved import resolved
from lrsearch.core.errors import InputError, refusal
from lrsearch.core.records import Extension, Round
from lrsearch.engine.plan import RunPlan
from lrsearch.engine.resuming.same_run import info_in, run_differences
from lrsearch.store.extended_folder import inherit, last_before_the_decay, places_to_go_on_from
from lrsearch.store.reader import StoredRun
from lrsearch.store.writer import writing

log = logging.getLogger(__name__)


def extension_of(finished: StoredRun, epochs: int) -> Extension:
    """Where a run of so many `epochs` goes on from the finished one."""
    place = _best_place(finished, epochs * finished.info.clock.steps_per_epoch)
    return Extension(finished.info.uid, len(finished.rounds), place.index, place.end)


def _best_place(run: StoredRun, total: int) -> Round:
    """Going back to before the decay repeats steps, but leaves one smooth decay. That gains unless
    the run at least doubles. It is also the only hope if the decay made the monitor worse."""
    if not (places := places_to_go_on_from(run)):
        raise InputError(
            f"{run.folder} has lost its last checkpoint, so it cannot go on. `lrsearch replay` "
            "with --epochs trains its schedule again, for longer."
        )
    earlier, last = last_before_the_decay(run.info.clock, places) or places[0], places[-1]
    before, after = (run.info.objective.badness(r.winner.score or 0.0) for r in (earlier, last))
    return earlier if total < 2 * last.end or before < after else last


def start_extension(plan: RunPlan, finished: StoredRun, folder: Path) -> None:
    """Refuse another task or study than the finished run's, and then fill the new folder."""
    info, extension = info_in(plan, folder), plan.info.extension
    assert extension
    if folder.exists() and any(folder.iterdir()):
        raise InputError(f"{folder} is not empty. Choose another output folder.")
    new = resolved(plan.study)
    search = finished.study["search"] | {"budget": new["search"]["budget"]}
    study = finished.study | {"epochs": new["epochs"], "search": search}
    info = replace(info, fingerprint=finished.info.fingerprint, choices=finished.info.choices)
    manifest = replace(finished.manifest, info=info, study=study)
    found = run_differences(plan, replace(finished, manifest=manifest))
    if not found:
        plan.setup.load_start(finished.export("initial"), None)
        found = plan.setup.code_differences(finished, plan.setup.code_fingerprint(), is_final=False)
    if found:
        raise refusal(
            f"This is not the task and study that made {finished.folder}:",
            found,
            "A run goes on as it began. Pass again whatever came from Python.",
        )
    with writing(folder, InputError):
        inherit(finished, manifest, extension, folder)
    epoch, is_end = extension.step / info.clock.steps_per_epoch, extension.after == extension.rounds
    where = "its end" if is_end else f"epoch {epoch:.3g}, before the end of its decay"
    log.info("Going on with %s from %s, up to epoch %d.", finished.folder, where, info.clock.epochs)
