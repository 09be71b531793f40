"""What a replay on the training and validation data together does unlike any other."""

import logging
import math
from statistics import fmean

from lrsearch.api.result import Result
from lrsearch.config import imports
from lrsearch.config.source import StudySource
from lrsearch.store.reader import StoredRun

log = logging.getLogger(__name__)


def typical_fold(result: Result) -> Result:
    """The fold whose rates are the median. The best score would only show the easiest fold."""

    def level(fold: Result) -> float:
        weights = [each["end_step"] - each["start_step"] for each in fold.schedule]
        return fmean([math.log(each["lr"]) for each in fold.schedule], weights)

    folds = sorted(result.folds, key=level)
    return folds[(len(folds) - 1) // 2] if folds else result


def on_all_data(source: StudySource, stored: StoredRun, fold: int | None) -> StudySource:
    """The study without what needs validation scores, and with epochs that grow with the data."""
    keywords = {"all_data": True, "keep_best_of": (), "average_best": None}
    if not (steps := (study := source.validate()).steps_per_epoch):
        return source.with_keywords(keywords)
    from lrsearch.engine.jobs import TaskMaker, pass_growth

    with source.locating(), imports.scope():
        maker = TaskMaker.of(study, source.base, fold, stored.info)
        factor = pass_growth(maker, stored.info.variant_of(stored.values_of("latest")))
    return source.with_keywords(keywords | {"steps_per_epoch": round(steps * factor)})


def announce(result: Result, stored: StoredRun, to: str) -> None:
    if result.folds:
        log.info("Of the folds, %s has the median rates, so its schedule is used.", stored.folder)
    best, last = stored.marks["best"].step, stored.rounds[-1].end
    if to == "best" and best < last:
        log.info(
            "Training ends in epoch %d of %d, where the search had its best weights.",
            *map(stored.clock.epoch_of, (best, last)),
        )
