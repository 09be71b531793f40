"""The scores by which a run picks its winners and keeps its weights."""

import logging

from lrsearch.config.study import Study
from lrsearch.core.errors import Key, StudyError, did_you_mean
from lrsearch.core.records import Columns, Direction, Objective

log = logging.getLogger(__name__)


def objectives_for(
    study: Study, columns: Columns, earlier: Objective | None = None
) -> dict[str, Objective]:
    """What weights are kept by: the monitor as "best", and each of `keep_best_of`.

    A run that continues or replays another knows the direction of that one's monitor.
    """
    if earlier and columns.get(earlier.monitor, "") is None:
        columns = {**columns, earlier.monitor: earlier.direction}
    if study.search.all_data:
        for key in ("keep_best_of", "average_best"):
            if getattr(study, key):
                raise StudyError.at((key,), "needs validation scores, and all_data leaves none")
        return {"best": Objective("train_loss")}
    monitor = _monitor(study, columns)
    best = _objective(monitor, study.direction, columns, ("monitor",))
    objectives = {"best": best}
    for place, name in enumerate(study.keep_best_of):
        known = {**columns, best.monitor: best.direction}
        other = _objective(name, None, known, ("keep_best_of", place))
        objectives[f"best-{other.monitor}"] = other
    return objectives


def _monitor(study: Study, columns: Columns) -> str:
    """A task without a validation loss goes by a score with a direction, a falling one first."""
    scores = [name for name in columns if name.startswith("valid_")]
    if study.monitor != "valid_loss" or "valid_loss" in scores or not scores:
        return study.monitor
    directed = [name for name in scores if columns[name]]
    if len(scores) > 1 and (study.direction or not directed):
        message = f"there is no valid_loss: set monitor to one of {', '.join(scores)}"
        raise StudyError.at(("monitor",), message)
    chosen = min(directed or scores, key=lambda name: columns[name] != "min")
    log.warning("There is no valid_loss, so %s picks winners. To choose, set `monitor`.", chosen)
    return chosen


def _objective(name: str, given: Direction | None, columns: Columns, key: Key) -> Objective:
    monitor = name if name in columns else f"valid_{name}"
    if monitor not in columns:
        raise StudyError.at(key, f"the task gives no {name!r}{did_you_mean(name, columns)}")
    if not (direction := given or columns[monitor]):
        way_out = "Set direction to max or min"
        if key != ("monitor",):
            way_out = f"Say so in the task: Task(..., directions={{{monitor!r}: 'max'}})"
        raise StudyError.at(key, f"is {monitor} better high or low? {way_out}")
    return Objective(monitor, direction)
