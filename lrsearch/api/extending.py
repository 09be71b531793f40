"""Training a finished run for longer."""

from pathlib import Path
from typing import Any

from lrsearch.api.launching import check_finished, named_after, start
from lrsearch.api.result import Result, as_result, opened, stored_runs
from lrsearch.api.searching import PathLike
from lrsearch.core.errors import InputError
from lrsearch.engine.origin import Extend
from lrsearch.store.reader import StoredRun


def extend(
    run: PathLike | Result,
    *,
    epochs: int,
    task: Any = None,
    output: PathLike | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Result:
    """Go on with a finished search, until it has trained for `epochs` in all.

    The finished run is left as it is, and its best weights stay the result until they are beaten.
    The same call resumes. Like running a study, this runs the code that the study names.

    Args:
        task: The task again, for a folder that was made from Python objects.
        output: By default beside the run, as in runs/digits-30-epochs.
        settings: The `budget`, where to run (`device`, `workers`), trackers, and any other Python
            objects that the search was given.
    """
    result = as_result(run)
    check_finished(result)
    finished = stored_runs(result)
    search = finished[0].study["search"]
    # A budget in epochs or in time has been spent. One in runs now counts the steps that are added.
    kept: dict[str, Any] = {
        "budget": search["budget"] if isinstance(search["budget"], float) else None
    }
    if search["space"] == "auto":
        kept["space"] = "auto"
    source = opened(result).source_to_continue(task)
    source = source.with_keywords(kept | settings | {"epochs": epochs})
    for each in finished:
        _check(each, source.validate().epochs or 0)
    folder = Path(output) if output else named_after(result.folder, f"{epochs}-epochs")
    fold = None if result.folds else finished[0].info.fold
    from lrsearch.engine.resuming import extension_of  # only now is torch imported

    beginnings = tuple(Extend(each, extension_of(each, epochs)) for each in finished)
    return start(source, folder, quiet=quiet, beginnings=beginnings, fold=fold)


def _check(run: StoredRun, epochs: int) -> None:
    if run.study["search"]["schedule"]:
        raise InputError(
            f"{run.folder} followed a schedule, so it has no search to go on with. Extend the run "
            f"that found the schedule, or stretch it: lrsearch replay with --epochs {epochs}."
        )
    trained = run.rounds[-1].end / run.info.clock.steps_per_epoch
    if epochs <= trained:
        raise InputError(
            f"{run.folder} has already trained for {trained:.4g} epochs. `epochs` is the new "
            f"total, so it must be more than that, not {epochs}."
        )
