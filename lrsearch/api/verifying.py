"""Finding out whether a search's result beats the settings that it started from."""

from collections.abc import Mapping
from typing import Any

from lrsearch.api.launching import check_finished
from lrsearch.api.result import Result, as_result, opened, stored_runs
from lrsearch.api.searching import PathLike
from lrsearch.config import imports
from lrsearch.config.resolved import HARMLESS, needs_python
from lrsearch.config.study import ExecutionSettings
from lrsearch.core.errors import Fault, InputError, StudyError
from lrsearch.engine.ranks import rank_and_size
from lrsearch.engine.stopping import Interrupted
from lrsearch.store.verification import Verification, read_verification
from lrsearch.tracking import make_console, messages_on


def verify(
    run: PathLike | Result,
    seeds: int = 3,
    *,
    baseline: Mapping[str, Any] | None = None,
    task: Any = None,
    quiet: bool = False,
    **settings: Any,
) -> Verification:
    """Train a run's found schedule and its original recipe on new seeds, and compare the two.

    The result is kept in the run's folder. The same call resumes, and a call with more `seeds`
    trains only those that are missing. Like running a study, this runs the code that it names.

    Args:
        baseline: What to change in the original recipe: `lr` and other values by their names in a
            space, and an `envelope`, or a `scheduler` with its `interval`.
        task: The task again, for a folder that was made from Python objects.
        settings: Where to train, such as `device`, and any other Python objects that the search
            was given, such as `callbacks`.
    """
    if isinstance(seeds, bool) or not isinstance(seeds, int) or seeds < 1:
        raise InputError(f"seeds should be a whole number of 1 or more, not {seeds!r}.")
    result = as_result(run)
    runs = stored_runs(result)
    _check_request(result, settings, bool(baseline))
    sources = [
        opened(each).source_to_rerun(task).with_keywords(settings)
        for each in result.folds or [result]
    ]
    progress = make_console()
    progress.quiet = quiet
    from lrsearch.engine.verification import Baseline, Verifier  # only now is torch imported

    verifier = Verifier(result.folder, runs, sources, Baseline.parse(baseline or {}), progress)
    with imports.scope(), messages_on(make_console(), quiet=True):
        try:
            return verifier.run(seeds)
        except StudyError as error:  # the baseline's values are trained as those of a space
            raise StudyError(*(_of_the_baseline(each, baseline) for each in error.faults)) from None
        except Interrupted:
            interrupt = Interrupted("the same call resumes")
            interrupt.result = read_verification(result.folder, runs)
            raise interrupt from None


def _of_the_baseline(fault: Fault, baseline: Mapping[str, Any] | None) -> Fault:
    match fault.key:
        case ("search", "space", str(name), *_) if name in (baseline or {}):
            return Fault(("baseline", name), fault.message)
    return fault


def _check_request(result: Result, settings: Mapping[str, Any], has_baseline: bool) -> None:
    study = opened(result).stored.study
    check_finished(result)
    if study["search"].get("all_data"):
        raise InputError(
            f"{result.folder} was trained on all the data, so nothing is left to pick its weights "
            "by. Verify the run that it replays."
        )
    if study["search"]["strategy"] == "fixed" and not (study["search"]["schedule"] or has_baseline):
        raise InputError(f"{result.folder} searched nothing: it is the original recipe itself.")
    if rank_and_size()[1] > 1:
        raise InputError("verify runs in one process: start it without torchrun.")
    for key in settings:
        is_of_the_occasion = key in HARMLESS and key in ExecutionSettings.model_fields
        if not (is_of_the_occasion or needs_python((study | study["search"]).get(key))):
            raise InputError(
                f"verify trains with the run's own settings, so it takes no {key}. It takes where "
                "to train, such as device, and the Python objects that the search was given."
            )
