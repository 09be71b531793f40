"""Training a found schedule again, and finding a rate to start from."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from lrsearch.api.all_data import announce, on_all_data, typical_fold
from lrsearch.api.launching import check_finished, interrupted_or_unused, named_after, start
from lrsearch.api.result import Result, as_result, opened, stored_runs
from lrsearch.api.searching import PathLike, source_from_objects, source_from_study
from lrsearch.config.search import Bracket, following, without_search
from lrsearch.config.source import StudySource
from lrsearch.config.tracking import TrackingSettings
from lrsearch.core.errors import InputError
from lrsearch.core.records import OPTIMIZER
from lrsearch.core.schedule import Schedule
from lrsearch.core.script_facts import refuse_a_script
from lrsearch.engine.origin import Replay
from lrsearch.store.reader import StoredRun
from lrsearch.tracking import make_console, messages_on

if TYPE_CHECKING:
    import pandas as pd


def replay(
    run: PathLike | Result,
    *,
    to: Literal["latest", "best"] | None = None,
    all_data: bool = False,
    study: PathLike | Mapping[str, Any] | None = None,
    task: Any = None,
    output: PathLike | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Result:
    """Train a run's schedule without searching. The result's model holds the weights it ends at.

    Left as it was, that is the winning lineage's last weights, or with `to="best"` the run's best.
    Another `seed`, number of `epochs` or `study` applies the same schedule to that. With
    `all_data`, it trains on the validation data too, and validates nothing; since nothing could
    then show overfitting, `to` is "best" unless it is given. The same call resumes.
    Like running a study, this runs the code that the study names.
    """
    result, to = as_result(run), to or ("best" if all_data else "latest")
    if to not in ("latest", "best"):
        raise InputError(f"Replay goes to 'latest' or 'best', not {to!r}.")
    if all_data:
        check_finished(result)
    elif result.folds:
        raise InputError(
            f"Each fold has its own schedule: replay one, such as {result.folds[0].folder}."
        )
    chosen = opened(typical_fold(result))
    stored, schedule = chosen.stored, _schedule(chosen.stored, to)
    source = (
        chosen.source_to_rerun(task)
        if study is None
        else _unsearched(source_from_study(study), stored)
    )
    # The same runtime options give the same bits. A replay has no siblings to stack.
    runtime = {name: stored.info.choices[name].value for name in ("channels_last", "fused")}
    given = following(schedule.to_dict()) | settings
    source = source.with_keywords(runtime | given if study is None else given)
    checked = source.validate()
    if schedule.kind == "ema" and not checked.ema:
        raise InputError("The best weights are a moving average, so the study needs `ema`.")
    fold = stored.info.fold if checked.folds else None
    if study is None and stored.study["search"].get("all_data"):
        source = source.with_keywords({"all_data": True})
    elif all_data:
        # In time order, only the last fold holds all the rows.
        fold = checked.folds and checked.folds - 1
        source = on_all_data(source, stored, fold).with_keywords(settings)
        with messages_on(make_console(), quiet):
            announce(result, stored, to)
    like = None
    if study is None and checked.seed == stored.study["seed"]:
        like = next((each for each in stored_runs(result) if fold in (None, each.info.fold)), None)
    beginnings = (Replay(stored, like),) * (checked.folds or 1) if study is None else ()
    beside = named_after(result.folder, "all-data" if all_data else "replay")
    folder = Path(output) if output else interrupted_or_unused(beside, source)
    return start(source, folder, quiet=quiet, beginnings=beginnings, fold=fold)


def _schedule(stored: StoredRun, to: str) -> Schedule:
    refuse_a_script(stored.info.script, stored.folder, "A replay")
    best = stored.marks.get("best") if to == "best" else None
    if best and not best.step:
        raise InputError(f"The best weights of {stored.folder} are those that it started from.")
    if not (schedule := stored.schedule(best)).segments:
        raise InputError(f"{stored.folder} has no finished round of training to replay.")
    return schedule


def _unsearched(source: StudySource, stored: StoredRun) -> StudySource:
    study, has_groups = source.validate(), stored.study["search"]["space"] == "auto"
    search = without_search("auto" if has_groups else study.search.space)
    data = {**source.data, "search": search, "epochs": study.epochs or stored.clock.epochs}
    return StudySource(data, source.base, source.places)


@dataclass(frozen=True)
class FoundRate:
    """The rate to start from, which probe did best, and a row for each probe."""

    lr: float
    reason: str
    probes: "pd.DataFrame"
    cost_epochs: float


def find_lr(
    model: Any = None,
    optimizer: Any = None,
    loss: Any = None,
    train_loader: Any = None,
    valid_loader: Any = None,
    *,
    study: PathLike | Mapping[str, Any] | None = None,
    quiet: bool = False,
    **settings: Any,
) -> FoundRate:
    """Bracket the rate to start from, and train no further. It takes a `study`, or what `search`
    takes; `epochs` is the length of the run that the rate is for. Nothing is left on disk."""
    if study is None:
        source = source_from_objects(model, optimizer, loss, train_loader, valid_loader, settings)
    else:
        source = source_from_study(study).with_keywords(settings)
    return bracket(source, quiet)


def bracket(source: StudySource, quiet: bool) -> FoundRate:
    study = source.validate()
    kept = {key: getattr(study.search, key) for key in ("min_lr", "max_lr")}
    probing = study.search.bracket or Bracket()
    search = kept | {"bracket": dict(probing), "budget": 1000}
    left_out = {*TrackingSettings.model_fields, "max_time"}
    data = {key: value for key, value in source.data.items() if key not in left_out}
    source = replace(source, data=data | {"search": search})
    with tempfile.TemporaryDirectory(prefix="lrsearch-") as folder:
        fold = 0 if study.folds else None
        result = start(source, Path(folder), quiet=quiet, probes_only=True, fold=fold)
    round, info = opened(result).stored.rounds[0], opened(result).stored.info
    last = result.history.groupby("branch").tail(1).sort_values("lr")
    found, reason = round.next_values, round.reason
    if OPTIMIZER in info.start:  # the optimizer is "auto", and a rate is for one of them
        found = next(each for each in (found, *round.rival_values) if each[OPTIMIZER] != "sgd")
        last, reason = last[last[OPTIMIZER] != "sgd"], "the rate is for AdamW, and serves Muon too"
    probes = last[["lr", "score", "state"]].reset_index(drop=True)
    return FoundRate(found["lr"], reason, probes, result.summary["cost_epochs"])
