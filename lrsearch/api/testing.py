"""Evaluating a run's weights on a split of its data."""

from typing import Any, Literal

from lrsearch.analysis import mean_scores
from lrsearch.api.result import Result, as_result, opened
from lrsearch.api.searching import PathLike
from lrsearch.core.errors import InputError, did_you_mean
from lrsearch.engine.jobs import check_same_data, open_stored

_SPLITS = ("train", "valid", "test")


def test(
    run: PathLike | Result,
    *,
    split: Literal["train", "valid", "test"] = "test",
    weights: str = "best",
    task: Any = None,
    **settings: Any,
) -> dict[str, float]:
    """The loss and metrics of a run's weights, such as {"test_loss": ...}; over folds, their mean.

    This runs the code that the study names. Keywords override the study's keys.
    """
    if split not in _SPLITS:
        raise InputError(f"There is no split {split!r}{did_you_mean(split, _SPLITS)}")
    result = as_result(run)
    if split == "valid" and opened(result).stored.study["search"].get("all_data"):
        raise InputError(
            f"{result.folder} was trained on its validation data too, so a score on that would "
            "flatter it. Use the test split."
        )
    found = []
    for each in result.folds or [result]:
        own = opened(each)
        own.stored.export(weights)  # so that a wrong name is refused before the task is made
        source = own.source_to_rerun(task).with_keywords({"checkpoint": None} | settings)
        with open_stored(own.stored, source, weights) as job:
            check_same_data(own.stored, source, job)
            found.append(job.score(own.stored, weights, split))
    return {f"{split}_{name}": value for name, value in mean_scores(found).items()}


test.__test__ = False  # type: ignore[attr-defined]  # or pytest collects it wherever it is imported
